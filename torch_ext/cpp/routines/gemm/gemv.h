// GEMV: products with only a few rows, or a few columns. They do little with each element of the large operand, so
// they read it once, in place and in memory order.
#pragma once
#include "axpy.h"
#include "dot.h"
#include "pack.h"

namespace kiln {

constexpr int max_gemv_rows = 4;

template <class V, class T>
bool is_gemv(const Batch<V>& vectors, const Batch<T>& matrices) {
  return vectors.shape.rows <= max_gemv_rows && (matrices.shape.row_stride == 1 || matrices.shape.column_stride == 1);
}

// Delivers vectors @ matrices, or its transpose.
template <class V, class T>
void multiply_gemv(const Team& team, int64_t batches, const Batch<V>& vectors, const Batch<T>& matrices,
                   bool transposed, const Epilogue& epilogue) {
  const View<T>& shape = matrices.shape;
  const int64_t count = vectors.shape.rows, depth = shape.rows, padded_columns = round_up(shape.columns, lane_count);
  const bool dots = shape.row_stride == 1 && (shape.column_stride != 1 || depth > shape.columns);
  const Range span = part_of(batches * padded_columns, lane_count, team.rank, team.size);
  if (length(span) <= 0) return;

  // Blocks of depth are summed apart, for accuracy. Blocks of columns keep the sums in the first-level cache.
  const int64_t block_depth = lesser(depth, dots ? 4096 : 1024);
  const int64_t stride = lesser(padded_columns, dots ? 256 : count > 2 ? 1024 : 2048);
  const bool packs_vectors = sizeof(V) != sizeof(float) || (dots && vectors.shape.column_stride != 1);
  const int64_t vector_stride = round_up(block_depth, lane_count);
  enum { sums, partial, packed, result };
  float* buffers[4];
  const int64_t floats[] = {count * stride, count * stride, packs_vectors ? count * vector_stride : 0,
                            transposed ? count * stride : 0};
  if (!reserve_buffers(team, floats, buffers)) return;

  Tasks tasks = team.tasks({0, divide_up(length(span), stride)});
  for (int64_t batch = batches > 1 ? span.begin / padded_columns : 0; batch * padded_columns < span.end; ++batch) {
    const View<V> left = vectors[batch];
    const View<T> right = matrices[batch];
    const int64_t end = lesser(span.end - batch * padded_columns, shape.columns);
    for (int64_t column = greater(span.begin - batch * padded_columns, 0); column < end; column += stride) {
      if (!tasks.includes((batch * padded_columns + column - span.begin) / stride)) continue;
      const int64_t columns = lesser(end - column, stride);
      for (int64_t k = 0; k < depth; k += block_depth) {
        const Range some_depth = {k, lesser(k + block_depth, depth)};
        const View<V> given = left.slice({0, count}, some_depth);
        View<float> factors = {(const float*)given.data, count, given.columns, given.row_stride, given.column_stride};
        const View<T> block = right.slice(some_depth, {column, column + columns});
        float* out = buffers[k == 0 ? sums : partial];
        if (packs_vectors) {
          (given.column_stride == 1 ? copy_rows<V> : gather_elements<V>)(given, buffers[packed], vector_stride);
          factors = {buffers[packed], count, factors.columns, vector_stride, 1};
        }
        if (dots) {
          multiply_by_dots(factors, block.transposed(), out, stride);
        } else {
          multiply_by_axpy(factors, block, out, stride);
        }
        for (int64_t v = 0; k > 0 && v < count; ++v) {
          float* sum = buffers[sums] + v * stride;
          for (int64_t j = 0; j < columns; j += 4) store(sum + j, load<4>(sum + j) + load<4>(out + v * stride + j));
        }
      }

      Tile tile = {buffers[sums], stride, batch, 0, count, column, columns};
      if (transposed) {
        for (int64_t v = 0; v < count; ++v) {
          for (int64_t j = 0; j < columns; ++j) buffers[result][j * count + v] = buffers[sums][v * stride + j];
        }
        tile = {buffers[result], count, batch, column, columns, 0, count};
      }
      epilogue.apply(team, epilogue.arguments, tile);
    }
  }
}

}  // namespace kiln
