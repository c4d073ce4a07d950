// The microkernel of weights that are quantized in groups of 32, to 4 or 8 bits. weights/groups.py has the scheme.
//
// A K group is two such groups. Each column has one word with their scales and zero points, and then the levels.
// Activations are rotated and quantized to bytes, 32 at a time, so that a group's sum is a dot product of integers.
#pragma once
#include "dot_products.h"

namespace kiln {

constexpr int group_size = 32;
// A row's group, once prepared: its 32 bytes, then the sum that the zero points multiply, then its step.
constexpr int sum_word = 8, step_word = 9, prepared_words = 10;

// A stage of the Hadamard transform whose pairs lie within one vector.
template <int Distance>
KILN_INLINE Floats butterflies(Floats x) {
  if constexpr (Distance >= lane_count) {
    return x;
  } else {
    const Floats partner = detail::shuffle<detail::Partner<Distance>>(x, x);
    const Floats signs = select((iota<int32_t, lane_count>() & Distance) != 0, Floats{} - 1, Floats{} + 1);
    return butterflies<2 * Distance>(partner + x * signs);
  }
}

template <int Bits>
void quantize_groups(const float* input, int64_t k_groups, float* left) {
  constexpr int count = group_size / lane_count;
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  for (int64_t group = 0; group < 2 * k_groups; ++group, input += group_size, left += prepared_words) {
    Floats x[count], largest = {}, total = {};
    KILN_UNROLL for (int i = 0; i < count; ++i) {
      x[i] = butterflies<1>(load<lane_count>(input + i * lane_count) * (1.0f / group_size));
    }
    KILN_UNROLL for (int distance = 1; distance < count; distance *= 2) {
      KILN_UNROLL for (int i = 0; i < count; ++i) {
        if (const Floats a = x[i], b = x[i | distance]; !(i & distance)) x[i] = a + b, x[i | distance] = a - b;
      }
    }
    // The rotation has spread any NaN to all 32 values, so it reaches the step.
    KILN_UNROLL for (int i = 0; i < count; ++i) largest = larger(largest, (Floats)((Words)x[i] & 0x7fffffff));
    const float top = detail::fold(largest, larger), step = top == 0 ? 1 : larger(0x1p-136f, top / 127);
    KILN_UNROLL for (int i = 0; i < count; ++i) {
      const Floats levels = (x[i] / step + 0x1.8p23f) - 0x1.8p23f;  // Rounds to the nearest.
      store(reinterpret_cast<int8_t*>(left) + i * lane_count, cast<int8_t>(levels));
      total += levels;
    }
    left[sum_word] = detail::fold(total, [](auto a, auto b) { return a + b; }) * (-float(1 << Bits) / 256);
    left[step_word] = step;
  }
}

// Multiplies nibbles by bytes. Eight such pairs of products still fit 16 bits, and bytes of weights are two nibbles.
struct NibbleDots {
  static constexpr bool takes_bytes = false;
  static constexpr int shift = 0;

  static KILN_INLINE Words add(Words sum, Words nibbles, Words bytes) {
#if defined(KILN_AVX)
    Shorts pairs;
    asm("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(nibbles), "v"(bytes));
#else
    const Shorts pairs = first_unsigned(nibbles) * first_signed(bytes) + second_unsigned(nibbles) * second_signed(bytes);
#endif
    return in_order((Words)((Shorts)sum + pairs));
  }

  template <int Factor>
  static KILN_INLINE Words total(Words sum) {
#if defined(KILN_AVX)
    return multiply_pairs((Shorts)sum, Shorts{} + int16_t(Factor));
#else
    return multiply_pairs((Shorts)sum, Shorts{} + 1) * Factor;
#endif
  }

  static KILN_INLINE Words whole(Words bytes) { return bytes; }
};

#if defined(KILN_BYTE_DOT_PRODUCTS)
struct ByteDots {
  static constexpr bool takes_bytes = true;
  static constexpr int shift = unsigned_shift;

