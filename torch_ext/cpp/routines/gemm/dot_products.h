// Products of bytes, with and without instructions for them.
#pragma once
#include "instructions.h"

namespace kiln {

using Shorts = Vec<int16_t, 2 * lane_count>;
using UnsignedShorts = Vec<uint16_t, 2 * lane_count>;

// Of each pair of bytes, the first and the second, in 16 bits.
KILN_INLINE Shorts first_unsigned(Words bytes) { return (Shorts)((UnsignedShorts)bytes & 255); }
KILN_INLINE Shorts second_unsigned(Words bytes) { return (Shorts)((UnsignedShorts)bytes >> 8); }
KILN_INLINE Shorts first_signed(Words bytes) { return (Shorts)((UnsignedShorts)bytes << 8) >> 8; }
KILN_INLINE Shorts second_signed(Words bytes) { return (Shorts)bytes >> 8; }

// Each lane is the sum of two products. Without an instruction for it, each product has to fit 16 bits.
KILN_INLINE Words multiply_pairs(Shorts a, Shorts b) {
#if defined(KILN_AVX)
  Words result;
  asm("vpmaddwd %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
  return result;
#else
  const Words products = (Words)(a * b);
  return ((Words)((UnsignedWords)products << 16) >> 16) + (products >> 16);
#endif
}

// Keeps a chain of integer sums in its order. Compilers would regroup it, and run out of registers.
template <class V>
KILN_INLINE V in_order(V sum) {
#if defined(KILN_AVX)
  asm("" : "+v"(sum));
#elif defined(KILN_NEON)
  asm("" : "+w"(sum));
#endif
  return sum;
}

// Arm's instruction takes two signed operands, so there the unsigned one has to be moved down by this much.
#if defined(KILN_NEON)
constexpr int unsigned_shift = 128;
#else
constexpr int unsigned_shift = 0;
#endif

KILN_INLINE Words shifted_bytes(Words bytes) { return bytes ^ int32_t(unsigned_shift * 0x01010101u); }

}  // namespace kiln
