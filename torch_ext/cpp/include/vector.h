// Vector and mask types, and what moves lanes about.
//
// Everything is written with the vector extensions of GCC and Clang, because <immintrin.h> takes longer to parse
// than a whole graph takes to build. Instructions that the extensions cannot express are mostly named in inline
// assembly: one line serves every width, and unlike the builtins it is the same in every release of both compilers.
// Each such path has a portable one beside it, which takes any power of two as N.
#pragma once
#include <stddef.h>
#include <stdint.h>

#if defined(KILN_GENERIC)
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define KILN_AVX 1  // AVX2 or better.
#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define KILN_AVX512 1
#endif
#elif defined(__aarch64__)
#define KILN_NEON 1
#endif

#define KILN_INLINE inline __attribute__((always_inline))
#define KILN_UNROLL _Pragma("GCC unroll 16")

namespace kiln {

#if defined(KILN_AVX512)
constexpr int vector_bytes = 64, vector_registers = 32;
#elif defined(KILN_AVX)
constexpr int vector_bytes = 32, vector_registers = 16;
#elif defined(KILN_NEON)
constexpr int vector_bytes = 16, vector_registers = 32;
#else
constexpr int vector_bytes = 16, vector_registers = 16;
#endif

namespace detail {

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(sizeof(T) * N))); };

template <class T> T value_of(T);  // Drops references and const, for decltype.

// Tells vectors from scalars, so that one template can serve both.
template <class V, class = void> struct Shape {
  using Element = V;
  template <class T> using Like = T;
  using Condition = bool;
};
template <class V> struct Shape<V, decltype(void(V{}[0]))> {
  using Element = decltype(value_of(V{}[0]));
  template <class T> using Like = typename VectorOf<T, sizeof(V) / sizeof(Element)>::type;
  using Condition = Like<int32_t>;
};

template <int Bytes> struct Integers;
template <> struct Integers<1> { using Signed = int8_t; using Unsigned = uint8_t; };
template <> struct Integers<2> { using Signed = int16_t; using Unsigned = uint16_t; };
template <> struct Integers<4> { using Signed = int32_t; using Unsigned = uint32_t; };
template <> struct Integers<8> { using Signed = int64_t; using Unsigned = uint64_t; };

}  // namespace detail

template <class T, int N> using Vec = typename detail::VectorOf<T, N>::type;
// Lanes are 0 or -1, and 32 bits wide whatever was compared.
template <int N> using Mask = Vec<int32_t, N>;

// In these, V is a vector or a scalar.
template <class V> using Element = typename detail::Shape<V>::Element;
template <class V> using Condition = typename detail::Shape<V>::Condition;  // Mask<N> or bool.
template <class T, class V> using Like = typename detail::Shape<V>::template Like<T>;  // As many lanes, of T.
template <class V> constexpr int lanes = sizeof(V) / sizeof(Element<V>);
template <class V> constexpr bool is_scalar = detail::same<V, Element<V>>;
template <class V> constexpr bool is_float = detail::same<Element<V>, float>;
template <class V> constexpr bool is_floating = is_float<V> || detail::same<Element<V>, double>;

template <class To, class From> KILN_INLINE To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  if constexpr (!is_scalar<To> && !is_scalar<From>) {
    return (To)x;
  } else {
    To result;
    __builtin_memcpy(&result, &x, sizeof x);
    return result;
  }
}

namespace detail {

template <class V> using Signed = Like<typename Integers<sizeof(Element<V>)>::Signed, V>;
template <class V> using Unsigned = Like<typename Integers<sizeof(Element<V>)>::Unsigned, V>;
template <class V> constexpr bool is_signed = Element<V>(-1) < Element<V>(0);
template <class V> constexpr bool fills_register = sizeof(V) >= 16 && sizeof(V) <= vector_bytes;

template <class V> KILN_INLINE Unsigned<V> bits(V x) { return bit_cast<Unsigned<V>>(x); }

// x in every lane of V, which may be a scalar. Subtracting zero keeps -0.0, and costs nothing.
template <class V> KILN_INLINE V constant(Element<V> x) { return x - V{}; }

template <int... I> struct Indices {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> : Indices<I...> {};

template <class T, int... I> KILN_INLINE Vec<T, sizeof...(I)> lane_numbers(Indices<I...>) {
  return Vec<T, sizeof...(I)>{T(I)...};
}

template <class Pattern, class V, int... I> KILN_INLINE V shuffle(V a, V b, Indices<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(I, lanes<V>)...);
#else
  return __builtin_shuffle(a, b, Signed<V>{Pattern::source(I, lanes<V>)...});
#endif
}

// Lane i of the result is lane Pattern::source(i, N) of a and b laid end to end.
template <class Pattern, class V> KILN_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, CountTo<lanes<V>>{});
}

