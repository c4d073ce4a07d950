// The register tile: a strip of rows, broadcast element by element, times panels of columns loaded as vectors.
#pragma once
#include "lookahead.h"

namespace kiln {

// The sums, one row of the panel and a broadcast fill the register file: 6 x 2 + 3 of 16, or 6 x 4 + 5 of 32.
constexpr int strip_rows = 6;
constexpr int short_strip_rows = 4;
constexpr int panel_vectors = register_count / 8;
constexpr int panel_columns = panel_vectors * lane_count;

// Rows past the end of a strip repeat its last one, and their sums are stored too: results need this much room.
constexpr int spare_rows = short_strip_rows - 1;

// How much depth lies between two steps of a Lookahead.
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
  Lookahead rows, panels;
};

// Multiplies the strip `left` by `count` panels of `Vectors` vectors, starting at `column`.
template <int Rows, int Vectors, class Left, class Right>
__attribute__((noinline)) void multiply_tiles(const View<Left>& left, const Panels<Right>& right, int64_t column,
                                              int64_t count, const Sums& sums, Upcoming& upcoming) {
  const Left* rows[Rows];
  KILN_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = left.at(lesser(r, left.rows - 1), 0);
  const int64_t left_stride = left.column_stride, right_stride = right.depth_stride;

  for (; count > 0; --count, column += panel_columns) {
    Floats tile[Rows][Vectors];
    KILN_UNROLL for (int r = 0; r < Rows; ++r) {
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] = Floats{};
    }
    const Right* panel = right.data + right.offset(column);
    int64_t offset = 0;
    for (int64_t remaining = left.columns; remaining > 0; remaining -= step_depth) {
      upcoming.rows.step();
      upcoming.panels.step();
      int64_t steps = lesser(remaining, step_depth);
      do {
        Floats vectors[Vectors];
        KILN_UNROLL for (int v = 0; v < Vectors; ++v) vectors[v] = load<lane_count>(panel + v * lane_count);
        KILN_UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats element = splat<lane_count>(float(rows[r][offset]));
          KILN_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] = fma(element, vectors[v], tile[r][v]);
        }
        panel += right_stride;
        offset += left_stride;
      } while (--steps);
    }

    // Each block of depth is summed from zero and added last, which keeps long sums accurate.
    const Sums out = sums;
    if (out.accumulate) {
      const float* row = out.data + column;
      KILN_UNROLL for (int r = 0; r < Rows; ++r, row += out.stride) {
        KILN_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] += load<lane_count>(row + v * lane_count);
      }
    }
    float* row = out.data + column;
    KILN_UNROLL for (int r = 0; r < Rows; ++r, row += out.stride) {
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) store(row + v * lane_count, tile[r][v]);
    }
  }
}

// Multiplies one strip by the `vectors` vectors from `column` on: whole panels, then a narrower one.
template <int Rows, int Vectors = panel_vectors, class Left, class Right>
void multiply_strip(const View<Left>& left, const Panels<Right>& right, int64_t column, int64_t vectors,
                    const Sums& sums, Upcoming& upcoming) {
  const int64_t count = vectors / Vectors;
  if (count > 0) multiply_tiles<Rows, Vectors>(left, right, column, count, sums, upcoming);
  if constexpr (Vectors > 1) {
    multiply_strip<Rows, Vectors - 1>(left, right, column + count * panel_columns, vectors % Vectors, sums, upcoming);
  }
}

// The height of the next strip. Sixes and fours make up any even count from four on without waste.
constexpr int64_t next_strip_rows(int64_t remaining) {
  return remaining == 7 || remaining == 8 ? short_strip_rows : lesser(remaining, strip_rows);
}

// How many steps of a Lookahead it takes to multiply these sizes.
constexpr int64_t count_steps(int64_t rows, int64_t depth, int64_t columns) {
  return divide_up(rows, strip_rows) * divide_up(depth, step_depth) * divide_up(columns, panel_columns);
}

// sums (+)= left @ right. Strip r of `left` starts at left.data + r * strip_stride where that is given.
template <class Left, class Right>
__attribute__((noinline)) void multiply(View<Left> left, int64_t strip_stride, const Panels<Right>& right, Sums sums,
                                        Upcoming& upcoming) {
  const int64_t vectors = divide_up(right.columns, lane_count);
  for (int64_t remaining = left.rows; remaining > 0; remaining -= left.rows) {
    left.rows = next_strip_rows(remaining);
    if (left.rows > short_strip_rows) {
      multiply_strip<strip_rows>(left, right, 0, vectors, sums, upcoming);
    } else {
      multiply_strip<short_strip_rows>(left, right, 0, vectors, sums, upcoming);
    }
    left.data += strip_stride ? strip_stride : left.rows * left.row_stride;
    sums.data += left.rows * sums.stride;
  }
}

}  // namespace kiln
