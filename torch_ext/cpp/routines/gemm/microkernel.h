// The microkernel for operands that are read where they lie: a strip of rows, broadcast element by element, times
// panels of columns loaded as vectors. packed_microkernel.h has those for packed weights.
#pragma once
#include "prefetcher.h"

// The tile's loop just fits two lines of the instruction cache, and is a tenth slower on a shared core in three.
#if defined(__clang__)
#define KILN_ALIGN_LOOPS
#else
#define KILN_ALIGN_LOOPS __attribute__((optimize("align-loops=64")))
#endif

namespace kiln {

// The sums, one row of the panel and a broadcast fill the register file: 6 x 2 + 3 of 16, or 6 x 4 + 5 of 32.
constexpr int strip_rows = 6;
constexpr int short_strip_rows = 4;
constexpr int panel_vectors = register_count / 8;
constexpr int panel_columns = panel_vectors * lane_count;

// Rows past the end of a strip repeat its last one, and their sums are stored too: results need this much room.
constexpr int spare_rows = short_strip_rows - 1;

// Rounding errors grow with the length of a chain of sums, so deeper strips are multiplied in pieces.
constexpr int longest_chain = 512;

// How much depth lies between two steps of a Prefetcher.
constexpr int step_depth = 16;

// A depth x columns matrix cut into panels of `panel_columns`. Every vector that holds a column is readable whole.
template <class T>
struct Panels {
  const T* data;
  int64_t columns, depth_stride, panel_stride;

  int64_t offset(int64_t column) const { return column / panel_columns * panel_stride + column % panel_columns; }
};

struct Sums {
  float* data;
  int64_t stride;
  bool accumulate;  // Add to what is there, which is otherwise overwritten.
};

// What to fetch while multiplying: the rows of the next strips, and the source of the next panels.
struct Upcoming {
  Prefetcher rows, panels;
};

// Hides where a value came from. Left to themselves, compilers derive the tile's addresses from one another, at the
// price of a few more instructions a step.
template <class T>
KILN_INLINE void keep_in_register(T& value) {
  asm("" : "+r"(value));
}

// Widens up to `step_depth` elements of each row, from `first` on.
template <int Rows, class T>
KILN_INLINE void widen_step(const T* (&rows)[Rows], int64_t first, int64_t count, float* out) {
  if (__builtin_expect(count >= step_depth, true)) {
    KILN_UNROLL for (int r = 0; r < Rows; ++r) {
      KILN_UNROLL for (int k = 0; k < step_depth; k += lane_count) {
        store(out + r * step_depth + k, load<lane_count>(rows[r] + first + k));
      }
    }
    return;
  }
  for (int64_t k = 0; k < count; ++k) {
    KILN_UNROLL for (int r = 0; r < Rows; ++r) out[r * step_depth + k] = load(rows[r] + first + k);
  }
}

// Multiplies the strip `left` by `count` panels of `Vectors` vectors, starting at `column`.
// Rows of 16 bits must be contiguous. They are widened one step ahead, in the shadow of the multiply-adds.
template <int Rows, int Vectors, class Left, class Right>
KILN_NOINLINE KILN_ALIGN_LOOPS void multiply_tiles(const View<Left>& left, const Panels<Right>& right, int64_t column,
                                                   int64_t count, const Sums& sums, Upcoming& upcoming) {
  constexpr bool is_half = sizeof(Left) == 2;
  const Left* rows[Rows];
  KILN_UNROLL for (int r = 0; r < Rows; ++r) {
    rows[r] = left.data + lesser(r, left.rows - 1) * left.row_stride;
    keep_in_register(rows[r]);
  }
  const int64_t left_stride = is_half ? 1 : left.column_stride, right_stride = right.depth_stride;
  const Right* first_row = right.data + right.offset(column);

  for (float* out = sums.data + column; count > 0; --count, first_row += right.panel_stride, out += panel_columns) {
    Floats tile[Rows][Vectors];
    KILN_UNROLL for (int r = 0; r < Rows; ++r) {
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] = Floats{};
    }
    const Right* panel = first_row;
    int64_t offset = 0, remaining = left.columns;
    alignas(line_bytes) float widened[is_half ? 2 * Rows * step_depth : 1];
    [[maybe_unused]] int64_t first = 0, ahead = 0;  // The latest widened step: its place in the rows, and in that buffer.
    if constexpr (is_half) widen_step(rows, 0, remaining, widened);
    do {
      upcoming.rows.step();
      upcoming.panels.step();
      int64_t steps = lesser(remaining, step_depth);
      if constexpr (is_half) {
        offset = ahead, ahead ^= Rows * step_depth;
        widen_step(rows, first += step_depth, remaining - step_depth, widened + ahead);
      }
      do {
        Floats vectors[Vectors];
        KILN_UNROLL for (int v = 0; v < Vectors; ++v) vectors[v] = load<lane_count>(panel + v * lane_count);
        KILN_UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats element = splat<lane_count>(is_half ? widened[r * step_depth + offset] : load(rows[r] + offset));
          KILN_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] = fma(element, vectors[v], tile[r][v]);
        }
        keep_in_register(panel += right_stride);
        keep_in_register(offset += left_stride);
      } while (--steps);
    } while ((remaining -= step_depth) > 0);

    // Earlier sums are added last, so that they do not lengthen the chain.
    const int64_t stride = sums.stride;
    if (sums.accumulate) {
      const float* row = out;
      KILN_UNROLL for (int r = 0; r < Rows; ++r, keep_in_register(row += stride)) {
        KILN_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] += load<lane_count>(row + v * lane_count);
      }
    }
    float* row = out;
    KILN_UNROLL for (int r = 0; r < Rows; ++r, keep_in_register(row += stride)) {
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) store(row + v * lane_count, tile[r][v]);
    }
  }
}