template <int First, class V, int... I> KILN_INLINE Vec<Element<V>, sizeof...(I)> slice(V v, Indices<I...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(v, v, (First + I)...);
#else
  return Vec<Element<V>, sizeof...(I)>{v[First + I]...};
#endif
}

// N lanes of v, from lane First on.
template <int N, int First = 0, class V> KILN_INLINE Vec<Element<V>, N> slice(V v) {
  if constexpr (N == lanes<V>) return v;
  else return slice<First>(v, CountTo<N>{});
}

// A vector narrower than any register travels in the low lanes of the smallest.
template <class V> using Padded = Vec<Element<V>, (sizeof(V) < 16 ? 16 : sizeof(V)) / sizeof(Element<V>)>;

template <class V> KILN_INLINE Padded<V> pad(V v) {
  if constexpr (sizeof(V) >= 16) return v;
  else return (Padded<V>)Vec<uint64_t, 2>{bit_cast<typename Integers<sizeof(V)>::Unsigned>(v)};
}

#if defined(KILN_AVX) && !defined(__clang__)
// GCC changes the width of each half by itself, through several shuffles.

#define KILN_EACH_WIDTH(DO) DO(1, 2, b, w) DO(1, 4, b, d) DO(1, 8, b, q) DO(2, 4, w, d) DO(2, 8, w, q) DO(4, 8, d, q)

