// A product of two dense matrices at a sparse matrix's entries. Threads take equal numbers of entries.
#include "gathering.h"

namespace kiln {
namespace {

constexpr int64_t tile_entries = 256;

template <class T>
struct Side {
  const T* data;
  int64_t stride;
  const int32_t* indices;

  const T* row(int64_t entry) const { return data + indices[entry] * stride; }

  int repeats(Range entries) const {
    int count = 0;
    for (int64_t entry = entries.begin + 1; entry < entries.end; ++entry) count += indices[entry] == indices[entry - 1];
    return count;
  }
};

// The steady side's row stays in registers while its entries last. `width` fills all but the last of the vectors.
template <class T, int Vectors>
void add_products(const Side<T> steady, const Side<T> moving, Range entries, int width, Prefetcher prefetcher, T* tile) {
  constexpr int lanes = lanes_of<T>;
  const int rest = width - (Vectors - 1) * lanes;
  const auto part = [rest](const T* row, int v) __attribute__((always_inline)) {
    return v + 1 < Vectors ? load<lanes>(row + v * lanes) : load<lanes>(row + v * lanes, rest);
  };
  for (int64_t entry = entries.begin; entry < entries.end;) {
    const int32_t index = steady.indices[entry];
    Vec<T, lanes> own[Vectors];
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) own[v] = part(steady.row(entry), v);
    do {
      prefetcher.fetch<Vectors>(moving.row(prefetcher.ahead_of(entry)));
      const T* const other = moving.row(entry);
      Vec<T, lanes> sums[2] = {};
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) sums[v % 2] = fma(own[v], part(other, v), sums[v % 2]);
      *tile++ += reduce_sum(sums[0] + sums[1]);
    } while (++entry < entries.end && steady.indices[entry] == index);
  }
}

template <class T>
void multiply(const Team& team, const SampledProduct& problem, const Epilogue& epilogue) {
  constexpr int64_t lanes = lanes_of<T>, widest = most_vectors * lanes;
  constexpr decltype(&add_products<T, 1>) by_vectors[most_vectors] = {
      add_products<T, 1>, add_products<T, 2>, add_products<T, 3>, add_products<T, 4>,
      add_products<T, 5>, add_products<T, 6>, add_products<T, 7>, add_products<T, 8>};
  const Side<T> sides[2] = {
      {data_of<T>(problem.left, epilogue), problem.left.row_stride, data_of<int32_t>(problem.rows, epilogue)},
      {data_of<T>(problem.right, epilogue), problem.right.row_stride, data_of<int32_t>(problem.columns, epilogue)}};
  const Prefetcher prefetcher(problem.entries, problem.dense_elements * sizeof(T));
  const Range share = team.share(divide_up(problem.entries, tile_entries));

  for (int64_t first = share.begin * tile_entries; first < share.end * tile_entries; first += tile_entries) {
    const Range entries = {first, lesser(first + tile_entries, problem.entries)};
    const bool by_columns = sides[1].repeats(entries) > sides[0].repeats(entries);  // As in a transposed matrix.
    Side<T> steady = sides[by_columns], moving = sides[!by_columns];
    alignas(64) T tile[tile_entries + 16] = {};
    for (int64_t k = 0; k < problem.depth; k += widest, steady.data += widest, moving.data += widest) {
      const int64_t width = lesser(widest, problem.depth - k);
      by_vectors[(width - 1) / lanes](steady, moving, entries, width, prefetcher, tile);
    }
    const Tile result = {reinterpret_cast<const float*>(tile), tile_entries, 0, 0, 1, first, length(entries)};
    epilogue.apply(team, epilogue.arguments, result);
  }
}

}  // namespace

KILN_EXPORT void kiln_sampled_product(const Team& team, const SampledProduct& problem, const Epilogue& epilogue) {
  (problem.is_double ? multiply<double> : multiply<float>)(team, problem, epilogue);
}

}  // namespace kiln
