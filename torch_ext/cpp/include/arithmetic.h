// Exact operators with torch's CPU semantics, and reductions across lanes.
// Each operator takes all scalars or all vectors of one type, and both forms give the same result.
#pragma once
#include "simd.h"

// Returns one instruction's result if V is a whole register of floats or doubles.
#if defined(KILN_AVX)
#define KILN_RETURN_INSTRUCTION(V, NAME, OPERANDS, ...)                               \
  if constexpr (is_floating<V> && detail::fills_register<V>) {                        \
    V result;                                                                         \
    if constexpr (is_float<V>) asm(NAME "ps " OPERANDS : "=v"(result) : __VA_ARGS__); \
    else asm(NAME "pd " OPERANDS : "=v"(result) : __VA_ARGS__);                       \
    return result;                                                                    \
  }
#elif defined(KILN_NEON)
#define KILN_RETURN_INSTRUCTION(V, NAME, X)                                       \
  if constexpr (detail::fills_register<V>) {                                      \
    V result;                                                                     \
    if constexpr (is_float<V>) asm(NAME " %0.4s, %1.4s" : "=w"(result) : "w"(X)); \
    else asm(NAME " %0.2d, %1.2d" : "=w"(result) : "w"(X));                       \
    return result;                                                                \
  }
#endif

// A lambda that calls libm's float or double function.
#define KILN_LIBM(NAME)                                                          \
  [](auto x, auto... rest) {                                                     \
    if constexpr (is_float<decltype(x)>) return __builtin_##NAME##f(x, rest...); \
    else return __builtin_##NAME(x, rest...);                                    \
  }

