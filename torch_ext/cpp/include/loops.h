// Index arithmetic and the division of loops between threads, for generated code.
#pragma once
#include "team.h"
#include "vector.h"

namespace kiln {

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a < b ? b : a; }

// Divisors are positive. This one is for numerators known not to be negative, where unsigned division is cheaper.
KILN_INLINE int64_t quotient(int64_t a, int64_t divisor) { return uint64_t(a) / uint64_t(divisor); }
KILN_INLINE int64_t floor_quotient(int64_t a, int64_t divisor) { return a / divisor - (a % divisor < 0); }

// A thread's share counts the points of a whole nest of loops. This is the part of one loop that reaches into it:
// `first` is the point where this run of the loop starts, and each of its `count` steps covers `step` points.
KILN_INLINE Range steps_in(Range share, int64_t first, int64_t count, int64_t step) {
  return {quotient(greater(share.begin - first, 0), step), lesser(quotient(share.end - first + step - 1, step), count)};
}

// The lanes at which 0 <= start + lane * Step < extent.
template <int N, int Step> KILN_INLINE Mask<N> lanes_within(int64_t start, int64_t extent) {
  return lanes_between<N>(-floor_quotient(start, Step), -floor_quotient(start - extent, Step));
}

// The lanes at which 0 <= start + offset < extent, for offsets below 2^30 either way.
template <class M> KILN_INLINE M offsets_within(M offsets, int64_t start, int64_t extent) {
  const auto narrow = [](int64_t limit) { return int32_t(greater(lesser(limit, 1 << 30), -(1 << 30))); };
  return (offsets >= narrow(-start)) & (offsets < narrow(extent - start));
}

template <class T, int N, class Function> KILN_INLINE Vec<T, N> by_lane(Function value) {
  Vec<T, N> result{};
  KILN_UNROLL
  for (int lane = 0; lane < N; ++lane) result[lane] = T(value(lane));
  return result;
}

// Lane i is lane Source[i] of `v`, or zero where that is past the last.
template <int... Source, class V> KILN_INLINE V pick(V v) {
#if defined(__clang__)
  return __builtin_shufflevector(v, V{}, Source...);
#else
  return __builtin_shuffle(v, V{}, detail::Signed<V>{Source...});
#endif
}

}  // namespace kiln
