// What PackedGemm needs of a weight format's microkernel, and how a block of the result is cut into its tiles.
//
// Packed weights lie in panels of 16 columns, whatever the vector width. A panel is a run of K groups: the shortest
// piece of depth that the format can decode. weights/formats.py writes them.
#pragma once
#include "microkernel.h"
#include "partition.h"

namespace kiln {

constexpr int panel_width = 16;
constexpr int tallest_strip = 8;  // In vectors, where each row takes an address register.
constexpr int tallest_tile = 32;

// A tile this short is bound by memory. It asks for its weights so far ahead, and then reads as fast as a bare loop.
constexpr int streaming_rows = 4, streaming_distance = 1024;
// One row reads this many panels at once, since memory serves several streams faster than one.
constexpr int gemv_streams = lane_count >= 8 ? 4 : 1;
constexpr int gemv_columns = gemv_streams * panel_width, gemv_vectors = gemv_columns / lane_count;

using Words = Vec<int32_t, lane_count>;
using UnsignedWords = Vec<uint32_t, lane_count>;

// sums (+)= left @ weights, for a whole tile. `columns` says where each vector of the first K group lies.
using TileFunction = void(const View<float>& left, const char* const* columns, const Sums& sums, Prefetcher& upcoming);

// Activations are handled in words of 32 bits, whatever those hold.
struct Microkernel {
  TileFunction* tiles[gemv_vectors + 1][tallest_tile + 1];  // By vectors and rows, so that no sum is wasted.
  int heights[panel_vectors + 1];
  int widest;         // The vectors of the fastest tile for many rows.
  int input_words;    // Of one row, for a K group.
  int left_words;     // The same, after `prepare`.
  int group_bytes;    // Of one panel.
  int column_bytes;   // From one column to the next, in a K group.
  int groups_a_step;  // Of the Prefetcher.
  int widened_rows;   // From so many on, a block of weights goes through `widen`.
  void (*prepare)(const float* input, int64_t groups, float* left);  // Converts one row. It may be null.
  void (*widen)(const char* panel, int64_t groups, float* out);      // Decodes one to float32's layout. So may this.
  void (*finish)();                                                  // Follows a thread's last tile. So may this.
  int band_rows = 24;  // They pass over a block of weights together.
  int depth_unit = 1;  // It is fastest on multiples of so many K groups.
};

// `Kernel` has the fields above as constants, `height(vectors)`, and a template `tile<Rows, Vectors>`.
template <class Kernel, int Vectors = panel_vectors, int Rows = Kernel::height(Vectors)>
constexpr Microkernel describe(Microkernel table = {}) {
  table.tiles[Vectors][Rows] = Kernel::template tile<Rows, Vectors>;
  table.heights[Vectors] = Kernel::height(Vectors);
  if constexpr (Rows > 1) return describe<Kernel, Vectors, Rows - 1>(table);
  if constexpr (Vectors > 1) return describe<Kernel, Vectors - 1>(table);
  table.tiles[gemv_vectors][1] = Kernel::template tile<1, gemv_vectors>;
  table.widest = Kernel::widest, table.input_words = Kernel::input_words, table.left_words = Kernel::left_words;
  table.group_bytes = Kernel::group_bytes, table.column_bytes = Kernel::column_bytes;
  table.groups_a_step = Kernel::groups_a_step, table.prepare = Kernel::prepare, table.widen = Kernel::widen;
  table.widened_rows = Kernel::widened_rows;
  return table;
}

template <class Kernel>
inline constexpr Microkernel microkernel = describe<Kernel>();

// The end of every tile. Earlier sums are added last, so that they do not lengthen the chain.
template <int Rows, class Sum, int AllRows, int Vectors>
KILN_INLINE void store_tile(Sum (&tile)[AllRows][Vectors], const Sums& sums) {
  const int64_t stride = sums.stride;
  if (sums.accumulate) {
    const auto* row = reinterpret_cast<Element<Sum>*>(sums.data);
    KILN_UNROLL for (int r = 0; r < Rows; ++r, keep_in_register(row += stride)) {
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] += load<lane_count>(row + v * lane_count);
    }
  }
  auto* row = reinterpret_cast<Element<Sum>*>(sums.data);
  KILN_UNROLL for (int r = 0; r < Rows; ++r, keep_in_register(row += stride)) {
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) store(row + v * lane_count, tile[r][v]);
  }
}

// Asks for the lines of a later K group. Vectors of one panel share those.
template <int Rows, int GroupBytes, int Distance = streaming_distance, int Vectors>
KILN_INLINE void stream_weights(const char* (&weights)[Vectors], int64_t offset) {
  if constexpr (Rows <= streaming_rows) {
    KILN_UNROLL for (int v = 0; v < Vectors; v += greater(panel_width / lane_count, 1)) {
      _Pragma("GCC unroll 32") for (int line = 0; line < GroupBytes; line += line_bytes) {
        __builtin_prefetch(weights[v] + offset + line + Distance);
      }
    }
  }
}

struct PackedWeights {
  const char* data;
  int64_t panel_bytes, group_bytes, column_bytes;

  PackedWeights(const Microkernel& kernel, const void* data, int64_t groups)
      : data(static_cast<const char*>(data)),
        panel_bytes(groups * kernel.group_bytes),
        group_bytes(kernel.group_bytes),
        column_bytes(kernel.column_bytes) {}

  const char* at(int64_t group, uint64_t column) const {
    return data + column / panel_width * panel_bytes + group * group_bytes + column % panel_width * column_bytes;
  }
  View<char> memory(Range groups, Range columns) const {
    return {at(groups.begin, columns.begin), divide_up(length(columns), panel_width), length(groups) * group_bytes,
            panel_bytes, 1};
  }
};

