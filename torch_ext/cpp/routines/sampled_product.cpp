// A product of two dense matrices at a sparse matrix's entries. Threads take equal numbers of entries.
#include "gathering.h"

namespace kiln {
namespace {

constexpr int64_t tile_entries = 256, together = 4, block_depth = 4096;

template <class T>
void multiply(const Team& team, const SampledProduct& problem, const Epilogue& epilogue) {
  constexpr int lanes = lanes_of<T>;
  const T *const left = data_of<T>(problem.left, epilogue), *const right = data_of<T>(problem.right, epilogue);
  const int32_t* const rows = data_of<int32_t>(problem.rows, epilogue);
  const int32_t* const columns = data_of<int32_t>(problem.columns, epilogue);
  const int64_t left_stride = problem.left.row_stride, right_stride = problem.right.row_stride;
  const int64_t depth = problem.depth, last = problem.entries - 1;
  const Range share = team.share((problem.entries + tile_entries - 1) / tile_entries);
  alignas(64) T tile[tile_entries + 16] = {};

  for (int64_t first = share.begin * tile_entries; first < share.end * tile_entries; first += tile_entries) {
    const int64_t count = lesser(tile_entries, problem.entries - first);
    for (int64_t entry = 0; entry < count; entry += together) {
      const T *a[together], *b[together];
      T totals[together] = {};
      KILN_UNROLL for (int n = 0; n < together; ++n) {
        const int64_t own = lesser(first + entry + n, last), later = lesser(own + entries_ahead, last);
        a[n] = left + rows[own] * left_stride;
        b[n] = right + columns[own] * right_stride;
        // One of the two repeats from entry to entry, and is in cache.
        if (rows[later] != rows[later - (later > 0)]) prefetch_row(left + rows[later] * left_stride, depth);
        if (columns[later] != columns[later - (later > 0)]) prefetch_row(right + columns[later] * right_stride, depth);
      }
      for (int64_t k = 0; k < depth;) {
        const int64_t end = lesser(k + block_depth, depth);
        Vec<T, lanes> sums[together] = {};
        for (; k + lanes <= end; k += lanes) {
          KILN_UNROLL for (int n = 0; n < together; ++n) sums[n] = fma(load<lanes>(a[n] + k), load<lanes>(b[n] + k), sums[n]);
        }
        if (const int rest = end - k; rest > 0) {
          KILN_UNROLL for (int n = 0; n < together; ++n) {
            sums[n] = fma(load<lanes>(a[n] + k, rest), load<lanes>(b[n] + k, rest), sums[n]);
          }
          k = end;
        }
        KILN_UNROLL for (int n = 0; n < together; ++n) totals[n] += reduce_sum(sums[n]);
      }
      KILN_UNROLL for (int n = 0; n < together; ++n) tile[entry + n] = totals[n];
    }
    epilogue.apply(team, epilogue.arguments, {reinterpret_cast<const float*>(tile), tile_entries, 0, 0, 1, first, count});
  }
}

}  // namespace

KILN_EXPORT void kiln_sampled_product(const Team& team, const SampledProduct& problem, const Epilogue& epilogue) {
  (problem.is_double ? multiply<double> : multiply<float>)(team, problem, epilogue);
}

}  // namespace kiln
