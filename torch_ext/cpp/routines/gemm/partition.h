// The partitioner of every GEMM: its parts form a grid over the result's rows and columns.
#pragma once
#include "view.h"

namespace kiln {

struct Part {
  Range rows, columns;
  bool empty() const { return length(rows) <= 0 || length(columns) <= 0; }
};

struct Grid {
  int64_t row_parts, column_parts;
  float cost;  // Of the busiest thread.

  // Cut at multiples of the units. A rank outside the grid gets nothing.
  Part part(int64_t rank, int64_t rows, int64_t row_unit, int64_t columns, int64_t column_unit) const {
    if (rank >= row_parts * column_parts) return {};
    return {part_of(rows, row_unit, rank % row_parts, row_parts),
            part_of(columns, column_unit, rank / row_parts, column_parts)};
  }
};

// `cost(row_parts, column_parts)` estimates the time of the busiest thread.
template <class Cost>
Grid choose_grid(int64_t threads, Cost cost) {
  Grid best = {1, threads, cost(1, threads)};
  for (int64_t row_parts = 2; row_parts <= threads; ++row_parts) {
    const int64_t column_parts = threads / row_parts;
    row_parts = threads / column_parts;  // The most that these columns leave room for.
    const float estimate = cost(row_parts, column_parts);
    if (estimate < best.cost) best = {row_parts, column_parts, estimate};
  }
  return best;
}

// A mixture of experts: calls `multiply(team, expert, rows)` for each one that has rows. `ends` comes from the program's
// data, so it is clamped. Rows past the last end belong to no expert, and their sums are zero.
template <class Multiply>
void for_each_expert(const Team& team, const Experts& experts, int64_t rows, int64_t columns, const Epilogue& epilogue,
                     Multiply multiply) {
  constexpr int64_t width = 256;
  static const float zeros[width + line_floats] = {};
  int64_t expert = 0, begin = 0;
  for (const Range task : team.tasks({0, experts.count})) {
    for (; expert < task.end; ++expert) {
      const int64_t end = clamped(experts.ends[expert], begin, rows);
      if (end > begin && expert >= task.begin) multiply(team.within_task(), expert, Range{begin, end});
      begin = end;
    }
    if (expert < experts.count || team.rank > 0 || begin == rows) continue;
    for (int64_t column = 0; column < columns; column += width) {
      epilogue.apply(team, epilogue.arguments, {zeros, 0, 0, begin, rows - begin, column, lesser(columns - column, width)});
    }
  }
}

}  // namespace kiln
