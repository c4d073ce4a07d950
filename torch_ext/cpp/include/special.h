// Special functions of one element, in double precision. Only the kernels that use one include this file.
#pragma once
#include "elementary.h"

namespace kiln::special {

template <auto Function, class V, class... Rest> KILN_INLINE V apply(V x, Rest... rest) {
  return detail::each_lane([](auto... lane) { return Element<V>(Function(lane...)); }, x, rest...);
}

constexpr double pi = 3.14159265358979323846, root_pi = 1.77245385090551602730, euler = 0.57721566490153286061;
constexpr double infinity = __builtin_inf(), not_a_number = __builtin_nan(""), negligible = 1e-17;

// B(2k), from k = 1.
constexpr double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6, -3617. / 510};

inline bool is_pole(double x) { return x <= 0 && x == __builtin_floor(x); }

inline double digamma(double x) {
  if (x == 0) return __builtin_copysign(infinity, -x);
  if (is_pole(x)) return not_a_number;
  if (x < 0) return digamma(1 - x) - pi / __builtin_tan(pi * (x - __builtin_trunc(x)));
  double sum = 0, power = 1;
  for (; x < 10; ++x) sum -= 1 / x;
  for (int k = 1; k <= 7; ++k) sum -= bernoulli[k - 1] / (2 * k) * (power *= 1 / (x * x));
  return sum + __builtin_log(x) - 0.5 / x;
}

// Hurwitz's: the first terms, then the Euler-Maclaurin formula.
inline double zeta(double s, double q) {
  if (s <= 1) return s == 1 ? infinity : not_a_number;
  if (is_pole(q)) return infinity;
  if (q < 0 && s != __builtin_floor(s)) return not_a_number;
  double sum = 0, term;
  for (int terms = 0; term = __builtin_pow(q, -s), terms < 9 || q < 12; ++terms, ++q) {
    sum += term;
    if (!(abs(term) > negligible * abs(sum))) return sum;
  }
  sum += term * (q / (s - 1) + 0.5);
  term *= s / (2 * q);
  for (int k = 1; k <= 8; ++k) {
    sum += bernoulli[k - 1] * term;
    term *= (s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2) * q * q);
  }
  return sum;
}

inline double trigamma(double x) {
  if (x < 0.5) {
    const double cosecant = pi / __builtin_sin(pi * x);
    return cosecant * cosecant - trigamma(1 - x);
  }
  double sum = 0;
  for (; x < 10; ++x) sum += 1 / (x * x);
  double power = 1 / x;
  for (double number : bernoulli) sum += number * (power *= 1 / (x * x));
  return sum + 1 / x + 0.5 / (x * x);
}

inline double polygamma(double n, double x) {
  if (n < 2) return n == 0 ? digamma(x) : trigamma(x);
  return (int64_t(n) % 2 ? 1 : -1) * __builtin_tgamma(n + 1) * zeta(n + 1, x);
}

inline double erfcx(double x) {
  if (!(x > 25)) return __builtin_exp(x * x) * __builtin_erfc(x);
  double sum = 1, term = 1;
  for (int k = 1; k < 8; ++k) sum += term *= (0.5 - k) / (x * x);
  return sum / (x * root_pi);
}

// The x >= 0 at which erf is `y` and erfc is `rest`. Winitzki's estimate, then Halley's method on the smaller of the two.
inline double invert_erf(double y, double rest) {
  if (!(rest > 0)) return rest == 0 ? infinity : not_a_number;
  const double a = 0.147, logarithm = __builtin_log(rest * (1 + y)), middle = 2 / (pi * a) + logarithm / 2;
  double x = y < 1e-3 ? y * root_pi / 2 : __builtin_sqrt(__builtin_sqrt(middle * middle - logarithm / a) - middle);
  for (int steps = 0; steps < 8; ++steps) {
    const double excess = y < 0.5 ? __builtin_erf(x) - y : rest - __builtin_erfc(x);
    const double step = excess / (2 / root_pi * __builtin_exp(-x * x) + x * excess);
    x -= step;
    if (abs(step) <= 1e-6 * x) break;
  }
  return x;
}

inline double erfinv(double y) { return __builtin_copysign(invert_erf(abs(y), 1 - abs(y)), y); }

inline double ndtri(double p) {
  return __builtin_copysign(invert_erf(abs(2 * p - 1), 2 * (p < 0.5 ? p : 1 - p)) * __builtin_sqrt(2.), p - 0.5);
}

// Clang has no builtins for these, and <math.h> is slow to parse.
extern "C" double j0(double), j1(double), y0(double), y1(double);

