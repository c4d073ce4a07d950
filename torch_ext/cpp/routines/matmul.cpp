// Batched matrix products of any sizes and strides.
#include "blocked.h"
#include "thin.h"

namespace kiln {
namespace {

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
    return {batches, a.rows, a.columns, b.columns, pack_cost, strip_cost, transposed, b.column_stride == 1};
  }

  View<Left> left(int64_t batch) const { return lefts[batch]; }

  View<Right> source(int64_t batch, Range depth, Range columns) const { return rights[batch].slice(depth, columns); }

  Panels<float> pack(int64_t batch, Range depth, Range columns, float* buffer) const {
    const View<Right> block = source(batch, depth, columns);
    const bool compact = block.rows * block.row_stride <= 4096;
    return (compact || shape(1, false).streams()) && is_panels(block) ? as_panels(block) : pack_panels(block, buffer);
  }

  void deliver(const Tile& tile) const { epilogue.apply(team, epilogue.arguments, tile); }
};

}  // namespace

KILN_EXPORT void kiln_matmul(const Team& team, const Matmul& matmul, const Epilogue& epilogue) {
  const auto left = Batch<float>::of(matmul.left, matmul.rows, matmul.depth, epilogue);
  const auto right = Batch<float>::of(matmul.right, matmul.depth, matmul.columns, epilogue);

  // Everything can also be computed as the transpose of right.T @ left.T, where the operands change roles.
  using Product = MatrixProduct<float, float>;
  const Product products[2] = {{team, epilogue, left, right}, {team, epilogue, right.transposed(), left.transposed()}};

  const bool few_columns = matmul.columns < matmul.rows;
  if (const Product& thin = products[few_columns]; is_thin(thin.lefts, thin.rights)) {
    return multiply_thin(team, matmul.batches, thin.lefts, thin.rights, few_columns, epilogue);
  }

  const Shape shapes[2] = {products[0].shape(matmul.batches, false), products[1].shape(matmul.batches, true)};
  const Grid grids[2] = {choose_grid(shapes[0], team.size), choose_grid(shapes[1], team.size)};
  const bool transposed = grids[1].cost < grids[0].cost;
  BlockedProduct<Product>(products[transposed], shapes[transposed]).run(team, grids[transposed]);
}

}  // namespace kiln
