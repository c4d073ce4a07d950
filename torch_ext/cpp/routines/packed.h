// The register tile over weights that were packed beforehand, and the ways to share such a product among threads.
#pragma once
#include "tile.h"

namespace kiln {

// [column / line_floats, depth, column % line_floats] with zeros up to a whole line: one layout for every vector width.
struct Packed {
  const float* data;
  int64_t line_stride;

  const float* at(int64_t depth, int64_t column) const {
    return data + column / line_floats * line_stride + depth * line_floats + column % line_floats;
  }
  View<float> memory(Range depth, Range columns) const {
    return {at(depth.begin, columns.begin), divide_up(length(columns), line_floats), length(depth) * line_floats,
            line_stride, 1};
  }
};

constexpr int tallest_strip = 8;  // Each row takes an address register.
constexpr int fetch_depth = 8;    // How much depth lies between two steps of the Lookahead.

using Words = Vec<int32_t, lane_count>;

// Memory is read in words of 32 bits. An arithmetic says what they hold: see narrow.h for the others.
struct InFloat32 {
  using Sum = float;
  static constexpr int left_words = 1;     // For each word of the weights.
  static constexpr int weight_copies = 1;  // The registers that a vector of weights takes,
  static constexpr int other_registers = 1;  // and those beside weights and sums.
  static constexpr bool has_offset = false;  // Each sum is off by what a row of zeros would give.

  static KILN_INLINE Floats multiply_add(Floats sum, Words left, Words right, int) {
    return fma((Floats)left, (Floats)right, sum);
  }
};

template <class Arithmetic>
constexpr int strip_height(int vectors) {
  const int free = register_count - Arithmetic::other_registers - Arithmetic::weight_copies * vectors;
  return lesser(free / vectors - Arithmetic::has_offset, tallest_strip);
}

template <class Arithmetic, int Rows, int Vectors>
KILN_NOINLINE KILN_ALIGN_LOOPS void multiply_packed_tile(const View<float>& left, const float* const* columns,
                                                         const Sums& sums, Lookahead& upcoming) {
  using Sum = typename Arithmetic::Sum;
  constexpr int words = Arithmetic::left_words, all_rows = Rows + Arithmetic::has_offset;
  const int32_t* rows[Rows];
  const int32_t* weights[Vectors];
  Vec<Sum, lane_count> tile[all_rows][Vectors];
  KILN_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = reinterpret_cast<const int32_t*>(columns[v]);
  KILN_UNROLL for (int r = 0; r < Rows; ++r) {
    keep_in_register(rows[r] = reinterpret_cast<const int32_t*>(left.data + r * left.row_stride));
  }
  KILN_UNROLL for (int r = 0; r < all_rows; ++r) {
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] = Vec<Sum, lane_count>{};
  }
  int64_t k = 0, offset = 0;
  do {
    upcoming.step();
    const int64_t end = lesser(k + fetch_depth * words, left.columns);
    do {
      KILN_UNROLL for (int word = 0; word < words; ++word) {
        Words vectors[Vectors];
        KILN_UNROLL for (int v = 0; v < Vectors; ++v) vectors[v] = load<lane_count>(weights[v] + offset);
        KILN_UNROLL for (int r = 0; r < all_rows; ++r) {
          const Words element = r < Rows ? splat<lane_count>(load(rows[r % Rows] + k + word)) : Words{};
          KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
            tile[r][v] = Arithmetic::multiply_add(tile[r][v], element, vectors[v], word);
          }
        }
        if constexpr (words > 1) asm("" : "+r"(offset) : : "memory");  // Loading again spares registers.
      }
      keep_in_register(offset += line_floats);
      keep_in_register(k += words);
    } while (k < end);
  } while (k < left.columns);

  KILN_UNROLL for (int r = 0; r < Rows * Arithmetic::has_offset; ++r) {
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] -= tile[all_rows - 1][v];
  }
  const int64_t stride = sums.stride;
  if (sums.accumulate) {
    const Sum* row = reinterpret_cast<Sum*>(sums.data);
    KILN_UNROLL for (int r = 0; r < Rows; ++r, keep_in_register(row += stride)) {
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] += load<lane_count>(row + v * lane_count);
    }
  }
  Sum* row = reinterpret_cast<Sum*>(sums.data);
  KILN_UNROLL for (int r = 0; r < Rows; ++r, keep_in_register(row += stride)) {
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) store(row + v * lane_count, tile[r][v]);
  }
}

// A tile for every height and width, so that no sum is wasted.
struct PackedTiles {
  void (*tiles[panel_vectors + 1][tallest_strip + 1])(const View<float>&, const float* const*, const Sums&, Lookahead&);
  int heights[panel_vectors + 1];
  int left_words;

