// The microkernel for AMX: up to 32 rows by two panels. A panel's K groups already lie as the rows of a tile must.
//
// `Vector` is the same product in vectors. It takes tiles of a few rows, and the depth that fills no whole tile.
#pragma once
#include "instructions.h"

#if defined(KILN_TILES)

namespace kiln {

template <class Vector, bool InBytes>
class Amx {
 public:
  static constexpr Microkernel describe() {
    Microkernel table = microkernel<Vector>;
    for (int rows = vector_rows + 1; rows <= 2 * side; ++rows) {
      table.tiles[1][rows] = rows > side ? tile<2, 1> : tile<1, 1>;
      table.tiles[2][rows] = rows > side ? tile<2, 2> : tile<1, 2>;
    }
    table.heights[1] = table.heights[2] = table.band_rows = 2 * side;
    table.widest = 2, table.groups_a_step = table.depth_unit = side, table.finish = release;
    return table;
  }

 private:
  static constexpr int side = 16, vector_rows = 6;
  enum { sums_tile = 0, left_tile = 4, right_tile = 6 };  // The first of four, of two and of two.

  // Shaping the tiles takes as long as a short product.
  static inline thread_local int64_t shaped_rows;

  static void shape(int64_t rows) {
    TileShapes shapes;
    const int upper = lesser(rows, side), lower = rows > side ? rows - side : side;
    const int heights[] = {upper, upper, lower, lower, upper, lower, side, side};
    for (int i = 0; i < 8; ++i) shapes.rows[i] = heights[i], shapes.row_bytes[i] = line_bytes;
    shape_tiles(shapes), shaped_rows = rows;
  }

  // ATen shapes them too, and tiles in use slow every switch between threads.
  static void release() {
    if (shaped_rows) release_tiles(), shaped_rows = 0;
  }

  template <int N>
  struct Number {
    static constexpr int value = N;
  };

  template <int Down, int Across, class Visit>
  static KILN_INLINE void for_each_sum(const Sums& sums, Visit visit) {
    visit(Number<sums_tile>{}, sums.data);
    if constexpr (Across > 1) visit(Number<sums_tile + 1>{}, sums.data + side);
    if constexpr (Down > 1) visit(Number<sums_tile + 2>{}, sums.data + side * sums.stride);
    if constexpr (Down > 1 && Across > 1) visit(Number<sums_tile + 3>{}, sums.data + side * sums.stride + side);
  }

  template <int Down, int Across>
  static void tile(const View<float>& left, const char* const* columns, const Sums& sums, Prefetcher& upcoming) {
    const int64_t whole = left.columns / side * side, left_bytes = 4 * left.row_stride, sums_bytes = 4 * sums.stride;
    if (whole > 0) {
      if (shaped_rows != left.rows) shape(left.rows);
      for_each_sum<Down, Across>(sums, [&](auto tile, float* place) {
        sums.accumulate ? load_tile<tile.value>(place, sums_bytes) : zero_tile<tile.value>();
      });
      for (int64_t k = 0; k < whole; k += side) {
        upcoming.step();
        load_tile<left_tile>(left.at(0, k), left_bytes);
        load_tile<right_tile>(columns[0] + k * line_bytes, line_bytes);
        dot_tiles<InBytes, sums_tile, left_tile, right_tile>();
        if constexpr (Across > 1) {
          load_tile<right_tile + 1>(columns[1] + k * line_bytes, line_bytes);
          dot_tiles<InBytes, sums_tile + 1, left_tile, right_tile + 1>();
        }
        if constexpr (Down > 1) {
          load_tile<left_tile + 1>(left.at(side, k), left_bytes);
          dot_tiles<InBytes, sums_tile + 2, left_tile + 1, right_tile>();
          if constexpr (Across > 1) dot_tiles<InBytes, sums_tile + 3, left_tile + 1, right_tile + 1>();
        }
      }
      for_each_sum<Down, Across>(sums, [&](auto tile, float* place) { save_tile<tile.value>(place, sums_bytes); });
    }
    const char* rest[] = {columns[0] + whole * line_bytes, columns[Across - 1] + whole * line_bytes};
    for (int64_t row = 0; row < left.rows && whole < left.columns; row += vector_rows) {
      const View<float> strip = left.slice({row, lesser(row + vector_rows, left.rows)}, {whole, left.columns});
      const Sums out = {sums.data + row * sums.stride, sums.stride, sums.accumulate || whole > 0};
      microkernel<Vector>.tiles[Across][strip.rows](strip, rest, out, upcoming);
    }
  }
};

template <class Vector, bool InBytes>
inline constexpr Microkernel amx_microkernel = Amx<Vector, InBytes>::describe();

}  // namespace kiln

#endif
