// GEMM of batched operands with any sizes and strides, which are read where they lie.
#pragma once
#include "blocked.h"
#include "gemv.h"

namespace kiln {

template <class Left, class Right>
struct MatrixProduct {
  static constexpr bool may_transpose = true;

  const Team& team;
  const Epilogue& epilogue;
  Batch<Left> lefts;
  Batch<Right> rights;

  Shape shape(int64_t batches, bool transposed) const {
    const View<Left>& a = lefts.shape;
    const View<Right>& b = rights.shape;
    const float pack_cost = b.column_stride == 1 ? copy_cost : b.row_stride == 1 ? transpose_cost : gather_cost;
    const float strip_cost = a.column_stride == 1 ? read_cost / lane_count
                             : a.row_stride == 1  ? (read_cost + 2 * copy_cost) / strip_rows
                                                  : read_cost;
    const float widening_left = sizeof(Left) == sizeof(float) ? 0 : copy_cost / lane_count;
    const float widening_right = sizeof(Right) == sizeof(float) ? 0 : copy_cost;
    return {batches, a.rows, a.columns, b.columns, pack_cost + widening_right, strip_cost + widening_left, transposed,
            b.column_stride == 1};
  }

  View<Left> left(int64_t batch) const { return lefts[batch]; }

  View<Right> source(int64_t batch, Range depth, Range columns) const { return rights[batch].slice(depth, columns); }

  Panels<float> pack(int64_t batch, Range depth, Range columns, float* buffer) const {
    const View<Right> block = source(batch, depth, columns);
    if constexpr (sizeof(Right) == sizeof(float)) {
      const bool compact = block.rows * block.row_stride <= 4096;
      if ((compact || shape(1, false).streams()) && is_panels(block)) return as_panels(block);
    }
    return pack_panels(block, buffer);
  }

  void deliver(const Tile& tile) const { epilogue.apply(team, epilogue.arguments, tile); }
};

template <class Left, class Right>
void multiply_batches(const Team& team, int64_t batches, const Batch<Left>& left, const Batch<Right>& right,
                      const Epilogue& epilogue) {
  // Everything can also be computed as the transpose of right.T @ left.T, where the operands change roles.
  const MatrixProduct<Left, Right> direct = {team, epilogue, left, right};
  const MatrixProduct<Right, Left> swapped = {team, epilogue, right.transposed(), left.transposed()};
  if (right.shape.columns < left.shape.rows) {
    if (is_gemv(swapped.lefts, swapped.rights)) {
      return multiply_gemv(team, batches, swapped.lefts, swapped.rights, true, epilogue);
    }
  } else if (is_gemv(left, right)) {
    return multiply_gemv(team, batches, left, right, false, epilogue);
  }
  const Shape shapes[2] = {direct.shape(batches, false), swapped.shape(batches, true)};
  const Grid grids[2] = {grid_for(shapes[0], team.size), grid_for(shapes[1], team.size)};
  if (grids[1].cost < grids[0].cost) return BlockedProduct(swapped, shapes[1]).run(team, grids[1]);
  BlockedProduct(direct, shapes[0]).run(team, grids[0]);
}

// Hands an expert's tiles on, at their rows of the whole result.
struct ShiftedEpilogue {
  const Epilogue& whole;
  int64_t first_row;

  static void apply(const Team& team, const int64_t* arguments, const Tile& tile) {
    const auto& self = *reinterpret_cast<const ShiftedEpilogue*>(arguments);
    Tile shifted = tile;
    shifted.row += self.first_row;
    self.whole.apply(team, self.whole.arguments, shifted);
  }
};

template <class Left, class Right>
void multiply_operands(const Team& team, const Matmul& problem, const Epilogue& epilogue) {
  const auto left = Batch<Left>::of(problem.left, problem.rows, problem.depth, epilogue);
  const auto right = Batch<Right>::of(problem.right, problem.depth, problem.columns, epilogue);
  if (!problem.experts.ends) return multiply_batches(team, problem.batches, left, right, epilogue);
  const auto multiply = [&](const Team& team, int64_t expert, Range rows) {
    const ShiftedEpilogue shifted = {epilogue, rows.begin};
    multiply_batches(team, 1, Batch<Left>::of(left[0].slice(rows, {0, problem.depth})), Batch<Right>::of(right[expert]),
                     {ShiftedEpilogue::apply, reinterpret_cast<const int64_t*>(&shifted)});
  };
  for_each_expert(team, problem.experts, problem.rows, problem.columns, epilogue, multiply);
}

// Each operand is in float32, or in `HalfType`.
template <class HalfType>
void matmul(const Team& team, const Matmul& problem, const Epilogue& epilogue) {
  const auto with_float = problem.right_is_half ? multiply_operands<float, HalfType> : multiply_operands<float, float>;
  const auto with_half = problem.right_is_half ? multiply_operands<HalfType, HalfType> : multiply_operands<HalfType, float>;
  (problem.left_is_half ? with_half : with_float)(team, problem, epilogue);
}

}  // namespace kiln