  template <class Arithmetic, int Vectors = panel_vectors, int Rows = strip_height<Arithmetic>(Vectors)>
  constexpr PackedTiles filled() {
    tiles[Vectors][Rows] = multiply_packed_tile<Arithmetic, Rows, Vectors>;
    heights[Vectors] = strip_height<Arithmetic>(Vectors);
    left_words = Arithmetic::left_words;
    if constexpr (Rows > 1) return filled<Arithmetic, Vectors, Rows - 1>();
    else if constexpr (Vectors > 1) return filled<Arithmetic, Vectors - 1>();
    else return *this;
  }
};
template <class Arithmetic>
inline constexpr PackedTiles packed_tiles = PackedTiles{}.filled<Arithmetic>();

// Near-equal pieces of a count, the larger ones first. Made once, they are walked without a division.
struct Pieces {
  int64_t count, size, larger;

  Pieces(int64_t total, int64_t limit)
      : count((uint32_t(total) + uint32_t(limit) - 1) / uint32_t(limit)),
        size(uint32_t(total) / uint32_t(count)),
        larger(total - size * count) {}
  int64_t operator[](int64_t index) const { return size + (index < larger); }
};

// Where a block lies in the result.
struct Destination {
  const PackedConvolution* problem;
  int64_t row, column;

  KILN_INLINE void fetch(int64_t first_row, int64_t rows, int64_t first_column, int64_t columns) const {
    for (const Stream stream : problem->streams) {
      if (!stream.data) return;
      const char* line = static_cast<const char*>(stream.data) + (row + first_row) * stream.row_bytes +
                         (column + first_column) * stream.element_bytes;
      for (int64_t i = 0; i < rows; ++i, line += stream.row_bytes) {
        for (int64_t j = 0; j < columns * stream.element_bytes; j += line_bytes) __builtin_prefetch(line + j, 0, 2);
      }
    }
  }
};

// A block of rows and columns, cut into register tiles.
class Tiling {
 public:
  Tiling(const PackedTiles& kind, int64_t rows, int64_t columns, int64_t widest)
      : kind(kind), panels(divide_up(columns, lane_count), widest), strips(rows, kind.heights[panels[0]]) {}

  int64_t steps(int64_t depth) const { return panels.count * strips.count * divide_up(depth, fetch_depth); }

  // sums (+)= left @ right[first_depth:, first_column:]
  KILN_NOINLINE void multiply(const View<float>& left, const Packed& right, int64_t first_depth, int64_t first_column,
                              const Sums& sums, Lookahead& upcoming, const Destination* destination = nullptr) const {
    for (int64_t panel = 0, column = 0; panel < panels.count; column += panels[panel++] * lane_count) {
      const float* columns[panel_vectors];
      for (int v = 0; v < panels[panel]; ++v) columns[v] = right.at(first_depth, first_column + column + v * lane_count);
      View<float> rows = left;
      Sums out = {sums.data + column, sums.stride, sums.accumulate};
      for (int64_t strip = 0, row = 0; strip < strips.count; row += strips[strip++]) {
        if (destination) destination->fetch(row, strips[strip], column, panels[panel] * lane_count);
        kind.tiles[panels[panel]][strips[strip]](rows, columns, out, upcoming);
        rows.data += strips[strip] * rows.row_stride;
        out.data += strips[strip] * out.stride;
      }
    }
  }

 private:
  const PackedTiles& kind;
  Pieces panels, strips;
};

inline int64_t widest_tile(const PackedConvolution& problem) {
  return problem.vectors > 0 ? lesser(problem.vectors, panel_vectors) : panel_vectors;
}

struct Part {
  Range rows, lines;  // The lines are of columns.
  bool empty() const { return length(rows) <= 0 || length(lines) <= 0; }
};

// Threads form a grid. Each reads all the weights of its columns, and prepares all the operands of its rows:
// `row_cost` is what the latter takes for one row, in units of one row times one line.
inline Part part_for(const Team& team, const PackedConvolution& problem, int64_t rows, int64_t lines, float row_cost) {
  constexpr float line_cost = 3;
  int64_t row_parts = lesser(problem.row_parts, team.size);
  float least = __builtin_inff();
  for (int64_t parts = 1; parts <= team.size && problem.row_parts == 0; ++parts) {
    const float height = divide_up(rows, parts), width = divide_up(lines, team.size / parts);
    const float cost = height * width + height * row_cost + width * line_cost;
    if (cost <= least) least = cost, row_parts = parts;
  }
  const int64_t line_parts = team.size / row_parts;
  if (team.rank >= row_parts * line_parts) return {};
  return {part_of(rows, 1, team.rank / line_parts, row_parts), part_of(lines, 1, team.rank % line_parts, line_parts)};
}

}  // namespace kiln
