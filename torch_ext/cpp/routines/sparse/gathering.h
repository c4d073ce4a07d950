// What the routines for sparse matrices share: they read whole rows of a dense matrix, in no order.
#pragma once
#include "view.h"

namespace kiln {

constexpr int max_vectors = 8;  // Of one row, in registers.

template <class T>
constexpr int lanes_of = lane_count * sizeof(float) / sizeof(T);

template <class T>
const T* data_of(const Matrices& matrices, const Epilogue& epilogue) {
  return static_cast<const T*>(matrices.locate(epilogue.arguments, 0));
}

constexpr int64_t row_weight = 4;  // A row costs as much as this many entries, even if it is empty.

// The first row that has at least this much work before it.
inline int64_t row_after(const int32_t* starts, int64_t rows, int64_t work) {
  int64_t low = 0, high = rows;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (starts[middle] + middle * row_weight < work) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Tasks count work, so that they are equal however the entries lie.
inline Tasks tasks_for(const Team& team, const int32_t* starts, int64_t rows) {
  return team.shares(starts[rows] + rows * row_weight);
}

inline Range rows_of(Range task, const int32_t* starts, int64_t rows) {
  return {row_after(starts, rows, task.begin), row_after(starts, rows, task.end)};
}

// Asks for a row some entries ahead, since no hardware prefetcher can guess it.
struct Prefetcher {
  int64_t last;
  bool is_in_memory;  // From the last cache, asking for more than a row's first line only slows the loads.

  Prefetcher(int64_t entries, int64_t dense_bytes) : last(entries - 1), is_in_memory(dense_bytes > 16 << 20) {}

  int64_t ahead_of(int64_t entry) const { return lesser(entry + 8, last); }

  template <class T>
  void fetch(const T* row, int64_t width) const {
    __builtin_prefetch(row);
    if (!is_in_memory) return;
    for (int64_t k = width - 1; k > 0; k -= 64 / sizeof(T)) __builtin_prefetch(row + k);
  }
};

}  // namespace kiln