// The same for one vector of columns and contiguous rows. Each multiply-add then reads an element of its own, and Intel's
// cores issue it as two operations if the address has an index. So each step is unrolled.
template <int Rows, class Left, class Right>
KILN_NOINLINE void multiply_narrow_tile(const View<Left>& left, const Panels<Right>& right, int64_t column,
                                        const Sums& sums, Upcoming& upcoming) {
  constexpr bool is_half = sizeof(Left) == 2;
  const Left* rows[Rows];
  KILN_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = left.data + lesser(r, left.rows - 1) * left.row_stride;
  const Right* panel = right.data + right.offset(column);
  const int64_t right_stride = right.depth_stride;
  Floats tile[Rows] = {};
  alignas(line_bytes) float widened[2][is_half ? Rows * step_depth : 1];
  float *current = widened[0], *ahead = widened[1];
  const auto add = [&](int64_t k) __attribute__((always_inline)) {
    const Floats vector = load<lane_count>(panel);
    KILN_UNROLL for (int r = 0; r < Rows; ++r) {
      tile[r] = fma(splat<lane_count>(is_half ? current[r * step_depth + k] : load(rows[r] + k)), vector, tile[r]);
    }
    keep_in_register(panel += right_stride);
  };
  int64_t remaining = left.columns;
  if constexpr (is_half) widen_step(rows, 0, remaining, current);
  for (; remaining >= step_depth; remaining -= step_depth) {
    upcoming.rows.step();
    upcoming.panels.step();
    if constexpr (is_half) widen_step(rows, step_depth, remaining - step_depth, ahead);
    KILN_UNROLL for (int k = 0; k < step_depth; ++k) add(k);
    KILN_UNROLL for (int r = 0; r < Rows; ++r) keep_in_register(rows[r] += step_depth);
    float* used = current;
    keep_in_register(current = ahead), keep_in_register(ahead = used);
  }
  for (int64_t k = 0; k < remaining; ++k) add(k);

  float* out = sums.data + column;
  KILN_UNROLL for (int r = 0; r < Rows; ++r, out += sums.stride) {
    store(out, sums.accumulate ? tile[r] + load<lane_count>(out) : tile[r]);
  }
}

// Multiplies one strip by the `vectors` vectors from `column` on: whole panels, then a narrower one.
template <int Rows, int Vectors = panel_vectors, class Left, class Right>
void multiply_strip(const View<Left>& left, const Panels<Right>& right, int64_t column, int64_t vectors,
                    const Sums& sums, Upcoming& upcoming) {
  const int64_t count = vectors / Vectors;
  if constexpr (Vectors == 1) {
    static_assert(panel_vectors > 1, "Only the last panel is one vector wide.");
    if (count > 0 && left.column_stride == 1) return multiply_narrow_tile<Rows>(left, right, column, sums, upcoming);
  }
  if (count > 0) multiply_tiles<Rows, Vectors>(left, right, column, count, sums, upcoming);
  if constexpr (Vectors > 1) {
    multiply_strip<Rows, Vectors - 1>(left, right, column + count * panel_columns, vectors % Vectors, sums, upcoming);
  }
}

// The height of the next strip. Sixes and fours make up any even count from four on without waste.
constexpr int64_t next_strip_rows(int64_t remaining) {
  return remaining == 7 || remaining == 8 ? short_strip_rows : lesser(remaining, strip_rows);
}

// How many steps of a Prefetcher it takes to multiply these sizes.
constexpr int64_t count_steps(int64_t rows, int64_t depth, int64_t columns) {
  return divide_up(rows, strip_rows) * divide_up(depth, step_depth) * divide_up(columns, panel_columns);
}

// sums (+)= left @ right. Packed strips lie `strip_stride` apart; it is 0 where `left` is a plain matrix.
template <class Left, class Right>
KILN_NOINLINE void multiply(const View<Left> left, int64_t strip_stride, const Panels<Right>& right, const Sums sums,
                            Upcoming& upcoming) {
  const int64_t vectors = divide_up(right.columns, lane_count);
  const int64_t piece_depth = even_piece(left.columns, longest_chain, step_depth);
  const Left* first = left.data;
  for (int64_t row = 0, rows; row < left.rows; row += rows) {
    rows = next_strip_rows(left.rows - row);
    for (int64_t k = 0; k < left.columns; k += piece_depth) {
      const View<Left> strip = {first + k * left.column_stride, rows, lesser(left.columns - k, piece_depth),
                                left.row_stride, left.column_stride};
      const Panels<Right> panels = {right.data + k * right.depth_stride, right.columns, right.depth_stride,
                                    right.panel_stride};
      const Sums out = {sums.data + row * sums.stride, sums.stride, sums.accumulate || k > 0};
      if (rows > short_strip_rows) {
        multiply_strip<strip_rows>(strip, panels, 0, vectors, out, upcoming);
      } else {
        multiply_strip<short_strip_rows>(strip, panels, 0, vectors, out, upcoming);
      }
    }
    first += strip_stride ? strip_stride : rows * left.row_stride;
  }
}

}  // namespace kiln