template <class T, class V> KILN_INLINE Like<T, V> widen(V v) {
  Like<T, V> result;
#define KILN_WIDEN(NARROW, WIDE, N, W)                                                   \
  if constexpr (sizeof(Element<V>) == NARROW && sizeof(T) == WIDE) {                     \
    if constexpr (is_signed<V>) asm("vpmovsx" #N #W " %1, %0" : "=v"(result) : "vm"(v)); \
    else asm("vpmovzx" #N #W " %1, %0" : "=v"(result) : "vm"(v));                        \
  }
  KILN_EACH_WIDTH(KILN_WIDEN)
#undef KILN_WIDEN
  return result;
}

template <int Step> struct EveryNth {
  static constexpr int source(int i, int n) { return i * Step % n; }
};

template <class T, class V> KILN_INLINE Like<T, V> narrow(V v) {
#if defined(KILN_AVX512)
  Padded<Like<T, V>> result;
#define KILN_NARROW(NARROW, WIDE, N, W) \
  if constexpr (sizeof(Element<V>) == WIDE && sizeof(T) == NARROW) asm("vpmov" #W #N " %1, %0" : "=v"(result) : "v"(v));
  KILN_EACH_WIDTH(KILN_NARROW)
#undef KILN_NARROW
  return slice<lanes<V>>(result);
#else
  auto parts = (Vec<T, sizeof(V) / sizeof(T)>)v;
  return slice<lanes<V>>(shuffle<EveryNth<sizeof(Element<V>) / sizeof(T)>>(parts, parts));
#endif
}

#undef KILN_EACH_WIDTH
#endif

// Between integers of any width: extends by the source's sign, or truncates.
template <class T, class V> KILN_INLINE Like<T, V> resize(V v) {
  using Result = Like<T, V>;
  constexpr int from = sizeof(Element<V>), to = sizeof(T);
  if constexpr (from == to) return (Result)v;
#if !defined(__clang__)
#if defined(KILN_AVX)
  else if constexpr (from < to && fills_register<Result> && sizeof(V) >= 4) return widen<T>(v);
  else if constexpr (from > to && fills_register<V>) return narrow<T>(v);
#endif
  // GCC goes lane by lane when the width changes more than twofold.
  else if constexpr (to > 2 * from) return resize<T>(resize<typename Integers<2 * from>::Signed>(v));
  else if constexpr (from > 2 * to) return resize<T>(resize<typename Integers<from / 2>::Signed>(v));
#endif
  else return __builtin_convertvector(v, Result);
}

// What a C++ comparison gave, as a bool or a Mask.
template <class C> KILN_INLINE Condition<C> condition(C compared) {
  if constexpr (is_scalar<C>) return compared;
  else return resize<int32_t>(compared);
}

#if defined(KILN_AVX)
// Bit i is lane i.
template <class M> KILN_INLINE unsigned lane_bits(M mask) {
  if constexpr (sizeof(M) == 16) return __builtin_ia32_movmskps((Vec<float, 4>)mask);
  if constexpr (sizeof(M) == 32) return __builtin_ia32_movmskps256((Vec<float, 8>)mask);
#if defined(KILN_AVX512)
  if constexpr (sizeof(M) == 64) return __builtin_ia32_cvtd2mask512(mask);
#endif
}
#endif

// Lane i takes lane i ^ Distance.
template <int Distance> struct Partner {
  static constexpr int source(int i, int) { return i ^ Distance; }
};

// Combines all lanes as a tree.
template <class V, class Combine> KILN_INLINE Element<V> fold(V v, Combine combine) {
  constexpr int n = lanes<V>;
  if constexpr (is_scalar<V>) {
    return v;
  } else if constexpr (sizeof(V) > 16 || n > 4) {
    return fold(combine(slice<n / 2>(v), slice<n / 2, n / 2>(v)), combine);
  } else {
    if constexpr (n == 4) v = combine(v, shuffle<Partner<2>>(v, v));
    return combine(v, shuffle<Partner<1>>(v, v))[0];
  }
}

// The low (Side 0) or high pairs of each four lanes of a and b, interleaved.
template <int Side> struct Interleave {
  static constexpr int source(int i, int n) { return (i & ~3) + 2 * Side + (i & 3) / 2 + (i & 1) * n; }
};

// Transposes 2x2 blocks of Width lanes between a and b; Side 0 is the new a.
template <int Width, int Side> struct SwapBlocks {
  static constexpr int source(int i, int n) { return (i & ~Width) + Side * Width + (i & Width ? n : 0); }
};

template <int Width, class V> KILN_INLINE void swap_blocks(V a, V b, V& first, V& second) {
  first = shuffle<SwapBlocks<Width, 0>>(a, b);
  second = shuffle<SwapBlocks<Width, 1>>(a, b);
}

template <int Width, class V, int N> KILN_INLINE void transpose_blocks(V (&rows)[N]) {
  if constexpr (Width < N) {
    KILN_UNROLL
    for (int i = 0; i < N; ++i)
      if (!(i & Width)) swap_blocks<Width>(rows[i], rows[i + Width], rows[i], rows[i + Width]);
    transpose_blocks<2 * Width>(rows);
  }
}

}  // namespace detail

template <int N, class T> KILN_INLINE auto splat(T x) {
  if constexpr (detail::same<T, bool>) return detail::constant<Mask<N>>(-int32_t(x));
  else return detail::constant<Vec<T, N>>(x);
}

template <class T, int N> KILN_INLINE Vec<T, N> iota() { return detail::lane_numbers<T>(detail::CountTo<N>{}); }

template <int N> KILN_INLINE Mask<N> first_lanes(int64_t count) {
  count = count < 0 ? 0 : count;
  return iota<int32_t, N>() < splat<N>(int32_t(count > N ? N : count));
}

template <int N> KILN_INLINE Mask<N> lanes_between(int64_t begin, int64_t end) {
  return ~first_lanes<N>(begin) & first_lanes<N>(end);
}

template <class M> KILN_INLINE bool any(M mask) {
#if defined(KILN_AVX)
  if constexpr (detail::fills_register<M>) return detail::lane_bits(mask) != 0;
#endif
  return detail::fold(mask, [](auto a, auto b) { return a | b; }) != 0;
}

// A bool also chooses between whole vectors.
template <class M, class V> KILN_INLINE V select(M mask, V a, V b) {
  if constexpr (is_scalar<M>) {
    return mask ? a : b;
  } else {
    auto chosen = detail::resize<Element<detail::Signed<V>>>(mask);
#if defined(KILN_AVX)
    return chosen < 0 ? a : b;  // A blend reads the sign bit.
#else
    return (V)((chosen & (detail::Signed<V>)a) | (~chosen & (detail::Signed<V>)b));
#endif
  }
}

template <class V, int N> KILN_INLINE void transpose(V (&rows)[N]) {
  using namespace detail;
  static_assert(lanes<V> == N && N >= 4);
  // First 4x4 blocks, which every instruction set shuffles cheaply, then the blocks among themselves.
  KILN_UNROLL
  for (int i = 0; i < N; i += 4) {
    V a = rows[i], b = rows[i + 1], c = rows[i + 2], d = rows[i + 3];
    swap_blocks<2>(shuffle<Interleave<0>>(a, b), shuffle<Interleave<0>>(c, d), rows[i], rows[i + 1]);
    swap_blocks<2>(shuffle<Interleave<1>>(a, b), shuffle<Interleave<1>>(c, d), rows[i + 2], rows[i + 3]);
  }
  transpose_blocks<4>(rows);
}

}  // namespace kiln
