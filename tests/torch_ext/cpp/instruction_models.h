// Scalar models of x86's VNNI, BF16 and AMX instructions, from Intel's manual. They stop where the processor would fault.
#pragma once
#include <stdlib.h>
#include <string.h>

#define KILN_INSTRUCTIONS
#include "instructions.h"

#if defined(KILN_EMULATE_AVX512)
#define KILN_BYTE_DOTS "AVX-512 VNNI", byte_dots
#define KILN_BFLOAT16_DOTS "AVX-512 BF16", bfloat16_dots
#define KILN_TILES 1
#else
#define KILN_BYTE_DOTS "AVX-VNNI", vex_byte_dots
#endif

namespace kiln {
namespace model {

inline const bool is_broken = getenv("BROKEN_INSTRUCTIONS");  // It then takes both operands for signed.

inline int32_t bytes(int32_t sum, uint32_t first, uint32_t second) {
  for (int shift = 0; shift < 32; shift += 8) {
    sum += (is_broken ? int8_t(first >> shift) : uint8_t(first >> shift)) * int8_t(second >> shift);
  }
  return sum;
}

inline float upper(uint32_t word) { return word & 0x7f800000 ? __builtin_bit_cast(float, word & 0xffff0000) : 0; }

inline float halves(float sum, uint32_t first, uint32_t second) {
  return sum + upper(first) * upper(second) + upper(first << 16) * upper(second << 16);
}

inline TileShapes shapes = {0};
inline uint32_t tiles[8][16][16];

inline int rows_of(int tile) {
  if (shapes.palette != 1 || shapes.rows[tile] == 0 || shapes.rows[tile] > 16 || shapes.row_bytes[tile] > 64) abort();
  return shapes.rows[tile];
}

}  // namespace model

inline Words dot_bytes(Words sum, Words first, Words second) {
  for (int i = 0; i < lane_count; ++i) sum[i] = model::bytes(sum[i], first[i], second[i]);
  return sum;
}

inline Floats dot_bfloat16(Floats sum, Words first, Words second) {
  for (int i = 0; i < lane_count; ++i) sum[i] = model::halves(sum[i], first[i], second[i]);
  return sum;
}

inline void shape_tiles(const TileShapes& shapes) { model::shapes = shapes, memset(model::tiles, 0, sizeof model::tiles); }
inline void release_tiles() { shape_tiles({0}); }

template <int Tile>
void zero_tile() { memset(model::tiles[Tile], 0, 64 * model::rows_of(Tile)); }

template <int Tile>
void load_tile(const void* from, int64_t stride) {
  for (int row = 0; row < model::rows_of(Tile); ++row) {
    memcpy(model::tiles[Tile][row], static_cast<const char*>(from) + row * stride, model::shapes.row_bytes[Tile]);
  }
}

template <int Tile>
void save_tile(void* to, int64_t stride) {
  for (int row = 0; row < model::rows_of(Tile); ++row) {
    memcpy(static_cast<char*>(to) + row * stride, model::tiles[Tile][row], model::shapes.row_bytes[Tile]);
  }
}

template <bool InBytes, int Sums, int Left, int Right>
void dot_tiles() {
  using namespace model;
  if (rows_of(Sums) != rows_of(Left) || shapes.row_bytes[Left] != 4 * rows_of(Right)) abort();
  if (shapes.row_bytes[Sums] != shapes.row_bytes[Right]) abort();
  for (int row = 0; row < rows_of(Sums); ++row) {
    for (int k = 0; k < rows_of(Right); ++k) {
      for (int column = 0; column < shapes.row_bytes[Sums] / 4; ++column) {
        uint32_t &sum = tiles[Sums][row][column], left = tiles[Left][row][k], right = tiles[Right][k][column];
        sum = InBytes ? bytes(sum, left, right) : __builtin_bit_cast(uint32_t, halves(__builtin_bit_cast(float, sum), left, right));
      }
    }
  }
}

}  // namespace kiln