// At infinity ATen gives NaN, where the C library gives 0.
inline double bessel_j0(double x) { return j0(x) + (x - x); }
inline double bessel_j1(double x) { return j1(x) * (1 + (x - x)); }
inline double bessel_y0(double x) { return y0(x) + (x - x); }
inline double bessel_y1(double x) { return y1(x) + (x - x); }

// For large x: Hankel's expansion of I(order, x) e^-x sqrt(2 pi x). With -x, it is that of K(order, x) e^x sqrt(2x / pi).
inline double hankel(int order, double x) {
  double sum = 1, term = 1;
  for (int k = 1; k < 40 && abs(term) > negligible; ++k) {
    sum += term *= ((2 * k - 1) * (2 * k - 1) - 4 * order * order) / (8 * k * x);
  }
  return sum;
}

inline double scaled_i(int order, double x) {
  if (!(x < 20)) return hankel(order, x) / __builtin_sqrt(2 * pi * x);
  double term = order ? x / 2 : 1, sum = term;
  for (int k = 1; term > negligible * sum; ++k) sum += term *= x * x / (4 * k * (k + order));
  return sum * __builtin_exp(-x);
}

inline double scaled_k(int order, double x) {
  if (!(x > 0)) return x == 0 ? infinity : not_a_number;
  if (x >= 20) return hankel(order, -x) * __builtin_sqrt(pi / (2 * x));
  double sum = 0;
  if (x > 2) {  // The trapezoid rule on the integral of exp(-s^2) (1 + order s^2 / x) / sqrt(2x + s^2).
    const double step = 0.3, decay = __builtin_exp(-step * step);
    double weight = 1, ratio = decay;
    for (int k = 0; k < 21; ++k, weight *= ratio, ratio *= decay * decay) {
      const double square = k * step * k * step;
      sum += (k ? 2 : 1) * weight * (1 + order * square / x) / __builtin_sqrt(2 * x + square);
    }
    return sum * step;
  }
  double term = order ? x / 2 : 1, level = __builtin_log(x / 2) + euler - 0.5 * order;
  for (int k = 1; k < 16; ++k) {
    sum += term * level;
    term *= x * x / (4 * k * (k + order));
    level -= 0.5 / k + 0.5 / (k + order);
  }
  return (order ? sum + 1 / x : -sum) * __builtin_exp(x);
}

inline double i0e(double x) { return scaled_i(0, abs(x)); }
inline double i1e(double x) { return __builtin_copysign(scaled_i(1, abs(x)), x); }
inline double scaled_modified_bessel_k0(double x) { return scaled_k(0, x); }
inline double scaled_modified_bessel_k1(double x) { return scaled_k(1, x); }

// The polynomial of degree n, from that of degree 1 and next(k, P[k], P[k - 1]) = P[k + 1].
template <class Next> inline double recur(double n, double first, Next next) {
  if (!(n > -1)) return 0;
  double previous = 1, current = n < 1 ? 1 : first;
  for (int64_t k = 1; k + 1 <= n && current == current; ++k) {
    const double following = next(k, current, previous);
    previous = current;
    current = following;
  }
  return current;
}

inline double chebyshev(double x, double n, double first) {
  if (n < 64 || !(abs(x) <= 1)) return recur(n, first, [x](double, double p, double q) { return 2 * x * p - q; });
  n = __builtin_trunc(n);
  if (x < 0) return __builtin_pow(-1, n) * chebyshev(-x, n, -first);  // An angle near 0 is exact, one near pi is not.
  if (x == 1) return n * first - (n - 1);
  const double angle = __builtin_acos(x);
  return (first * __builtin_sin(n * angle) - __builtin_sin((n - 1) * angle)) / __builtin_sin(angle);
}

inline double chebyshev_polynomial_t(double x, double n) { return chebyshev(x, n, x); }
inline double chebyshev_polynomial_u(double x, double n) { return chebyshev(x, n, 2 * x); }
inline double chebyshev_polynomial_v(double x, double n) { return chebyshev(x, n, 2 * x - 1); }
inline double chebyshev_polynomial_w(double x, double n) { return chebyshev(x, n, 2 * x + 1); }

inline double hermite_polynomial_h(double x, double n) {
  return recur(n, 2 * x, [x](double k, double p, double q) { return 2 * (x * p - k * q); });
}

inline double hermite_polynomial_he(double x, double n) {
  return recur(n, x, [x](double k, double p, double q) { return x * p - k * q; });
}

inline double laguerre_polynomial_l(double x, double n) {
  return recur(n, 1 - x, [x](double k, double p, double q) { return ((2 * k + 1 - x) * p - k * q) / (k + 1); });
}

inline double legendre_polynomial_p(double x, double n) {
  return recur(n, x, [x](double k, double p, double q) { return ((2 * k + 1) * x * p - k * q) / (k + 1); });
}

}  // namespace kiln::special
