// Counter-based random numbers: a draw depends on the seed and its position alone, whichever thread or lane makes it.
#pragma once
#include "simd.h"

namespace kiln {
namespace detail {

// The first word of Threefry-2x32 with 13 rounds (Salmon et al. 2011). It needs no wide multiplication.
template <class V> KILN_INLINE V threefry(int64_t seed, V low, V high) {
  constexpr int rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[3] = {uint32_t(seed), uint32_t(seed >> 32), uint32_t(seed ^ seed >> 32) ^ 0x1bd11bda};
  KILN_UNROLL
  for (uint32_t round = 0; round < 13; ++round) {
    if (round % 4 == 0) {
      low += keys[round / 4 % 3];
      high += keys[(round / 4 + 1) % 3] + round / 4;
    }
    low += high;
    high = (high << rotations[round % 8] | high >> (32 - rotations[round % 8])) ^ low;
  }
  return low;
}

template <class V> KILN_INLINE Like<float, V> to_unit_interval(V word) {
  return cast<float>(cast<int32_t>(word >> 8)) * 0x1p-24f;
}

}  // namespace detail

// In [0, 1), with 24 random bits.
KILN_INLINE float uniform(int64_t seed, int64_t counter) {
  return detail::to_unit_interval(detail::threefry(seed, uint32_t(counter), uint32_t(counter >> 32)));
}

// Lane i is uniform(seed, counter + i).
template <int N> KILN_INLINE Vec<float, N> uniform(int64_t seed, int64_t counter) {
  using Words = Vec<uint32_t, N>;
  Words first = splat<N>(uint32_t(counter)), low = first + iota<uint32_t, N>();
  Words carry = (first & ~low) >> 31;
  return detail::to_unit_interval(detail::threefry(seed, low, uint32_t(counter >> 32) + carry));
}

}  // namespace kiln
