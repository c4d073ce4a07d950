// What the routines for sparse matrices share: they read whole rows of a dense matrix, in no order.
#pragma once
#include "view.h"

namespace kiln {

// Rows are asked for this many entries ahead, since no hardware prefetcher can guess them.
constexpr int64_t entries_ahead = 8;

template <class T>
constexpr int lanes_of = lane_count * sizeof(float) / sizeof(T);

template <class T>
const T* data_of(const Matrices& matrices, const Epilogue& epilogue) {
  return static_cast<const T*>(matrices.locate(epilogue.arguments, 0));
}

// Once a row has begun, the hardware fetches the rest of a long one.
template <class T>
KILN_INLINE void prefetch_row(const T* row, int64_t length) {
  const int64_t bytes = lesser(length * sizeof(T), 512);
  for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(reinterpret_cast<const char*>(row) + byte);
  __builtin_prefetch(reinterpret_cast<const char*>(row) + bytes - 1);
}

}  // namespace kiln
