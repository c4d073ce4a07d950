// Conversions between element types, as torch's CPU kernels make them.
#pragma once
#include "vector.h"

namespace kiln {

// For storage only: both compute as float.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Floats truncate toward zero and then wrap to a narrow integer type. As in torch, what does not fit the
// 32 or 64 bits on the way there is up to the hardware.
template <class T, class V> KILN_INLINE auto cast(V x) {
  using namespace detail;
  constexpr bool narrow_source = !is_floating<V> && sizeof(Element<V>) < 4;
  if constexpr (same<T, bool>) return condition(x != V{});
  else if constexpr (is_floating<V> && sizeof(T) < 4) {
    if constexpr (same<T, uint8_t> && !is_float<V>) return cast<T>(cast<int64_t>(x));
    else return cast<T>(cast<int32_t>(x));
  } else if constexpr (is_scalar<V>) return T(x);
  else if constexpr (!is_floating<V> && !is_floating<T>) return resize<T>(x);
  else if constexpr (narrow_source) return cast<T>(resize<int32_t>(x));
  else return __builtin_convertvector(x, Like<T, V>);
}

template <class T, class M> KILN_INLINE auto from_bool(M mask) {
  using namespace detail;
  if constexpr (is_scalar<M>) return T(bool(mask));
  else if constexpr (same<T, bool>) return mask;
  else return (Like<T, M>)(resize<Element<Unsigned<T>>>(mask) & bits(T(1)));
}

namespace detail {

template <class V> KILN_INLINE Like<float, V> from_half(V half) {
  using Float = Like<float, V>;
  if constexpr (is_scalar<V>) {
    return from_half(Vec<uint16_t, 4>{half})[0];
#if defined(KILN_AVX)
  } else if constexpr (fills_register<Float>) {
    Float result;
    asm("vcvtph2ps %1, %0" : "=v"(result) : "v"(pad(half)));
    return result;
#elif defined(KILN_NEON)
  } else if constexpr (fills_register<Float>) {
    Float result;
    asm("fcvtl %0.4s, %1.4h" : "=w"(result) : "w"(half));
    return result;
#endif
  } else {
    auto wide = resize<int32_t>(half);
    auto magnitude = wide & 0x7fff;
    auto normal = (magnitude << 13) + ((127 - 15) << 23);
    normal |= (magnitude >= 0x7c00) & 0x7f800000;  // Infinity and NaN.
    auto denormal = (Mask<lanes<V>>)(cast<float>(magnitude) * 0x1p-24f);
    return (Float)(select(magnitude < 0x400, denormal, normal) | (wide ^ magnitude) << 16);
  }
}

template <class V> KILN_INLINE Like<uint16_t, V> to_half(V x) {
  if constexpr (is_scalar<V>) {
    return to_half(Vec<float, 4>{x})[0];
#if defined(KILN_AVX)
  } else if constexpr (fills_register<V>) {
    Padded<Like<uint16_t, V>> result;
    asm("vcvtps2ph $0, %1, %0" : "=v"(result) : "v"(x));
    return slice<lanes<V>>(result);
#elif defined(KILN_NEON)
  } else if constexpr (fills_register<V>) {
    Like<uint16_t, V> result;
    asm("fcvtn %0.4h, %1.4s" : "=w"(result) : "w"(x));
    return result;
#endif
  } else {
    using Int = Signed<V>;
    Int magnitude = (Int)x & 0x7fffffff;
    Int normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The last place of 0.5 is that of a denormal half, so the addition does the rounding.
    Int denormal = (Int)((V)magnitude + 0.5f) - 0x3f000000;
    Int beyond = 0x7c00 | ((magnitude > 0x7f800000) & 0x200);
    Int result = select(magnitude >= (127 + 16) << 23, beyond, select(magnitude < (127 - 14) << 23, denormal, normal));
    return resize<uint16_t>(result | ((Int)x >> 16 & 0x8000));
  }
}

template <class V> KILN_INLINE Like<float, V> from_bfloat16(V upper) {
  return bit_cast<Like<float, V>>(cast<uint32_t>(upper) << 16);
}

// The upper 16 bits are x as a bfloat16.
template <class V> KILN_INLINE Unsigned<V> bfloat16_bits(V x) {
  // Rounding could carry a NaN's payload into infinity or zero.
  return select(x != x, constant<Unsigned<V>>(0x7fc00000), bits(x) + 0x7fff + (bits(x) >> 16 & 1));
}

template <class V> KILN_INLINE Like<uint16_t, V> to_bfloat16(V x) { return cast<uint16_t>(bfloat16_bits(x) >> 16); }

}  // namespace detail

template <class V> KILN_INLINE V round_to_half(V x) { return detail::from_half(detail::to_half(x)); }
template <class V> KILN_INLINE V round_to_bfloat16(V x) { return bit_cast<V>(detail::bfloat16_bits(x) & 0xffff0000); }

}  // namespace kiln
