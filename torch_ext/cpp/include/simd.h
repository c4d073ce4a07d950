// Vectors to and from memory. Pointers are to a storage type S and need no alignment; values have its compute type.
#pragma once
#include "convert.h"
#include "vector.h"

namespace kiln {
namespace detail {

// Raw is the element that holds the bits of S. Both functions take scalars and vectors.
template <class S> struct Storage {
  using Raw = S;
  template <class V> static KILN_INLINE V decode(V raw) { return raw; }
  template <class V> static KILN_INLINE Like<S, V> encode(V x) { return x; }
};
template <> struct Storage<Half> {
  using Raw = uint16_t;
  template <class V> static KILN_INLINE auto decode(V raw) { return from_half(raw); }
  template <class V> static KILN_INLINE auto encode(V x) { return to_half(cast<float>(x)); }
};
template <> struct Storage<BFloat16> {
  using Raw = uint16_t;
  template <class V> static KILN_INLINE auto decode(V raw) { return from_bfloat16(raw); }
  template <class V> static KILN_INLINE auto encode(V x) { return to_bfloat16(cast<float>(x)); }
};
template <> struct Storage<bool> {
  using Raw = uint8_t;
  template <class V> static KILN_INLINE Condition<V> decode(V raw) { return cast<int32_t>(raw) > 0; }
  template <class V> static KILN_INLINE auto encode(V mask) { return from_bool<uint8_t>(mask); }
};

template <class S> using Raw = typename Storage<S>::Raw;

template <class V> KILN_INLINE V read(const void* p) {
  V raw;
  __builtin_memcpy(&raw, p, sizeof raw);
  return raw;
}

template <class V> KILN_INLINE void write(void* p, V raw) { __builtin_memcpy(p, &raw, sizeof raw); }

#if defined(KILN_AVX512)

template <class V> constexpr bool hardware_masks = fills_register<Mask<lanes<V>>> && sizeof(V) <= vector_bytes;

// Tells the compiler which memory an instruction may touch.
template <class V> using Bytes = char[sizeof(V)];

template <int N> KILN_INLINE uint16_t hardware_mask(Mask<N> mask) { return lane_bits(mask); }
template <int N> KILN_INLINE uint16_t hardware_mask(int count) { return (1u << count) - 1; }

template <class V> KILN_INLINE V read_masked(const void* p, uint16_t mask) {
  Padded<V> raw;
#define KILN_MOVE(BITS)                         \
  if constexpr (sizeof(Element<V>) * 8 == BITS) \
    asm("vmovdqu" #BITS " %1, %0%{%2%}%{z%}" : "=v"(raw) : "m"(*(const Bytes<V>*)p), "Yk"(mask));
  KILN_MOVE(8) KILN_MOVE(16) KILN_MOVE(32) KILN_MOVE(64)
#undef KILN_MOVE
  return slice<lanes<V>>(raw);
}

template <class V> KILN_INLINE void write_masked(void* p, V raw, uint16_t mask) {
#define KILN_MOVE(BITS)                         \
  if constexpr (sizeof(Element<V>) * 8 == BITS) \
    asm("vmovdqu" #BITS " %1, %0%{%2%}" : "+m"(*(Bytes<V>*)p) : "v"(pad(raw)), "Yk"(mask));
  KILN_MOVE(8) KILN_MOVE(16) KILN_MOVE(32) KILN_MOVE(64)
#undef KILN_MOVE
}

#elif defined(KILN_AVX)

template <class V> constexpr bool hardware_masks = fills_register<V> && sizeof(Element<V>) >= 4;

template <int N> KILN_INLINE Mask<N> hardware_mask(Mask<N> mask) { return mask; }
template <int N> KILN_INLINE Mask<N> hardware_mask(int count) { return iota<int32_t, N>() < count; }

// A 64-bit lane moves as two floats.
template <class V, class M> KILN_INLINE V read_masked(const void* p, M mask) {
  auto wide = (Mask<sizeof(V) / 4>)resize<Element<Signed<V>>>(mask);
  if constexpr (sizeof(V) == 16) return (V)__builtin_ia32_maskloadps((const Vec<float, 4>*)p, wide);
  else return (V)__builtin_ia32_maskloadps256((const Vec<float, 8>*)p, wide);
}

template <class V, class M> KILN_INLINE void write_masked(void* p, V raw, M mask) {
  using Floats = Vec<float, sizeof(V) / 4>;
  auto wide = (Mask<sizeof(V) / 4>)resize<Element<Signed<V>>>(mask);
  if constexpr (sizeof(V) == 16) __builtin_ia32_maskstoreps((Floats*)p, wide, (Floats)raw);
  else __builtin_ia32_maskstoreps256((Floats*)p, wide, (Floats)raw);
}

#else

template <class V> constexpr bool hardware_masks = false;

#endif

template <class S, class Offset, int... I>
KILN_INLINE __attribute__((flatten)) auto gather(const S* p, Offset offset, Indices<I...>) {
  return Storage<S>::decode(Vec<Raw<S>, sizeof...(I)>{read<Raw<S>>(p + offset(I))...});
}

template <class S, class Offset, class M, int... I>
KILN_INLINE __attribute__((flatten)) auto gather(const S* p, Offset offset, M mask, Indices<I...>) {
  return Storage<S>::decode(Like<Raw<S>, M>{(mask[I] ? read<Raw<S>>(p + offset(I)) : Raw<S>{})...});
}

// Elements 0, 2, ... of memory, from the vectors at elements 0 and N - 1.
struct EveryOther {
  static constexpr int source(int i, int n) { return 2 * i + (i >= n / 2); }
};

// The masks for those two vectors, from a mask and zeros.
template <int Side> struct SpreadMask {
  static constexpr int source(int i, int n) { return i % 2 == Side ? i / 2 + Side * n / 2 : n + i; }
};

struct UpperHalfDoubled {
  static constexpr int source(int i, int n) { return (n + i) / 2; }
};

}  // namespace detail

template <class S> KILN_INLINE auto load(const S* p) {
  return detail::Storage<S>::decode(detail::read<detail::Raw<S>>(p));
}

template <int N, class S> KILN_INLINE auto load(const S* p) {
#if defined(KILN_AVX)
  // From memory, the conversion runs beside multiply-adds. From a register, it takes their place on AMD's cores.
  if constexpr (detail::same<S, Half> && detail::fills_register<Vec<float, N>>) {
    Vec<float, N> result;
    asm("vcvtph2ps %1, %0" : "=v"(result) : "m"(*(const char(*)[2 * N])p));
    return result;
  } else
#endif
    return detail::Storage<S>::decode(detail::read<Vec<detail::Raw<S>, N>>(p));
}

template <class S, class V> KILN_INLINE void store(S* p, V x) { detail::write(p, detail::Storage<S>::encode(x)); }

// Lane i is p[offset(i)].
template <int N, class S, class Offset> KILN_INLINE auto gather(const S* p, Offset offset) {
  return detail::gather(p, offset, detail::CountTo<N>{});
}

// Here and below, lanes that are masked off or past the count load as zero, and their addresses are never touched.
template <class S, class Offset, class M> KILN_INLINE auto gather(const S* p, Offset offset, M mask) {
  return detail::gather(p, offset, mask, detail::CountTo<lanes<M>>{});
}

// Where offsets repeat, the highest lane wins.
template <class S, class Offset, class V, class M>
KILN_INLINE __attribute__((flatten)) void scatter(S* p, Offset offset, V x, M mask) {
  auto raw = detail::Storage<S>::encode(x);
  KILN_UNROLL
  for (int lane = 0; lane < lanes<V>; ++lane)
    if (mask[lane]) detail::write<detail::Raw<S>>(p + offset(lane), raw[lane]);
}

template <class S, class Offset, class V> KILN_INLINE void scatter(S* p, Offset offset, V x) {
  scatter(p, offset, x, splat<lanes<V>>(true));
}

// 0 < count <= N.
template <int N, class S> KILN_INLINE auto load(const S* p, int count) {
  using namespace detail;
#if defined(KILN_AVX)
  using V = Vec<Raw<S>, N>;
  if constexpr (hardware_masks<V>) return Storage<S>::decode(read_masked<V>(p, hardware_mask<N>(count)));
  else
#endif
    return gather(p, [](int lane) { return lane; }, iota<int32_t, N>() < count);
}

template <class S, class V> KILN_INLINE void store(S* p, V x, int count) {
  using namespace detail;
  auto raw = Storage<S>::encode(x);
#if defined(KILN_AVX)
  if constexpr (hardware_masks<decltype(raw)>) return write_masked(p, raw, hardware_mask<lanes<V>>(count));
#endif
  KILN_UNROLL
  for (int lane = 0; lane < lanes<V>; ++lane) {
    if (lane >= count) break;
    write<Raw<S>>(p + lane, raw[lane]);
  }
}

template <class S, class M> KILN_INLINE auto load_masked(const S* p, M mask) {
  using namespace detail;
#if defined(KILN_AVX)
  using V = Like<Raw<S>, M>;
  if constexpr (hardware_masks<V>) return Storage<S>::decode(read_masked<V>(p, hardware_mask<lanes<M>>(mask)));
  else
#endif
    return gather(p, [](int lane) { return lane; }, mask);
}

// p[0], p[2], ... p[2N - 2]. Reads what lies between them, and nothing after.
template <int N, class S> KILN_INLINE auto load_every_other(const S* p) {
  return detail::shuffle<detail::EveryOther>(load<N>(p), load<N>(p + N - 1));
}

// Touches nothing between its elements, which may be another thread's.
template <class S, class V> KILN_INLINE void store_every_other(S* p, V x, int count = lanes<V>) {
  using namespace detail;
#if defined(KILN_AVX512)
  if constexpr (hardware_masks<Like<Raw<S>, V>>) {
    const auto raw = Storage<S>::encode(x);
    const uint32_t wanted = 0x55555555 >> (32 - 2 * count);
    write_masked(p, shuffle<SpreadMask<0>>(raw, raw), wanted & ((1 << lanes<V>) - 1));
    return write_masked(p + lanes<V>, shuffle<UpperHalfDoubled>(raw, raw), wanted >> lanes<V>);
  }
#endif
  scatter(p, [](int lane) { return 2 * lane; }, x, iota<int32_t, lanes<V>>() < count);
}

template <class S, class M> KILN_INLINE auto load_every_other(const S* p, M mask) {
  using namespace detail;
  if constexpr (hardware_masks<Like<Raw<S>, M>>) {
    return shuffle<EveryOther>(load_masked(p, shuffle<SpreadMask<0>>(mask, M{})),
                               load_masked(p + lanes<M> - 1, shuffle<SpreadMask<1>>(mask, M{})));
  } else {
    return gather(p, [](int lane) { return 2 * lane; }, mask);
  }
}

}  // namespace kiln
