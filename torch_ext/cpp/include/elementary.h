// Elementary functions of floats and doubles, for scalars and vectors.
//
// Those that models spend time in are our own vector code for float, within 3 ulp (sigmoid: 3.5). Their polynomials
// are minimax fits over the range noted beside each. Scalars run one lane of the same code, so a value never depends
// on whether its loop was vectorized. doubles.h has the commonest ones for double; the rest call libm for each lane.
#pragma once
#include "doubles.h"

#define KILN_QUOTE(TEXT) #TEXT
#define KILN_SYMBOL(PREFIX, NAME) asm(KILN_QUOTE(PREFIX) #NAME)

namespace kiln {
namespace detail {

// lgamma itself writes to a global. These have names of their own, since each libc declares them differently.
float reentrant_lgamma(float, int* sign) KILN_SYMBOL(__USER_LABEL_PREFIX__, lgammaf_r);
double reentrant_lgamma(double, int* sign) KILN_SYMBOL(__USER_LABEL_PREFIX__, lgamma_r);
#undef KILN_SYMBOL
#undef KILN_QUOTE

constexpr float infinity = __builtin_inff();
constexpr float log2_e = 1.44269504f;
// The high part is short, so that its product with an exponent is exact even without fma.
constexpr float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
// Adding this rounds a float to an integer, and leaves that integer in the low bits.
constexpr float rounder = 0x1.8p23f;

template <class V> KILN_INLINE V multiply_add(V a, float b, V c) { return fma(a, constant<V>(b), c); }
template <class V> KILN_INLINE V multiply_add(V a, float b, float c) { return multiply_add(a, b, constant<V>(c)); }

// Coefficients go from the constant term up.
template <class V, class... Higher> KILN_INLINE V polynomial(V x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return constant<V>(lowest);
  else return fma(polynomial(x, higher...), x, constant<V>(lowest));
}

// Both keep NaN.
template <class V> KILN_INLINE V cap(V x, float high) { return at_most(x, constant<V>(high)); }
template <class V> KILN_INLINE V clamp(V x, float low, float high) { return cap(at_least(x, constant<V>(low)), high); }

template <class V> KILN_INLINE V times_sign_of(V x, V y) { return (V)(bits(y) ^ (bits(x) & sign_bit<V>)); }

// 2^(n + bias - 127), from rounder + bias + n. It is 0 or infinity when n + bias is 0 or 255.
template <class V> KILN_INLINE V power_of_two(V rounded) { return (V)(bits(rounded) << 23); }

// x * 2^n, rounded once even into the denormals, from n and rounder + 254 + n. At n = -254 both factors are zero:
// the masked entries of a softmax then pass through no denormal, which would be slow.
template <class V> KILN_INLINE V scale(V x, [[maybe_unused]] V n, V rounded) {
#if defined(KILN_AVX512)
  KILN_RETURN_INSTRUCTION(V, "vscalef", "%2, %1, %0", "v"(x), "v"(n))
#endif
  auto half = bits(rounded) >> 1;
  return x * power_of_two((V)half) * power_of_two((V)(bits(rounded) - half));
}

template <class V> KILN_INLINE V minus_multiple_of_ln2(V x, V n) {
  return multiply_add(n, -ln2_low, multiply_add(n, -ln2_high, x));
}

// exp(Sign * r) for |r| <= ln(2) / 2.
template <int Sign, class V> KILN_INLINE V exp_near_zero(V r) {
  return polynomial(r, 1.f, Sign * 0.9999997f, 0.49999148f, Sign * 0.16667649f, 0.041898176f, Sign * 0.008289634f);
}

// expm1(K * r) / K for |K * r| <= ln(2) / 2.
template <int K, class V> KILN_INLINE V expm1_near_zero(V r) {
  constexpr float k = K, k2 = k * k;
  V higher = polynomial(r, 0.49999997f * k, 0.16666546f * k2, 0.041667435f * k2 * k, 0.008366262f * k2 * k2,
                        0.0013870656f * k2 * k2 * k);
  return fma(higher, r * r, r);
}

template <class V> KILN_INLINE V exp_floats(V x) {
  x = clamp(x, -176.f, 89.f);
  V rounded = multiply_add(x, log2_e, rounder + 254), n = rounded - (rounder + 254);
  return scale(exp_near_zero<1>(minus_multiple_of_ln2(x, n)), n, rounded);
}

template <class V> KILN_INLINE V exp2_floats(V x) {
  x = clamp(x, -254.f, 128.f);
  V rounded = x + (rounder + 254), n = rounded - (rounder + 254);
  // For |x - n| <= 1/2.
  V power = polynomial(x - n, 1.f, 0.693147f, 0.24022247f, 0.055507112f, 0.009671294f, 0.0013269406f);
  return scale(power, n, rounded);
}

template <class V> KILN_INLINE V expm1_floats(V x) {
  V clamped = clamp(x, -20.f, 89.f);
  V rounded = multiply_add(clamped, log2_e, rounder + 126), n = rounded - (rounder + 126);
  V half_power = power_of_two(rounded);  // 2^128 itself would overflow before the result does.
  V half = fma(half_power, expm1_near_zero<1>(minus_multiple_of_ln2(clamped, n)), half_power - 0.5f);
  return abs(x) < 0x1p-25f ? x : half + half;
}

// c / (c + c * exp(-x)), where c = 2^-32 lets a single power of two reach all the way to the denormal results.
template <class V> KILN_INLINE V sigmoid_floats(V x) {
  constexpr float c = 0x1p-32f, biased = rounder + 127 - 32;
  x = clamp(x, -111.f, 32.f);
  V rounded = multiply_add(x, -log2_e, biased);
  V power = exp_near_zero<-1>(minus_multiple_of_ln2(x, biased - rounded));
  return c / fma(power, power_of_two(rounded), constant<V>(c));
}

// h / (h + 1), where h = expm1(2|x|) / 2.
template <class V> KILN_INLINE V tanh_floats(V x) {
  V magnitude = cap(abs(x), 10.f);
  V rounded = multiply_add(magnitude, 2 * log2_e, rounder + 127), n = rounded - (rounder + 127);
  // One word of ln(2) is enough: the result flattens faster than n grows.
  V r = multiply_add(n, -0.5f * 0.693147181f, magnitude), power = power_of_two(rounded);
  V h = fma(power, expm1_near_zero<2>(r), multiply_add(power, 0.5f, -0.5f));
  return times_sign_of(x, h / (h + 1.f));
}

// The fourth root of erfc is close to a short polynomial, so neither of the next two needs exp or a division.
template <class V> KILN_INLINE V one_minus_fourth_power(V root) {
  V square = root * root;
  return fma(-square, square, constant<V>(1.f));
}

template <class V> KILN_INLINE V erf_floats(V x) {
  V magnitude = cap(abs(x), 4.f);
  // For |x| in [0, 1] and [1, 4].
  V near = polynomial(magnitude * magnitude, 0.12837917f, -0.37612626f, 0.11283579f, -0.026853347f, 0.005187162f,
                      -0.0007997853f, 7.806903e-05f);
  V root = polynomial(magnitude - 1.f, 0.62976956f, -0.41549042f, 0.0043957913f, 0.05043903f, -0.0028398419f,
                      -0.006578711f, 0.0020183038f, -0.000191788f);
  return times_sign_of(x, magnitude < 1.f ? fma(near, magnitude, magnitude) : one_minus_fourth_power(root));
}

// Fitted for |x| <= 5.6. The error is absolute (under 2e-7), as it is in 0.5 * (1 + erf(x / sqrt(2))).
template <class V> KILN_INLINE V normal_cdf_floats(V x) {
  V root = polynomial(cap(abs(x), 5.75f), 1.f, -0.19947004f, -0.059698254f, 0.0055362834f, 0.0045053195f,
                      -3.622726e-05f, -0.00036761613f, 6.983309e-05f, -4.0693635e-06f);
  return multiply_add(times_sign_of(x, one_minus_fourth_power(root)), 0.5f, 0.5f);
}

// The natural logarithm is exponent * ln(2) + fraction + rest, where rest is small beside fraction.
template <class V> struct Logarithm {
  V exponent, fraction, rest;
};

// For x positive and normal.
template <class V> KILN_INLINE Logarithm<V> split_logarithm(V x) {
  auto exponent = ((Signed<V>)x - 0x3f3504f3) >> 23;  // Counted from sqrt(1/2).
  V f = (V)((Signed<V>)x - (exponent << 23)) - 1.f;
  // For 1 + f in [sqrt(1/2), sqrt(2)].
  V higher = polynomial(f, -0.5f, 0.3333333f, -0.2500082f, 0.20001242f, -0.16623409f, 0.1420158f, -0.1315961f,
                        0.12762217f, -0.07636439f);
  return {cast<float>(exponent), f, higher * (f * f)};
}

template <class V> KILN_INLINE Logarithm<V> split_logarithm_of_any(V x) {
  auto denormal = x < 0x1p-126f;
  auto parts = split_logarithm(denormal ? x * 0x1p23f : x);
  parts.exponent -= (V)(denormal & bit_cast<int32_t>(23.f));
  return parts;
}

template <class V> KILN_INLINE V join_logarithm(Logarithm<V> parts) {
  return multiply_add(parts.exponent, ln2_high, parts.fraction + multiply_add(parts.exponent, ln2_low, parts.rest));
}

// `logarithm` where x is positive and finite, and what IEEE asks elsewhere.
template <class V> KILN_INLINE V with_logarithm_edges(V x, V logarithm) {
  V result = x < infinity ? logarithm : x;
  result = x == 0.f ? constant<V>(-infinity) : result;
  return (V)((Signed<V>)result | (x < 0.f));
}

template <class V> KILN_INLINE V log_floats(V x) {
  return with_logarithm_edges(x, join_logarithm(split_logarithm_of_any(x)));
}

template <class V> KILN_INLINE V log2_floats(V x) {
  auto [exponent, fraction, rest] = split_logarithm_of_any(x);
  return with_logarithm_edges(x, exponent + (fraction + multiply_add(fraction + rest, 0.44269504f, rest)));
}

// Both constants come in two parts, which makes powers of ten exact.
template <class V> KILN_INLINE V log10_floats(V x) {
  auto [exponent, fraction, rest] = split_logarithm_of_any(x);
  V small = multiply_add(rest, 0.434294482f, multiply_add(fraction, 7.00731903e-4f, exponent * 2.48745664e-4f));
  return with_logarithm_edges(x, multiply_add(exponent, 0.30078125f, multiply_add(fraction, 0.43359375f, small)));
}

template <class V> KILN_INLINE V log1p_floats(V x) {
  V sum = x + 1.f;
  auto parts = split_logarithm(sum);
  parts.rest += (x - (sum - 1.f)) / sum;  // What the addition lost, times the slope.
  return x == 0.f ? x : with_logarithm_edges(sum, join_logarithm(parts));
}

// x - n * pi / 2, accurate even beside a multiple.
template <class V> KILN_INLINE V minus_quarter_turns(V x, V n) {
  if constexpr (has_fma) {
    return multiply_add(n, 0x1.ee59dap-50f, multiply_add(n, 0x1.777a5cp-25f, multiply_add(n, -0x1.921fb6p+0f, x)));
  } else {
    auto turns = __builtin_convertvector(n, Like<double, V>), angle = __builtin_convertvector(x, Like<double, V>);
    return __builtin_convertvector(angle - turns * 0x1.921fb544p+0 - turns * 0x1.0b4611a626331p-34, V);
  }
}

constexpr float largest_reduced_angle = 0x1p17f;

template <bool Cosine, class V> __attribute__((noinline, cold)) V with_huge_angles(V x, V result) {
  for (int lane = 0; lane < lanes<V>; ++lane)
    if (abs(x[lane]) > largest_reduced_angle) result[lane] = Cosine ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
  return result;
}

template <bool Cosine, class V> KILN_INLINE V sinusoid(V x) {
  V magnitude = abs(x), rounded = multiply_add(magnitude, 0.636619772f, rounder);
  V r = minus_quarter_turns(magnitude, rounded - rounder), square = r * r;
  // For |r| <= 0.8: far out, the rounding of 2 / pi lets r pass pi / 4.
  V sine = fma(polynomial(square, -0.16666654f, 0.008332097f, -0.00019505837f), square * r, r);
  V cosine = polynomial(square, 1.f, -0.5f, 0.041666646f, -0.001388729f, 2.4428433e-05f);
  auto quadrant = bits(rounded) + uint32_t(Cosine);
  V result = times_sign_of((V)(quadrant << 30), (Signed<V>)(quadrant << 31) < 0 ? cosine : sine);
  if constexpr (!Cosine) result = times_sign_of(x, result);
  return any(magnitude > largest_reduced_angle) ? with_huge_angles<Cosine>(x, result) : result;
}

template <class V> KILN_INLINE V sin_floats(V x) { return sinusoid<false>(x); }
template <class V> KILN_INLINE V cos_floats(V x) { return sinusoid<true>(x); }

}  // namespace detail

#define KILN_OWN(NAME)                                                  \
  template <class V> KILN_INLINE V NAME(V x) {                          \
    if constexpr (is_scalar<V>) return NAME(splat<16 / sizeof x>(x))[0]; \
    else if constexpr (is_float<V>) return detail::NAME##_floats(x);    \
    else return detail::NAME##_doubles(x);                              \
  }

KILN_OWN(exp)
KILN_OWN(expm1)
KILN_OWN(log)
KILN_OWN(tanh)
KILN_OWN(sigmoid)
#undef KILN_OWN

template <class V> KILN_INLINE V pow(V base, V exponent) {
  if constexpr (!is_floating<V>) return integer_power(base, exponent);
  else if constexpr (!is_float<V>) return detail::each_lane(KILN_LIBM(pow), base, exponent);
  else if constexpr (is_scalar<V>) return detail::pow_floats(splat<4>(base), splat<4>(exponent))[0];
  else if constexpr (lanes<V> < 4) return V{pow(base[0], exponent[0]), pow(base[1], exponent[1])};
  else return detail::pow_floats(base, exponent);
}

#define KILN_OWN_FOR_FLOATS(NAME, FOR_DOUBLE)                                      \
  template <class V> KILN_INLINE V NAME(V x) {                                     \
    if constexpr (!is_float<V>) return detail::each_lane(FOR_DOUBLE, x);           \
    else if constexpr (is_scalar<V>) return detail::NAME##_floats(splat<4>(x))[0]; \
    else return detail::NAME##_floats(x);                                          \
  }

KILN_OWN_FOR_FLOATS(exp2, KILN_LIBM(exp2))
KILN_OWN_FOR_FLOATS(log2, KILN_LIBM(log2))
KILN_OWN_FOR_FLOATS(log10, KILN_LIBM(log10))
KILN_OWN_FOR_FLOATS(log1p, KILN_LIBM(log1p))
KILN_OWN_FOR_FLOATS(erf, KILN_LIBM(erf))
KILN_OWN_FOR_FLOATS(sin, KILN_LIBM(sin))
KILN_OWN_FOR_FLOATS(cos, KILN_LIBM(cos))
KILN_OWN_FOR_FLOATS(normal_cdf, [](double lane) { return 0.5 * (1 + __builtin_erf(lane * 0.70710678118654752)); })
#undef KILN_OWN_FOR_FLOATS

#define KILN_FROM_LIBM(NAME)                                                \
  template <class V, class... Rest> KILN_INLINE V NAME(V x, Rest... rest) { \
    return detail::each_lane(KILN_LIBM(NAME), x, rest...);                  \
  }

KILN_FROM_LIBM(erfc)
KILN_FROM_LIBM(tan)
KILN_FROM_LIBM(asin)
KILN_FROM_LIBM(acos)
KILN_FROM_LIBM(atan)
KILN_FROM_LIBM(sinh)
KILN_FROM_LIBM(cosh)
KILN_FROM_LIBM(asinh)
KILN_FROM_LIBM(acosh)
KILN_FROM_LIBM(atanh)
KILN_FROM_LIBM(atan2)
KILN_FROM_LIBM(hypot)
KILN_FROM_LIBM(nextafter)
#undef KILN_FROM_LIBM

template <class V> KILN_INLINE V lgamma(V x) {
  auto of_lane = [](auto lane) {
    int sign;
    return detail::reentrant_lgamma(lane, &sign);
  };
  return detail::each_lane(of_lane, x);
}

}  // namespace kiln
