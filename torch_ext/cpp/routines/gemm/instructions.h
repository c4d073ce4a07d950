// Instructions that only some CPUs of an instruction set have. One build holds them all, and choice.h picks.
// Tests that have a scalar model of them define the guard first.
#pragma once
#include "packed_microkernel.h"

namespace kiln {

enum Extension {  // As in targets.py.
  byte_dots = 1,        // AVX-512 VNNI, or Arm's sdot.
  bfloat16_dots = 2,    // AVX-512 BF16, or Arm's bfdot and bfmmla.
  vex_byte_dots = 4,    // AVX-VNNI.
  byte_tiles = 8,       // AMX.
  bfloat16_tiles = 16,  // AMX.
  byte_matrices = 32,   // Arm's i8mm.
};

// What `ldtilecfg` reads.
struct alignas(64) TileShapes {
  uint8_t palette = 1, unused[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

#if !defined(KILN_INSTRUCTIONS)
#define KILN_INSTRUCTIONS

// An older assembler refuses the later instructions. Where a recent GCC has one, toolchain.py builds again.
#if (__GNUC__ >= 11 || __clang_major__ >= 12) && !defined(KILN_OLD_ASSEMBLER)
#define KILN_RECENT_ASSEMBLER 1
#endif

#if defined(KILN_AVX512)
#define KILN_BYTE_DOTS "AVX-512 VNNI", byte_dots
#define KILN_BFLOAT16_DOTS "AVX-512 BF16", bfloat16_dots

// Adds four products to each lane. The bytes of `first` are unsigned, and those of `second` signed.
KILN_INLINE Words dot_bytes(Words sum, Words first, Words second) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(first), "v"(second));
  return sum;
}

// Adds two products to each lane.
KILN_INLINE Floats dot_bfloat16(Floats sum, Words first, Words second) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(first), "v"(second));
  return sum;
}

#if defined(KILN_RECENT_ASSEMBLER)
#define KILN_TILES 1

inline void shape_tiles(const TileShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes) : "memory"); }
inline void release_tiles() { asm volatile("tilerelease" : : : "memory"); }

template <int Tile>
KILN_INLINE void zero_tile() { asm volatile("tilezero %%tmm%c0" : : "i"(Tile)); }

template <int Tile>
KILN_INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
KILN_INLINE void save_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

// Sums += Left @ Right, of unsigned by signed bytes or of bfloat16. A row of Right is a K group of 16 columns.
template <bool InBytes, int Sums, int Left, int Right>
KILN_INLINE void dot_tiles() {
  if constexpr (InBytes) {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  }
}
#endif

#elif defined(KILN_AVX) && defined(KILN_RECENT_ASSEMBLER)
#define KILN_BYTE_DOTS "AVX-VNNI", vex_byte_dots

KILN_INLINE Words dot_bytes(Words sum, Words first, Words second) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(first), "x"(second));
  return sum;
}

#elif defined(KILN_NEON)
#define KILN_BYTE_DOTS "sdot", byte_dots

#if defined(KILN_RECENT_ASSEMBLER)
#define KILN_ARM(instruction) ".arch armv8.2-a+dotprod+i8mm+bf16\n" instruction
#else
#define KILN_ARM(instruction) ".arch armv8.2-a+dotprod\n" instruction
#endif

// Here the bytes of both are signed.
KILN_INLINE Words dot_bytes(Words sum, Words first, Words second) {
  asm(KILN_ARM("sdot %0.4s, %1.16b, %2.16b") : "+w"(sum) : "w"(first), "w"(second));
  return sum;
}

#if defined(KILN_RECENT_ASSEMBLER)
#define KILN_BFLOAT16_DOTS "bfdot", bfloat16_dots
#define KILN_MATRICES 1

KILN_INLINE Floats dot_bfloat16(Floats sum, Words first, Words second) {
  asm(KILN_ARM("bfdot %0.4s, %1.8h, %2.8h") : "+w"(sum) : "w"(first), "w"(second));
  return sum;
}

// Adds a 2 x 2 product. Each half of `rows` is two words of a row, and each half of `columns` two of a column.
KILN_INLINE Words multiply_matrices(Words sums, Words rows, Words columns) {
  asm(KILN_ARM("usmmla %0.4s, %1.16b, %2.16b") : "+w"(sums) : "w"(rows), "w"(columns));
  return sums;
}

KILN_INLINE Floats multiply_matrices(Floats sums, Words rows, Words columns) {
  asm(KILN_ARM("bfmmla %0.4s, %1.8h, %2.8h") : "+w"(sums) : "w"(rows), "w"(columns));
  return sums;
}
#endif

#endif
#endif

}  // namespace kiln
