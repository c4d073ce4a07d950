// The microkernel of formats whose sums run through the whole depth: each word of activations is broadcast, and
// multiplied by a vector of weights. An `Arithmetic` says how those are read and multiplied.
#pragma once
#include "packed_microkernel.h"

namespace kiln {

// The base of every arithmetic.
struct InFloat32 {
  using Sum = float;
  static constexpr int words = 1;  // Of activations, in a K group.
  static constexpr int group_bytes = line_bytes, column_bytes = 4;
  static constexpr int weight_copies = 1;     // The registers that a vector of weights takes,
  static constexpr int other_registers = 1;   // and those beside weights and sums.
  static constexpr bool has_offset = false;   // Each sum is off by what a row of zeros would give.
  static constexpr int widened_rows = 0;      // From so many, decoding a panel once beats decoding it in each tile.
  static constexpr decltype(Microkernel::prepare) prepare = nullptr;

  // The weights that meet one word of a K group.
  static KILN_INLINE Words weights(const char* group, int) { return load<lane_count>((const int32_t*)group); }

  static KILN_INLINE Floats multiply_add(Floats sum, Words left, Words right) {
#if defined(KILN_AVX)  // In this form a sum stays in its register. GCC picks others, and then spills.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
#else
    return fma((Floats)left, (Floats)right, sum);
#endif
  }
};

template <class Arithmetic>
struct Broadcast {
  using Sum = Vec<typename Arithmetic::Sum, lane_count>;
  static constexpr int input_words = Arithmetic::words, left_words = Arithmetic::words, widest = panel_vectors;
  static constexpr int group_bytes = Arithmetic::group_bytes, column_bytes = Arithmetic::column_bytes;
  static constexpr int groups_a_step = greater(8 / Arithmetic::words, 1);

  static constexpr int height(int vectors) {
    const int free = register_count - Arithmetic::other_registers - Arithmetic::weight_copies * vectors;
    return lesser(free / vectors - Arithmetic::has_offset, tallest_strip);
  }

  template <int Rows, int Vectors>
  static KILN_NOINLINE KILN_ALIGN_LOOPS void tile(const View<float>& left, const char* const* columns, const Sums& sums,
                                                  Prefetcher& upcoming) {
    constexpr int words = Arithmetic::words, all_rows = Rows + Arithmetic::has_offset;
    // A few sums would wait for each other's latency, so a group's words then go to several sets of them.
    // Floats keep to one set, so that a row's result does not depend on how many rows there are.
    constexpr int sets = words <= 2 ? 1 : lesser(words, greater(8 / (all_rows * Vectors), 1));
    const int32_t* rows[Rows];
    const char* weights[Vectors];
    Sum totals[sets][all_rows][Vectors] = {};
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = columns[v];
    KILN_UNROLL for (int r = 0; r < Rows; ++r) {
      keep_in_register(rows[r] = reinterpret_cast<const int32_t*>(left.data + r * left.row_stride));
    }
    int64_t k = 0, offset = 0;
    do {
      upcoming.step();
      const int64_t end = lesser(k + groups_a_step * words, left.columns);
      do {
        stream_weights<Rows, group_bytes>(weights, offset);
        _Pragma("GCC unroll 32") for (int word = 0; word < words; ++word) {
          Words vectors[Vectors];
          const auto read = [&](int v) { vectors[v] = Arithmetic::weights(weights[v] + offset, word); };
          KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
            if (Rows > 1) read(v);
          }
          KILN_UNROLL for (int r = 0; r < all_rows; ++r) {
            const Words element = r < Rows ? splat<lane_count>(load(rows[r % Rows] + k + word)) : Words{};
            KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
              if (Rows == 1 && r == 0) read(v);  // One row has more vectors than there are registers to hold.
              totals[word % sets][r][v] = Arithmetic::multiply_add(totals[word % sets][r][v], element, vectors[v]);
            }
          }
          if constexpr (words > 1) asm("" : "+r"(offset) : : "memory");  // Loading again spares registers.
        }
        keep_in_register(offset += group_bytes);
        keep_in_register(k += words);
      } while (k < end);
    } while (k < left.columns);

    KILN_UNROLL for (int r = all_rows - 1; r >= 0; --r) {
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
        KILN_UNROLL for (int set = 1; set < sets; ++set) totals[0][r][v] += totals[set][r][v];
        if (Arithmetic::has_offset && r < Rows) totals[0][r][v] -= totals[0][all_rows - 1][v];
      }
    }
    store_tile<Rows>(totals[0], sums);
  }

  static void widen_panel(const char* panel, int64_t groups, float* out) {
    for (; groups > 0; --groups, panel += group_bytes) {
      _Pragma("GCC unroll 32") for (int word = 0; word < Arithmetic::words; ++word, out += panel_width) {
        KILN_UNROLL for (int column = 0; column < panel_width; column += lane_count) {
          store(out + column, (Floats)Arithmetic::weights(panel + column * column_bytes, word));
        }
      }
    }
  }

  static constexpr decltype(Microkernel::prepare) prepare = Arithmetic::prepare;
  static constexpr int widened_rows = Arithmetic::widened_rows;
  static constexpr decltype(Microkernel::widen) widen = widened_rows ? widen_panel : nullptr;
};

// Decodes some K groups of some columns to float32's layout, in `out`.
inline PackedWeights widened(const Microkernel& kernel, const PackedWeights& weights, Range groups, Range columns, float* out) {
  const int64_t depth = length(groups) * kernel.input_words;
  for (int64_t column = 0; column < length(columns); column += panel_width) {
    kernel.widen(weights.at(groups.begin, columns.begin + column), length(groups), out + column * depth);
  }
  return {microkernel<Broadcast<InFloat32>>, out, depth};
}

// Widening 16 bits in each tile takes a tenth of the ports that multiply.
constexpr int half_widened_rows = lane_count >= 16 ? 48 : 24;

// A K group is two rows of 16 numbers. Winograd's method has these weights too.
struct InFloat16 : InFloat32 {
  static constexpr int words = 2, column_bytes = 2, widened_rows = half_widened_rows;

  static KILN_INLINE Words weights(const char* group, int word) {
    return (Words)load<lane_count>((const Half*)group + word * panel_width);
  }
};

}  // namespace kiln
