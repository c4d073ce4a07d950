// The arithmetics in which a word holds four bytes or two bfloat16, that follow one another in depth.
//
// Whether the CPU has dot products is asked at run time, so that one build serves all CPUs of an instruction set.
// KILN_NO_DOT_PRODUCTS lets tests reach the other paths.
#pragma once
#include "packed.h"

#if defined(KILN_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kiln {

using UnsignedWords = Vec<uint32_t, lane_count>;

KILN_INLINE Words signed_byte(Words words, int byte) { return (Words)((UnsignedWords)words << (24 - 8 * byte)) >> 24; }

#if defined(KILN_AVX)

// Even and odd bytes are widened and multiplied apart: vpmaddubsw would saturate at two products of 255 x 127.
struct InBytes : InFloat32 {
  using Sum = int32_t;
  static constexpr int weight_copies = 2, other_registers = 4;

  static KILN_INLINE Words multiply_add(Words sum, Words left, Words right, int) {
    using Shorts = Vec<int16_t, 2 * lane_count>;
    using Unsigned = Vec<uint16_t, 2 * lane_count>;
    const auto pairs = [](auto a, auto b) {
      Words result;
      asm("vpmaddwd %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
      return result;
    };
    sum += pairs((Unsigned)left & 255, (Shorts)((Unsigned)right << 8) >> 8);
    asm("" : "+v"(sum));  // Or the compiler regroups the sums, and runs out of registers.
    return sum + pairs((Unsigned)left >> 8, (Shorts)right >> 8);
  }
};

#else

struct InBytes : InFloat32 {
  using Sum = int32_t;
  static constexpr int weight_copies = 2, other_registers = 6;

  static KILN_INLINE Words multiply_add(Words sum, Words left, Words right, int) {
    using Shorts = Vec<int16_t, 2 * lane_count>;
    using Unsigned = Vec<uint16_t, 2 * lane_count>;
    // One product fits 16 bits, which every instruction set multiplies.
    const Words even = (Words)((Shorts)((Unsigned)left & 255) * ((Shorts)((Unsigned)right << 8) >> 8));
    const Words odd = (Words)((Shorts)((Unsigned)left >> 8) * ((Shorts)right >> 8));
    const auto low = [](Words pairs) { return (Words)((UnsignedWords)pairs << 16) >> 16; };
    return sum + (low(even) + (even >> 16)) + (low(odd) + (odd >> 16));
  }
};

#endif

struct WithByteWeights : InFloat32 {
  static constexpr int left_words = 4, other_registers = 2;

  static KILN_INLINE Floats multiply_add(Floats sum, Words left, Words right, int word) {
    return fma((Floats)left, __builtin_convertvector(signed_byte(right, word), Floats), sum);
  }
};

struct InBFloat16 : InFloat32 {
  static constexpr int weight_copies = 2, other_registers = 3;

  static KILN_INLINE Floats multiply_add(Floats sum, Words left, Words right, int) {
    sum = fma((Floats)((UnsignedWords)left << 16), (Floats)((UnsignedWords)right << 16), sum);
    return fma((Floats)(left & -65536), (Floats)(right & -65536), sum);
  }
};

#if defined(KILN_NO_DOT_PRODUCTS)
constexpr bool may_use_dot_products = false;
#else
constexpr bool may_use_dot_products = true;
#endif

#if defined(KILN_AVX512)

struct Features {
  uint32_t eax, ebx, ecx, edx;
};

inline Features extended_features(uint32_t subleaf) {
  Features found;
  asm("cpuid" : "=a"(found.eax), "=b"(found.ebx), "=c"(found.ecx), "=d"(found.edx) : "a"(7), "c"(subleaf));
  return found;
}

inline bool has_byte_products() { return may_use_dot_products && extended_features(0).ecx >> 11 & 1; }
inline bool has_bfloat16_products() {
  return may_use_dot_products && extended_features(0).eax >= 1 && extended_features(1).eax >> 5 & 1;
}

struct InNativeBytes : InFloat32 {
  using Sum = int32_t;

  static KILN_INLINE Words multiply_add(Words sum, Words left, Words right, int) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }
};

struct InNativeBFloat16 : InFloat32 {
  static KILN_INLINE Floats multiply_add(Floats sum, Words left, Words right, int) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }
};

#elif defined(KILN_NEON)

inline bool has_byte_products() {
#if defined(__linux__)
  return may_use_dot_products && getauxval(AT_HWCAP) >> 20 & 1;
#elif defined(__APPLE__)
  return may_use_dot_products;
#else
  return false;
#endif
}

// The instruction takes two signed operands, so the left one is moved down by 128.
struct InNativeBytes : InFloat32 {
  using Sum = int32_t;
  static constexpr int other_registers = 3;
  static constexpr bool has_offset = true;

  static KILN_INLINE Words multiply_add(Words sum, Words left, Words right, int) {
    asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(left ^ int32_t(0x80808080)), "w"(right));
    return sum;
  }
};

#endif

}  // namespace kiln