  static KILN_INLINE Words add(Words sum, Words levels, Words bytes) { return dot_bytes(sum, levels, bytes); }
  template <int Factor>
  static KILN_INLINE Words total(Words sum) { return sum * Factor; }
  static KILN_INLINE Words whole(Words bytes) { return shifted_bytes(bytes); }
};
#endif

template <int Bits, class Dots>
struct Grouped {
  static constexpr bool splits_bytes = Bits == 8 && !Dots::takes_bytes;
  static constexpr int sums_a_row = 1 + splits_bytes;
  static constexpr int input_words = 2 * group_size, left_words = 2 * prepared_words, groups_a_step = 1, widened_rows = 0;
  static constexpr int group_bytes = (1 + 2 * Bits) * line_bytes, column_bytes = 4;
  static constexpr int widest = splits_bytes && register_count == 16 ? 1 : panel_vectors;
  static constexpr decltype(Microkernel::prepare) prepare = quantize_groups<Bits>;
  static constexpr decltype(Microkernel::widen) widen = nullptr;

  // The integer sums stay in registers. The float ones, which are touched once a group, need not.
  static constexpr int height(int vectors) {
    return lesser((register_count - 3 - 2 * vectors) / (vectors * sums_a_row), 6);
  }

  template <int Rows, int Vectors>
  static KILN_NOINLINE void tile(const View<float>& left, const char* const* columns, const Sums& sums,
                                 Prefetcher& upcoming) {
    const float* rows[Rows];
    const char* weights[Vectors];
    Floats totals[Rows][Vectors] = {};
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = columns[v];
    KILN_UNROLL for (int r = 0; r < Rows; ++r) keep_in_register(rows[r] = left.data + r * left.row_stride);
    for (int64_t k = 0, offset = 0; k < left.columns; offset += group_bytes) {
      upcoming.step();
      stream_weights<Rows, line_bytes>(weights, offset);
      KILN_UNROLL for (int half = 0; half < 2; ++half, keep_in_register(k += prepared_words)) {
        Words dots[Rows][Vectors][sums_a_row] = {};
        KILN_UNROLL for (int word = 0; word < Bits; ++word) {
          add_word(dots, rows, k, word, weights, offset + (1 + half * Bits + word) * line_bytes);
        }
        KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
          const Words header = load<lane_count>((const int32_t*)(weights[v] + offset)) >> 16 * half;
          // Scaled down, so that the sums overflow no sooner than the result does.
          const Floats scale = cast<float>(header & 255) * 0x1p-16f;
          const Floats zero = cast<float>((header >> 8 & 255) - (Bits == 8 ? Dots::shift : 0));
          KILN_UNROLL for (int r = 0; r < Rows; ++r) {
            Words dot = Dots::template total<1>(dots[r][v][0]);
            if constexpr (splits_bytes) dot += Dots::template total<16>(dots[r][v][1]);
            const Floats centred = fma(zero, splat<lane_count>(rows[r][k + sum_word]), cast<float>(dot));
            totals[r][v] = fma(centred * scale, splat<lane_count>(rows[r][k + step_word]), totals[r][v]);
          }
        }
      }
    }
    store_tile<Rows>(totals, sums);
  }

 private:
  // In 4 bits, a word's low nibbles are four weights and its high ones the next four.
  template <int Rows, int Vectors>
  static KILN_INLINE void add_word(Words (&dots)[Rows][Vectors][sums_a_row], const float* (&rows)[Rows], int64_t k,
                                   int word, const char* (&weights)[Vectors], int64_t offset) {
    constexpr int parts = Bits == 4 || splits_bytes ? 2 : 1;
    Words levels[Vectors][parts];
    stream_weights<Rows, line_bytes>(weights, offset);  // A whole group's at once would stall the arithmetic.
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Words bytes = load<lane_count>((const int32_t*)(weights[v] + offset));
      levels[v][0] = parts == 1 ? Dots::whole(bytes) : bytes & 0x0f0f0f0f;
      if constexpr (parts == 2) levels[v][1] = (Words)((UnsignedWords)bytes >> 4) & 0x0f0f0f0f;
    }
    KILN_UNROLL for (int r = 0; r < Rows; ++r) {
      KILN_UNROLL for (int part = 0; part < parts; ++part) {
        const Words bytes = splat<lane_count>(load((const int32_t*)rows[r] + k + (Bits == 4 ? 2 * word + part : word)));
        KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
          Words& sum = dots[r][v][part % sums_a_row];
          sum = Dots::add(sum, levels[v][part], bytes);
        }
      }
    }
  }
};

template <int Bits>
const Microkernel& grouped_microkernel() {
#if defined(KILN_BYTE_DOT_PRODUCTS)
  if (dot_products & byte_dot_products) return microkernel<Grouped<Bits, ByteDots>>;
#endif
  return microkernel<Grouped<Bits, NibbleDots>>;
}

}  // namespace kiln
