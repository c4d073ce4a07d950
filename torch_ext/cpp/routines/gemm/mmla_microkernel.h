// The microkernel for Arm's matrix instructions, each of which takes two rows by two columns through two K groups.
//
// `Vector` is the same product by dot products. It takes a single row, and has the same tiles: 24 sums of 32 registers.
#pragma once
#include "instructions.h"

#if defined(KILN_MATRICES)

namespace kiln {

template <class Vector>
struct Mmla : Vector {
  using Sum = typename Vector::Sum;

  static constexpr int height(int vectors) { return vectors == 4 ? 6 : 8; }

  template <int Rows, int Vectors>
  static KILN_NOINLINE void tile(const View<float>& left, const char* const* columns, const Sums& sums,
                                 Prefetcher& upcoming) {
    if constexpr (Rows == 1) {
      Vector::template tile<1, Vectors>(left, columns, sums, upcoming);
    } else {
      constexpr int pairs = (Rows + 1) / 2;
      const int32_t* rows[2 * pairs];
      const char* weights[Vectors];
      Sum squares[pairs][Vectors][2] = {};
      KILN_UNROLL for (int r = 0; r < 2 * pairs; ++r) rows[r] = reinterpret_cast<const int32_t*>(left.at(lesser(r, Rows - 1), 0));
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = columns[v];
      int64_t k = 0;
      for (; k + 2 <= left.columns; k += 2) {
        if (k % Vector::groups_a_step == 0) upcoming.step();
        stream_weights<Rows, 2 * line_bytes>(weights, k * line_bytes);
        add<2>(squares, rows, weights, k);
      }
      if (k < left.columns) add<1>(squares, rows, weights, k);

      Sum totals[2 * pairs][Vectors];
      KILN_UNROLL for (int p = 0; p < pairs; ++p) {
        KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
          const Sum first = squares[p][v][0], second = squares[p][v][1];
          totals[2 * p][v] = Sum{first[0], first[1], second[0], second[1]};
          totals[2 * p + 1][v] = Sum{first[2], first[3], second[2], second[3]};
        }
      }
      store_tile<Rows>(totals, sums);
    }
  }

 private:
  // A last, lone K group is paired with zeros.
  template <int Groups, int Pairs, int Vectors>
  static KILN_INLINE void add(Sum (&squares)[Pairs][Vectors][2], const int32_t* (&rows)[2 * Pairs],
                              const char* (&weights)[Vectors], int64_t k) {
    const auto words = [&](int row) {
      uint64_t both = 0;
      __builtin_memcpy(&both, rows[row] + k, 4 * Groups);
      return both;
    };
    Words lefts[Pairs];
    KILN_UNROLL for (int p = 0; p < Pairs; ++p) lefts[p] = (Words)Vec<uint64_t, 2>{words(2 * p), words(2 * p + 1)};
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
      const auto group = [&](int64_t n) { return load<4>(reinterpret_cast<const int32_t*>(weights[v] + n * line_bytes)); };
      const Words a = group(k), b = Groups > 1 ? group(k + 1) : Words{};
      const Words rights[] = {{a[0], b[0], a[1], b[1]}, {a[2], b[2], a[3], b[3]}};
      KILN_UNROLL for (int p = 0; p < Pairs; ++p) {
        KILN_UNROLL for (int h = 0; h < 2; ++h) squares[p][v][h] = multiply_matrices(squares[p][v][h], lefts[p], rights[h]);
      }
    }
  }
};

}  // namespace kiln

#endif
