// For operands that are read where they lie: what a GEMM costs, and how it is cut into blocks that fit the caches.
#pragma once
#include "microkernel.h"
#include "partition.h"

namespace kiln {

// Packed panels take about half of the second-level cache, which is larger on processors with wider vectors.
constexpr int64_t packed_budget = (lane_count >= 16 ? 384 : 256) * 1024 / sizeof(float);
constexpr int64_t partial_sums_budget = 768 * 1024 / sizeof(float);
constexpr int64_t deepest_block = 8192;
constexpr int64_t widest_block = 512;
constexpr int64_t tallest_block = 256;  // Where more blocks cost no more packing. Each can be a task of its own.

// Costs count vector multiply-adds, or the time that they would take.
constexpr float read_cost = 3;       // Of a vector that comes from beyond the second-level cache.
constexpr float copy_cost = 3;       // Of packing a vector.
constexpr float transpose_cost = 7;  // The same, transposing.
constexpr float gather_cost = 3 * lane_count;

// A product as the microkernel sees it: rows are broadcast, and columns lie along vectors.
struct Shape {
  int64_t batches, rows, depth, columns;
  float pack_cost;     // Of one vector of the right operand.
  float strip_cost;    // Of one element of the left operand, each time that it is read.
  bool transposed;     // The result is wanted with rows and columns exchanged.
  bool long_rows;      // The right operand is contiguous along its columns, so wide blocks read it best.

  // So few rows would not repay packing, during which nothing is fetched. The right operand is read where it lies.
  bool streams() const { return long_rows && rows <= panel_vectors * strip_rows && depth <= deepest_block; }

  // Threads split rows at whole vectors where the epilogue will see them as columns.
  int64_t row_unit() const { return transposed ? greater(lane_count, 8) : 2; }
};

// The grid's columns divide the vectors of all batches, laid end to end.
inline float estimate_cost(const Shape& shape, int64_t row_parts, int64_t column_parts) {
  const int64_t unit = shape.row_unit(), batch_vectors = divide_up(shape.columns, lane_count);
  const int64_t rows = clamped(divide_up(shape.rows, unit * row_parts) * unit, short_strip_rows, shape.rows + 3);
  const int64_t vectors = divide_up(shape.batches * batch_vectors, column_parts);
  const int64_t width = lesser(vectors, batch_vectors);
  // A tile one vector wide has too few sums to hide the latency of a multiply-add.
  const float arithmetic = width == 1 ? 1.3f : 1.0f;
  const float strips = shape.strip_cost / lesser(width, widest_block / 2 / lane_count);
  const float result = shape.transposed ? transpose_cost : 0;
  return float(vectors) * (shape.depth * (rows * (arithmetic + strips) + shape.pack_cost + read_cost) + rows * result);
}

KILN_NOINLINE inline Grid grid_for(const Shape& shape, int64_t threads) {
  return choose_grid(threads, [&](int64_t rows, int64_t columns) { return estimate_cost(shape, rows, columns); });
}

struct BlockSizes {
  int64_t rows, depth, columns;
};

// For a part that has `rows` x `columns` of a result to compute.
inline BlockSizes choose_block_sizes(const Shape& shape, int64_t rows, int64_t columns) {
  // Each block of columns reads the left operand again, and each block of depth the partial sums.
  const int64_t wanted_columns = lesser(round_up(columns, lane_count), shape.long_rows ? 256 : 128);
  const int64_t budget = shape.streams() ? packed_budget / 3 : packed_budget;
  const int64_t depth = even_piece(shape.depth, lesser(budget / wanted_columns, deepest_block), 1);
  const int64_t aligned_depth = depth < shape.depth ? round_up(depth, step_depth) : depth;
  const int64_t fitting_columns = clamped(budget / depth, wanted_columns, widest_block);
  const int64_t block_columns = lesser(even_piece(columns, fitting_columns, panel_columns), round_up(columns, lane_count));
  if (depth == shape.depth) return {even_piece(rows, tallest_block, 48), depth, block_columns};
  return {even_piece(rows, partial_sums_budget / block_columns, 48), aligned_depth, block_columns};
}

}  // namespace kiln
