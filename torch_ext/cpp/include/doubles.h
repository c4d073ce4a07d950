// Exponentials and logarithms of vectors of doubles, by series that are exact to the last place.
#pragma once
#include "arithmetic.h"

namespace kiln::detail {

// The high part ends in zeros, so that its product with an exponent is exact.
constexpr double wide_ln2_high = 0x1.62e42feep-1, wide_ln2_low = 0x1.a39ef35793c76p-33, wide_rounder = 0x1.8p52;

// exp(x) = (1 + fraction) * first * second. Two powers of two reach the denormals and the overflow that one would miss.
template <class V> struct Exponential {
  V fraction, first, second;
};

template <int Degree = 13, class V> KILN_INLINE Exponential<V> split_exponential(V x, double lowest) {
  x = at_most(at_least(x, constant<V>(lowest)), constant<V>(710));
  const V rounded = x * 1.4426950408889634 + (wide_rounder + 2046), n = rounded - (wide_rounder + 2046);
  const V r = (x - n * wide_ln2_high) - n * wide_ln2_low;
  double coefficient = 1;
  KILN_UNROLL for (int k = 2; k <= Degree; ++k) coefficient /= k;
  V series = constant<V>(coefficient);
  KILN_UNROLL for (int k = Degree; k > 2; --k) series = fma(series, r, constant<V>(coefficient *= k));
  const auto half = bits(rounded) >> 1;
  return {fma(series, r * r, r), (V)(half << 52), (V)((bits(rounded) - half) << 52)};
}

template <int Degree = 13, class V> KILN_INLINE V exp_doubles(V x) {
  const auto [fraction, first, second] = split_exponential<Degree>(x, -750);
  return (1 + fraction) * first * second;
}

template <class V> KILN_INLINE V expm1_doubles(V x) {
  const auto [fraction, first, second] = split_exponential(x, -40);
  const V half_power = first * 0.5 * second, half = fma(half_power, fraction, half_power - 0.5);
  return abs(x) < 0x1p-54 ? x : half + half;
}

template <class V> KILN_INLINE V sigmoid_doubles(V x) { return 1 / (1 + exp_doubles(-x)); }

template <class V> KILN_INLINE V tanh_doubles(V x) {
  const V grown = expm1_doubles(2 * at_most(abs(x), constant<V>(20)));
  return copysign(grown / (grown + 2), x);
}

// With x = 2^n (1 + f) and s = f / (2 + f), log(1 + f) = 2 atanh(s).
template <int Terms = 11, class V> KILN_INLINE V log_doubles(V x) {
  const auto denormal = x < 0x1p-1022;
  const auto pattern = bits(denormal ? x * 0x1p52 : x), biased = (pattern + 0x00095f619980c433) >> 52;
  const V n = (V)(biased | bits(constant<V>(0x1p52))) - (0x1p52 + 1023) - (denormal ? constant<V>(52) : V{});
  const V f = (V)(pattern - ((biased - 1023) << 52)) - 1, s = f / (2 + f), square = s * s;
  V series = constant<V>(2. / (2 * Terms + 1));
  KILN_UNROLL for (int k = Terms - 1; k > 0; --k) series = fma(series, square, constant<V>(2. / (2 * k + 1)));
  const V result = n * wide_ln2_high + (f - (s * (f - series * square) - n * wide_ln2_low));
  const V edge = x == 0 ? constant<V>(-__builtin_inf()) : x < 0 ? constant<V>(__builtin_nan("")) : x;
  return x > 0 ? (x < __builtin_inf() ? result : edge) : edge;
}

template <class V, class Part, int... I> KILN_INLINE V joined(Part low, Part high, Indices<I...>) {
  return V{low[I]..., high[I]...};
}

// Double precision absorbs the error that the exponent magnifies. Negative bases and NaN are libm's.
template <class V> KILN_INLINE V pow_floats(V base, V exponent) {
  constexpr int half = lanes<V> / 2;
  const auto power = [](auto x, auto y) __attribute__((always_inline)) {
    return cast<float>(exp_doubles<7>(cast<double>(y) * log_doubles<5>(cast<double>(x))));
  };
  const V result = joined<V>(power(slice<half>(base), slice<half>(exponent)),
                             power(slice<half, half>(base), slice<half, half>(exponent)), CountTo<half>{});
  const auto is_rare = signbit(base) | (result != result);
  return any(is_rare) ? select(is_rare, each_lane(KILN_LIBM(pow), base, exponent), result) : result;
}

}  // namespace kiln::detail
