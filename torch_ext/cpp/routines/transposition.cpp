// Hands generated code a matrix with contiguous columns as tiles with contiguous rows.
#include "pack.h"

namespace kiln {

KILN_EXPORT void kiln_transposition(const Team& team, const Transposition& problem, const Epilogue& epilogue) {
  // Both the reads and the writes then use several whole lines at a stretch, and the tile stays in the first cache.
  const int64_t rows = even_piece(problem.rows, 64, lane_count), columns = even_piece(problem.columns, 96, lane_count);
  const int64_t down = divide_up(problem.rows, rows), across = divide_up(problem.columns, columns);
  float* tile[1];
  if (!reserve_buffers(team, {rows * columns}, tile)) return;
  const auto source = Batch<float>::of(problem.source, problem.rows, problem.columns, epilogue);
  for (const Range items : team.shares(problem.batches * down * across)) {
    for (int64_t item = items.begin; item < items.end; ++item) {
      const int64_t batch = item / across / down, row = item / across % down * rows, column = item % across * columns;
      const View<float> block =
          source[batch].slice({row, lesser(row + rows, problem.rows)}, {column, lesser(column + columns, problem.columns)});
      transpose_columns(block, tile[0], columns);
      epilogue.apply(team, epilogue.arguments, {tile[0], columns, batch, row, block.rows, column, block.columns});
    }
  }
}

}  // namespace kiln