namespace kiln {
namespace detail {

template <class Function, class V, class... Rest> KILN_INLINE V each_lane(Function function, V x, Rest... rest) {
  if constexpr (is_scalar<V>) {
    return function(x, rest...);
  } else {
    V result{};
    for (int lane = 0; lane < lanes<V>; ++lane) result[lane] = function(x[lane], rest[lane]...);
    return result;
  }
}

template <class V> constexpr auto sign_bit = Element<Unsigned<V>>(1) << (8 * sizeof(Element<V>) - 1);

// These two give x where either operand is NaN, and so are one instruction on x86. GCC often misses that.
template <class V> KILN_INLINE V at_least(V x, V bound) {
#if defined(KILN_AVX) && !defined(__clang__)
  KILN_RETURN_INSTRUCTION(V, "vmax", "%1, %2, %0", "v"(x), "v"(bound))
#endif
  return bound > x ? bound : x;
}

template <class V> KILN_INLINE V at_most(V x, V bound) {
#if defined(KILN_AVX) && !defined(__clang__)
  KILN_RETURN_INSTRUCTION(V, "vmin", "%1, %2, %0", "v"(x), "v"(bound))
#endif
  return bound < x ? bound : x;
}

// x, or NaN where `other` is NaN. Free when `other` is a constant.
template <class V> KILN_INLINE V with_nans_of(V other, V x) {
  if constexpr (!is_floating<V>) return x;
  else if constexpr (is_scalar<V>) return bit_cast<V>(bits(x) | -Unsigned<V>(other != other));
  else return (V)(bits(x) | (Unsigned<V>)(other != other));
}

}  // namespace detail

template <class V> KILN_INLINE Condition<V> eq(V a, V b) { return detail::condition(a == b); }
template <class V> KILN_INLINE Condition<V> ne(V a, V b) { return detail::condition(a != b); }
template <class V> KILN_INLINE Condition<V> lt(V a, V b) { return detail::condition(a < b); }
template <class V> KILN_INLINE Condition<V> le(V a, V b) { return detail::condition(a <= b); }
template <class V> KILN_INLINE Condition<V> gt(V a, V b) { return detail::condition(a > b); }
template <class V> KILN_INLINE Condition<V> ge(V a, V b) { return detail::condition(a >= b); }

template <class M> KILN_INLINE M logical_not(M mask) {
  if constexpr (is_scalar<M>) return !mask;
  else return ~mask;
}

// NaN wins. Equal operands give a, so that maximum(-0.0, 0.0) is relu(-0.0). Put a constant second: it is faster.
template <class V> KILN_INLINE V maximum(V a, V b) { return detail::with_nans_of(b, detail::at_least(a, b)); }
template <class V> KILN_INLINE V minimum(V a, V b) { return detail::with_nans_of(b, detail::at_most(a, b)); }

template <class V> KILN_INLINE V abs(V x) {
  if constexpr (is_floating<V>) return bit_cast<V>(detail::bits(x) & ~detail::sign_bit<V>);
  else if constexpr (detail::is_signed<V>) return x < 0 ? V(-x) : x;
  else return x;
}

template <class V> KILN_INLINE V copysign(V magnitude, V sign) {
  return bit_cast<V>(detail::bits(abs(magnitude)) | (detail::bits(sign) & detail::sign_bit<V>));
}

template <class V> KILN_INLINE Condition<V> signbit(V x) {
  return detail::condition(bit_cast<detail::Signed<V>>(x) < 0);
}

#if defined(KILN_AVX) || defined(KILN_NEON)
constexpr bool has_fma = true;
#else
constexpr bool has_fma = false;
#endif

template <class V> KILN_INLINE V fma(V a, V b, V c) {
#if defined(__clang__) && (defined(KILN_AVX) || defined(KILN_NEON))
#pragma clang fp contract(on)
  return a * b + c;
#else
  // Builtins rather than assembly: the compiler must be free to choose the register that is overwritten.
  [[maybe_unused]] constexpr int floats = is_float<V> ? lanes<V> : 0, doubles = is_float<V> ? 0 : lanes<V>;
  if constexpr (!has_fma) return a * b + c;
#if defined(KILN_AVX512)
  // -1 is all lanes, and 4 the current rounding mode.
  else if constexpr (floats == 16) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
  else if constexpr (doubles == 8) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
#if defined(KILN_AVX)
  else if constexpr (floats == 8) return __builtin_ia32_vfmaddps256(a, b, c);
  else if constexpr (floats == 4) return __builtin_ia32_vfmaddps(a, b, c);
  else if constexpr (doubles == 4) return __builtin_ia32_vfmaddpd256(a, b, c);
  else if constexpr (doubles == 2) return __builtin_ia32_vfmaddpd(a, b, c);
#elif defined(KILN_NEON)
  else if constexpr (floats == 4) return __builtin_aarch64_fmav4sf(a, b, c);
  else if constexpr (floats == 2) return __builtin_aarch64_fmav2sf(a, b, c);
  else if constexpr (doubles == 2) return __builtin_aarch64_fmav2df(a, b, c);
#endif
  else return detail::each_lane(KILN_LIBM(fma), a, b, c);
#endif
}

template <class V> KILN_INLINE V sqrt(V x) {
#if defined(KILN_AVX)
  KILN_RETURN_INSTRUCTION(V, "vsqrt", "%1, %0", "v"(x))
#elif defined(KILN_NEON)
  KILN_RETURN_INSTRUCTION(V, "fsqrt", x)
#endif
  return detail::each_lane(KILN_LIBM(sqrt), x);
}

#if defined(KILN_AVX512)
#define KILN_ROUND(X86_MODE, NEON_NAME) KILN_RETURN_INSTRUCTION(V, "vrndscale", "$" #X86_MODE ", %1, %0", "v"(x))
#elif defined(KILN_AVX)
#define KILN_ROUND(X86_MODE, NEON_NAME) KILN_RETURN_INSTRUCTION(V, "vround", "$" #X86_MODE ", %1, %0", "v"(x))
#elif defined(KILN_NEON)
#define KILN_ROUND(X86_MODE, NEON_NAME) KILN_RETURN_INSTRUCTION(V, NEON_NAME, x)
#else
#define KILN_ROUND(X86_MODE, NEON_NAME)
#endif

// Halves go to the even neighbour.
template <class V> KILN_INLINE V round(V x) {
  if constexpr (is_scalar<V>) return KILN_LIBM(rint)(x);
  KILN_ROUND(8, "frintn")
  // From here on there are no fractions, so the addition rounds.
  constexpr Element<V> whole = is_float<V> ? 0x1p23 : 0x1p52;
  return abs(x) < whole ? copysign(abs(x) + whole - whole, x) : x;
}

template <class V> KILN_INLINE V floor(V x) {
  if constexpr (is_scalar<V>) return KILN_LIBM(floor)(x);
  KILN_ROUND(9, "frintm")
  V nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class V> KILN_INLINE V ceil(V x) {
  if constexpr (is_scalar<V>) return KILN_LIBM(ceil)(x);
  KILN_ROUND(10, "frintp")
  return copysign(floor(-x), x);
}

template <class V> KILN_INLINE V trunc(V x) {
  if constexpr (is_scalar<V>) return KILN_LIBM(trunc)(x);
  KILN_ROUND(11, "frintz")
  return copysign(floor(abs(x)), x);
}

#undef KILN_ROUND

// Integer division never traps: a zero divisor gives 0 (the kernel reports it), and the lowest value over -1 wraps.
template <class V> KILN_INLINE V div_trunc(V a, V b) {
  if constexpr (is_floating<V>) {
    return trunc(a / b);
  } else if constexpr (detail::is_signed<V>) {
    auto traps = (b == 0) | (b == -1);  // Multiplying gives the answer for both.
    V quotient = a / (traps ? detail::constant<V>(1) : b);
    return traps ? V(a * b) : quotient;
  } else {
    V quotient = a / (b == 0 ? detail::constant<V>(1) : b);
    return b == 0 ? b : quotient;
  }
}

// Has the sign of a.
template <class V> KILN_INLINE V fmod(V a, V b) {
  if constexpr (is_floating<V>) return detail::each_lane(KILN_LIBM(fmod), a, b);
  else return b == 0 ? b : V(a - div_trunc(a, b) * b);
}

namespace detail {

// Whether division that truncates, leaving `rest`, ends above division that floors.
template <class V> KILN_INLINE auto rounded_up(V rest, V divisor) {
  return (rest != 0) & ((rest < 0) ^ (divisor < 0));
}

}  // namespace detail

// Has the sign of b.
template <class V> KILN_INLINE V remainder(V a, V b) {
  V rest = fmod(a, b);
  return detail::rounded_up(rest, b) ? V(rest + b) : rest;
}

template <class V> KILN_INLINE V div_floor(V a, V b) {
  V rest = fmod(a, b);
  if constexpr (is_floating<V>) {
    // Python's way: floor(a / b) is one too high when the quotient rounds up to a whole number.
    V quotient = (a - rest) / b;
    quotient = detail::rounded_up(rest, b) ? quotient - 1 : quotient;
    V whole = floor(quotient);
    whole = quotient - whole > Element<V>(0.5) ? whole + 1 : whole;
    return b == 0 ? a / b : quotient == 0 ? copysign(V{}, a / b) : whole;
  } else {
    V quotient = div_trunc(a, b);
    return detail::rounded_up(rest, b) ? V(quotient - 1) : quotient;
  }
}

template <class V> KILN_INLINE V integer_power(V base, V exponent) {
  using T = Element<V>;
  auto power = [](T factor, T count) -> T {
    if constexpr (detail::is_signed<T>)
      if (count < 0) return factor == -1 && count % 2 ? -1 : factor == 1 || factor == -1;
    T product = 1;
    for (; count; count >>= 1, factor *= factor)
      if (count & 1) product *= factor;
    return product;
  };
  return detail::each_lane(power, base, exponent);
}

template <class V> KILN_INLINE V bitwise_not(V x) { return ~x; }

// A count that is negative or too large shifts every bit out.
template <class V> KILN_INLINE V shift_left(V x, V count) {
  constexpr Element<V> last = 8 * sizeof(Element<V>) - 1;
  return (count & last) == count ? V(x << (count & last)) : V{};
}

template <class V> KILN_INLINE V shift_right(V x, V count) {
  constexpr Element<V> last = 8 * sizeof(Element<V>) - 1;
  V emptied = detail::is_signed<V> ? V(x >> last) : V{};
  return (count & last) == count ? V(x >> (count & last)) : emptied;
}

template <class V> KILN_INLINE Element<V> reduce_sum(V v) {
  return detail::fold(v, [](auto a, auto b) { return a + b; });
}
template <class V> KILN_INLINE Element<V> reduce_prod(V v) {
  return detail::fold(v, [](auto a, auto b) { return a * b; });
}
template <class V> KILN_INLINE Element<V> reduce_max(V v) {
  return detail::fold(v, [](auto a, auto b) { return maximum(a, b); });
}
template <class V> KILN_INLINE Element<V> reduce_min(V v) {
  return detail::fold(v, [](auto a, auto b) { return minimum(a, b); });
}
template <class M> KILN_INLINE bool reduce_any(M mask) { return any(mask); }
template <class M> KILN_INLINE bool reduce_all(M mask) { return !any(logical_not(mask)); }

}  // namespace kiln
