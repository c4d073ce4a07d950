// f(left @ right.T) at a sparse matrix's entries, times a dense matrix that is one of the two.
// Its two routines take turns on a few rows, so that the second finds in cache what the first has gathered.
#include "gathering.h"

namespace kiln {
namespace {

constexpr int64_t gathered_bytes = 96 << 10, max_rows = 32;

// Stands in for a kernel's arguments, and makes part of a problem look like a whole one.
struct Part {
  const void* operands[4];
  const Epilogue& epilogue;
  int64_t row, column;

  static const Part& of(const int64_t* arguments) { return *reinterpret_cast<const Part*>(arguments); }

  template <int N>
  static Matrices operand(const Matrices& whole) {
    return {[](const int64_t* arguments, int64_t) { return of(arguments).operands[N]; }, whole.row_stride, 1};
  }

  Epilogue shifted() const {
    const auto apply = [](const Team& team, const int64_t* arguments, const Tile& tile) {
      const Part& part = of(arguments);
      Tile moved = tile;
      moved.row += part.row, moved.column += part.column;
      part.epilogue.apply(team, part.epilogue.arguments, moved);
    };
    return {apply, reinterpret_cast<const int64_t*>(this)};
  }
};

}  // namespace

KILN_EXPORT void kiln_outer_product(const Team& team, const OuterProduct& problem, const Epilogue& epilogue) {
  const Sddmm& first = problem.sampled;
  const Spmm& second = problem.sparse;
  const auto locate = [&](const Matrices& operand) { return data_of<void>(operand, epilogue); };
  const int32_t* const rows = data_of<int32_t>(first.rows, epilogue);
  const int32_t* const columns = data_of<int32_t>(first.columns, epilogue);
  const int32_t* const starts = data_of<int32_t>(second.starts, epilogue);
  Part sampling = {{locate(first.left), locate(first.right)}, problem.finish_entries, 0, 0};
  Part multiplying = {{locate(second.values), nullptr, locate(second.columns), locate(second.dense)}, epilogue, 0, 0};
  Sddmm sampled = {0, first.depth, first.dense_elements, first.is_double,
                            Part::operand<0>(first.left), Part::operand<1>(first.right),
                            Part::operand<2>(first.rows), Part::operand<3>(first.columns)};
  Spmm sparse = {0, second.width, 0, second.is_double,
                          Part::operand<0>(second.values), Part::operand<1>(second.starts),
                          Part::operand<2>(second.columns), Part::operand<3>(second.dense)};
  Team alone = team.within_task();
  alone.rank = 0, alone.size = 1;

  const int64_t max_entries = gathered_bytes / (second.width * sizeof(float));
  for (const Range task : tasks_for(team, starts, second.rows)) {
    const auto [begin, last] = rows_of(task, starts, second.rows);
    for (int64_t row = begin, end; row < last; row = end) {
      for (end = row + 1; end < lesser(last, row + max_rows) && starts[end + 1] - starts[row] <= max_entries;) ++end;
      sampling.column = starts[row], sampled.entries = starts[end] - starts[row];
      sampling.operands[2] = rows + starts[row], sampling.operands[3] = columns + starts[row];
      if (sampled.entries) problem.sample(alone, sampled, sampling.shifted());
      multiplying.row = row, sparse.rows = end - row, multiplying.operands[1] = starts + row;
      problem.multiply(alone, sparse, multiplying.shifted());
    }
  }
}

}  // namespace kiln