// Near-equal pieces of a count, the larger ones first. Made once, they are walked without a division.
struct Pieces {
  int64_t count, size, larger;

  Pieces(int64_t total, int64_t limit)
      : count((uint32_t(total) + uint32_t(limit) - 1) / uint32_t(limit)),
        size(uint32_t(total) / uint32_t(greater(count, 1))),
        larger(total - size * count) {}
  int64_t operator[](int64_t index) const { return size + (index < larger); }
};

// Where a block lies in the result. What the epilogue will touch there is fetched while the block is computed.
struct Destination {
  const PackedGemm* problem;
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

// A block of rows and columns, cut into the microkernel's tiles: strips of rows, by runs of vectors.
class Tiling {
 public:
  Tiling(const Microkernel& kernel, int64_t rows, int64_t columns, int64_t widest)
      : kernel(kernel),
        stream_columns(rows == 1 ? columns / gemv_columns * panel_width : 0),
        runs(divide_up(columns - gemv_streams * stream_columns, lane_count),
             rows <= kernel.heights[widest] ? widest : lesser(widest, kernel.widest)),
        strips(rows, kernel.heights[greater(runs[0], 1)]) {}

  int64_t steps(int64_t groups) const {
    return (stream_columns / panel_width + runs.count * strips.count) * divide_up(groups, kernel.groups_a_step);
  }

  // sums (+)= left @ right[first_group:, first_column:], in chains of at most `chain` K groups.
  KILN_NOINLINE void multiply(const View<float>& left, const PackedWeights& right, int64_t first_group,
                              int64_t first_column, int64_t chain, const Sums& sums, Prefetcher& upcoming,
                              const Destination* destination = nullptr) const {
    const int64_t chain_words = chain * kernel.left_words, streamed = gemv_streams * stream_columns;
    if (streamed > 0) {
      if (destination) destination->fetch(0, 1, 0, streamed);
      multiply_streams(left, right, first_group, first_column, chain, sums, upcoming);
    }
    for (int64_t run = 0, column = streamed; run < runs.count; column += runs[run++] * lane_count) {
      for (int64_t word = 0, group = first_group; word < left.columns; word += chain_words, group += chain) {
        const char* columns[panel_vectors];
        for (int v = 0; v < runs[run]; ++v) columns[v] = right.at(group, first_column + column + v * lane_count);
        View<float> rows = {left.data + word, left.rows, lesser(left.columns - word, chain_words), left.row_stride, 1};
        Sums out = {sums.data + column, sums.stride, sums.accumulate || word > 0};
        for (int64_t strip = 0, row = 0; strip < strips.count; row += strips[strip++]) {
          if (destination && word == 0) destination->fetch(row, strips[strip], column, runs[run] * lane_count);
          rows.rows = strips[strip];
          kernel.tiles[runs[run]][strips[strip]](rows, columns, out, upcoming);
          rows.data += strips[strip] * rows.row_stride;
          out.data += strips[strip] * out.stride;
        }
      }
    }
  }

 private:
  // Each stream has neighbouring panels to itself, so that prefetching runs on from the end of one into the next.
  void multiply_streams(const View<float>& row, const PackedWeights& right, int64_t first_group, int64_t first_column,
                        int64_t chain, const Sums& sums, Prefetcher& upcoming) const {
    const int64_t chain_words = chain * kernel.left_words;
    alignas(line_bytes) int32_t tile[gemv_columns];
    for (int64_t first = 0; first < stream_columns; first += panel_width) {
      const auto column = [&](int i) { return first + i / panel_width * stream_columns + i % panel_width; };
      KILN_UNROLL for (int i = 0; i < gemv_columns; i += lane_count) {
        if (sums.accumulate) store(tile + i, load<lane_count>((const int32_t*)sums.data + column(i)));
      }
      for (int64_t word = 0, group = first_group; word < row.columns; word += chain_words, group += chain) {
        const char* columns[gemv_vectors];
        KILN_UNROLL for (int v = 0; v < gemv_vectors; ++v) {
          columns[v] = right.at(group, first_column + column(v * lane_count));
        }
        kernel.tiles[gemv_vectors][1]({row.data + word, 1, lesser(row.columns - word, chain_words), row.row_stride, 1},
                                      columns, {(float*)tile, gemv_columns, sums.accumulate || word > 0}, upcoming);
      }
      KILN_UNROLL for (int i = 0; i < gemv_columns; i += lane_count) {
        store((int32_t*)sums.data + column(i), load<lane_count>(tile + i));
      }
    }
  }

  const Microkernel& kernel;
  int64_t stream_columns;  // Of one row. What the streams leave goes in runs.
  Pieces runs, strips;
};

inline int64_t widest_tile(const PackedGemm& problem) {
  return problem.vectors > 0 ? lesser(problem.vectors, panel_vectors) : panel_vectors;
}

// A thread reads all the weights of its panels, and prepares all the operands of its rows. `row_cost` is what the latter
// takes for one row, in units of one row times one panel. The part's columns count panels.
inline Part packed_part(const Team& team, const PackedGemm& problem, int64_t rows, int64_t panels, float row_cost) {
  constexpr float panel_cost = 3;
  const auto cost = [&](int64_t row_parts, int64_t column_parts) {
    const float height = divide_up(rows, row_parts), width = divide_up(panels, column_parts);
    return height * width + height * row_cost + width * panel_cost;
  };
  const int64_t tuned = lesser(problem.row_parts, team.size);
  return (tuned ? Grid{tuned, team.size / tuned, 0} : choose_grid(team.size, cost)).part(team.rank, rows, 1, panels, 1);
}

}  // namespace kiln
