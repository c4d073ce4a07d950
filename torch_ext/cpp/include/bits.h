// Masks in memory, eight elements to a byte, with the loads and stores of simd.h.
#pragma once
#include "loops.h"
#include "simd.h"

namespace kiln {

// Stands where a pointer does.
struct Bits {
  uint8_t* bytes;
  int64_t position;
  int64_t before = 0, after = 0;  // So many bits up to the position, and from it on, no other thread writes.

  explicit Bits(int64_t address, int64_t position = 0) : bytes((uint8_t*)address), position(position) {}
  Bits operator+(int64_t offset) const { return Bits(int64_t(bytes), position + offset); }
  Bits owning(int64_t bits_before, int64_t bits_after) const {
    Bits owned = *this;
    owned.before = bits_before, owned.after = bits_after;
    return owned;
  }
};

namespace detail {

// Both take 0 < count <= 16, and touch only the bytes that hold those bits.
KILN_INLINE uint32_t read_bits(Bits from, int count) {
  const uint8_t* first = from.bytes + (from.position >> 3);
  const int shift = from.position & 7;
  uint32_t word = first[0];
  if (count > 8 || shift + count > 8) word |= first[1] << 8;
  if (shift + count > 16) word |= first[2] << 16;
  return word >> shift;
}

// Another thread may be writing the rest of a byte at the edge of ours, so that one changes atomically.
KILN_INLINE void write_some_bits(Bits to, uint32_t word, int count) {
  uint8_t* byte = to.bytes + (to.position >> 3);
  const int shift = to.position & 7;
  word <<= shift;
  int first = -shift;  // The byte's first bit, from the position.
  for (uint32_t ours = ((1u << count) - 1) << shift; ours; ours >>= 8, word >>= 8, ++byte, first += 8) {
    const uint8_t old = __atomic_load_n(byte, __ATOMIC_RELAXED), flips = (old ^ word) & ours;
    if (-first <= to.before && first + 8 <= to.after) {
      *byte = old ^ flips;
    } else {
      __atomic_fetch_xor(byte, flips, __ATOMIC_RELAXED);
    }
  }
}

KILN_INLINE void write_bits(Bits to, uint32_t word, int count) {
  if ((to.position | count) & 7) return write_some_bits(to, word, count);
  to.bytes[to.position >> 3] = word;
  if (count > 8) to.bytes[(to.position >> 3) + 1] = word >> 8;
}

template <int N> KILN_INLINE Mask<N> lane_weights() { return splat<N>(1) << iota<int32_t, N>(); }

}  // namespace detail

KILN_INLINE bool load(Bits from) { return detail::read_bits(from, 1) & 1; }
KILN_INLINE void store(Bits to, bool value) { detail::write_bits(to, value, 1); }

template <int N> KILN_INLINE Mask<N> load(Bits from, int count = N) {
  return (splat<N>(int32_t(detail::read_bits(from, count))) & detail::lane_weights<N>()) != 0;
}

template <class M> KILN_INLINE void store(Bits to, M mask, int count = lanes<M>) {
#if defined(KILN_AVX)
  if constexpr (detail::fills_register<M>) return detail::write_bits(to, detail::lane_bits(mask), count);
#endif
  const M weighted = mask & detail::lane_weights<lanes<M>>();
  detail::write_bits(to, detail::fold(weighted, [](auto a, auto b) { return a | b; }), count);
}

template <class Offset, class M> KILN_INLINE M gather(Bits from, Offset offset, M mask) {
  return by_lane<int32_t, lanes<M>>([&](int lane) { return -(mask[lane] && load(from + offset(lane))); });
}

template <int N, class Offset> KILN_INLINE Mask<N> gather(Bits from, Offset offset) {
  return gather(from, offset, splat<N>(true));
}

template <class Offset, class M> KILN_INLINE void scatter(Bits to, Offset offset, M values, M mask = ~M{}) {
  for (int lane = 0; lane < lanes<M>; ++lane) {
    if (mask[lane]) store(to + offset(lane), values[lane] != 0);
  }
}

}  // namespace kiln
