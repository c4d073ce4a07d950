// A product of two dense matrices at a sparse matrix's entries. Threads take equal numbers of entries.
#include "gathering.h"

namespace kiln {
namespace {

constexpr int64_t tile_entries = 256;
constexpr int group = 4;               // Entries in step, so that their rows arrive at the same time.
constexpr int64_t block_vectors = 32;  // Summed apart, for accuracy.

template <class T>
struct Side {
  const T* data;
  int64_t stride;
  const int32_t* indices;

  const T* row(int64_t entry) const { return data + indices[entry] * stride; }
};

// Adds the products of `width` columns to whole groups of `tile`. Past the end, the last entry is repeated.
template <class T>
void add_products(const Side<T> left, const Side<T> right, Range entries, int64_t width, Prefetcher prefetcher, T* tile) {
  constexpr int lanes = lanes_of<T>;
  const int64_t whole = (width - 1) / lanes * lanes;
  const int rest = width - whole;
  for (int64_t first = entries.begin; first < entries.end; first += group, tile += group) {
    const T *lefts[group], *rights[group];
    Vec<T, lanes> sums[group] = {};
    KILN_UNROLL for (int e = 0; e < group; ++e) {
      const int64_t entry = lesser(first + e, entries.end - 1), ahead = prefetcher.ahead_of(entry);
      lefts[e] = left.row(entry), rights[e] = right.row(entry);
      prefetcher.fetch(left.row(ahead), width), prefetcher.fetch(right.row(ahead), width);
    }
    for (int64_t k = 0; k < whole; k += lanes) {
      KILN_UNROLL for (int e = 0; e < group; ++e) {
        sums[e] = fma(load<lanes>(lefts[e] + k), load<lanes>(rights[e] + k), sums[e]);
      }
    }
    KILN_UNROLL for (int e = 0; e < group; ++e) {
      tile[e] += reduce_sum(fma(load<lanes>(lefts[e] + whole, rest), load<lanes>(rights[e] + whole, rest), sums[e]));
    }
  }
}

template <class T>
void multiply(const Team& team, const Sddmm& problem, const Epilogue& epilogue) {
  constexpr int64_t widest = block_vectors * lanes_of<T>;
  const Side<T> sides[2] = {
      {data_of<T>(problem.left, epilogue), problem.left.row_stride, data_of<int32_t>(problem.rows, epilogue)},
      {data_of<T>(problem.right, epilogue), problem.right.row_stride, data_of<int32_t>(problem.columns, epilogue)}};
  const Prefetcher prefetcher(problem.entries, problem.dense_elements * sizeof(T));

  for (const Range share : team.shares(divide_up(problem.entries, tile_entries))) {
    for (int64_t first = share.begin * tile_entries; first < share.end * tile_entries; first += tile_entries) {
      const Range entries = {first, lesser(first + tile_entries, problem.entries)};
      Side<T> left = sides[0], right = sides[1];
      alignas(64) T tile[tile_entries + 16] = {};
      for (int64_t k = 0; k < problem.depth; k += widest, left.data += widest, right.data += widest) {
        add_products(left, right, entries, lesser(widest, problem.depth - k), prefetcher, tile);
      }
      const Tile result = {reinterpret_cast<const float*>(tile), tile_entries, 0, 0, 1, first, length(entries)};
      epilogue.apply(team, epilogue.arguments, result);
    }
  }
}

}  // namespace

KILN_EXPORT void kiln_sddmm(const Team& team, const Sddmm& problem, const Epilogue& epilogue) {
  (problem.is_double ? multiply<double> : multiply<float>)(team, problem, epilogue);
}

}  // namespace kiln
