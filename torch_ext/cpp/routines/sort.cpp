// The places of each row's first elements in order: a stable sort, or the top k. NaN counts as the largest number.
#include <algorithm>

#include "view.h"

namespace kiln {
namespace {

template <class Key>
struct Entry {
  Key key;
  int64_t place;
};

template <class Key, bool Descending>
void order_rows(const Team& team, const Sort& problem, const Epilogue& epilogue) {
  const auto precedes = [](const Entry<Key>& a, const Entry<Key>& b) {
    const Key low = Descending ? b.key : a.key, high = Descending ? a.key : b.key;
    return low < high || (high != high && low == low);
  };
  const int64_t length = problem.length, count = problem.count;
  float* buffers[2];
  if (!reserve_buffers(team, {4 * length, count}, buffers)) return;
  auto* const first = reinterpret_cast<Entry<Key>*>(buffers[0]);
  const auto* keys = static_cast<const Key*>(problem.keys.locate(epilogue.arguments, 0));
  for (const Range rows : team.shares(problem.rows)) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t i = 0; i < length; ++i) first[i] = {keys[row * problem.keys.row_stride + i * problem.keys.column_stride], i};
      // For the top k these are the algorithms that eager uses, so that it and we choose alike among equal keys.
      if (problem.is_stable) {
        std::sort(first, first + length,
                  [&](const auto& a, const auto& b) { return precedes(a, b) || (!precedes(b, a) && a.place < b.place); });
      } else if (count * 64 <= length) {
        std::partial_sort(first, first + count, first + length, precedes);
      } else {
        std::nth_element(first, first + count - 1, first + length, precedes);
        if (problem.is_sorted) std::sort(first, first + count - 1, precedes);
      }
      for (int64_t i = 0; i < count; ++i) reinterpret_cast<int32_t*>(buffers[1])[i] = first[i].place;
      epilogue.apply(team, epilogue.arguments, {buffers[1], count, 0, row, 1, 0, count});
    }
  }
}

}  // namespace

KILN_EXPORT void kiln_sort(const Team& team, const Sort& problem, const Epilogue& epilogue) {
  const auto floats = problem.is_descending ? order_rows<double, true> : order_rows<double, false>;
  const auto integers = problem.is_descending ? order_rows<int64_t, true> : order_rows<int64_t, false>;
  (problem.has_float_keys ? floats : integers)(team, problem, epilogue);
}

}  // namespace kiln
