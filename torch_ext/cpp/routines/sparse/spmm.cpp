// A CSR matrix times a dense one. Threads take whole rows, with about equal numbers of entries.
#include "gathering.h"

namespace kiln {
namespace {

constexpr int64_t tile_rows = 32;
constexpr int64_t block_entries = 128;  // Summed apart, for accuracy.

template <class T>
struct Operands {
  const T *values, *dense;
  const int32_t *starts, *columns;
  int64_t stride;
  Prefetcher prefetcher;
};

// Each row of the result stays in registers. `width` columns fill all but the last of the vectors.
template <class T, int Vectors>
void multiply_rows(const Operands<T> x, Range rows, int64_t column, int64_t width, T* tile, int64_t tile_stride) {
  constexpr int lanes = lanes_of<T>;
  const int rest = width - (Vectors - 1) * lanes;
  for (int64_t row = rows.begin; row < rows.end; ++row, tile += tile_stride) {
    int64_t entry = x.starts[row];
    do {
      const bool is_first = entry == x.starts[row];
      Vec<T, lanes> sums[Vectors] = {};
      for (const int64_t end = lesser(entry + block_entries, x.starts[row + 1]); entry < end; ++entry) {
        x.prefetcher.fetch(x.dense + x.columns[x.prefetcher.ahead_of(entry)] * x.stride + column, Vectors * lanes);
        const T* const source = x.dense + x.columns[entry] * x.stride + column;
        const auto value = splat<lanes>(x.values[entry]);
        KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
          const T* const from = source + v * lanes;
          sums[v] = fma(v + 1 < Vectors ? load<lanes>(from) : load<lanes>(from, rest), value, sums[v]);
        }
      }
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(tile + v * lanes, is_first ? sums[v] : sums[v] + load<lanes>(tile + v * lanes));
      }
    } while (entry < x.starts[row + 1]);
  }
}

template <class T>
void multiply_by_vector(const Operands<T> x, Range rows, T* tile) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const auto term = [&](int64_t entry) { return double(x.values[entry] * x.dense[x.columns[entry] * x.stride]); };
    double even = 0, odd = 0;
    int64_t entry = x.starts[row];
    for (; entry + 2 <= x.starts[row + 1]; entry += 2) even += term(entry), odd += term(entry + 1);
    *tile++ = T(even + odd + (entry < x.starts[row + 1] ? term(entry) : 0));
  }
}

template <class T>
void multiply(const Team& team, const Spmm& problem, const Epilogue& epilogue) {
  constexpr int64_t lanes = lanes_of<T>, widest = max_vectors * lanes;
  constexpr decltype(&multiply_rows<T, 1>) by_vectors[max_vectors] = {
      multiply_rows<T, 1>, multiply_rows<T, 2>, multiply_rows<T, 3>, multiply_rows<T, 4>,
      multiply_rows<T, 5>, multiply_rows<T, 6>, multiply_rows<T, 7>, multiply_rows<T, 8>};
  const int32_t* const starts = data_of<int32_t>(problem.starts, epilogue);
  const Operands<T> x = {data_of<T>(problem.values, epilogue),        data_of<T>(problem.dense, epilogue), starts,
                         data_of<int32_t>(problem.columns, epilogue), problem.dense.row_stride,
                         {starts[problem.rows], int64_t(problem.dense_elements * sizeof(T))}};
  const int64_t step = problem.width == 1 ? tile_rows * widest : tile_rows;
  alignas(64) T tile[tile_rows * widest + 16];

  for (const Range task : tasks_for(team, starts, problem.rows)) {
    const Range own = rows_of(task, starts, problem.rows);
    for (int64_t row = own.begin; row < own.end; row += step) {
      const Range rows = {row, lesser(row + step, own.end)};
      for (int64_t column = 0; column < problem.width; column += widest) {
        const int64_t width = lesser(widest, problem.width - column), stride = problem.width == 1 ? 1 : widest;
        if (problem.width == 1) {
          multiply_by_vector(x, rows, tile);
        } else {
          by_vectors[(width - 1) / lanes](x, rows, column, width, tile, stride);
        }
        const Tile result = {reinterpret_cast<const float*>(tile), stride, 0, row, rows.end - row, column, width};
        epilogue.apply(team, epilogue.arguments, result);
      }
    }
  }
}

}  // namespace

KILN_EXPORT void kiln_spmm(const Team& team, const Spmm& problem, const Epilogue& epilogue) {
  (problem.is_double ? multiply<double> : multiply<float>)(team, problem, epilogue);
}

}  // namespace kiln
