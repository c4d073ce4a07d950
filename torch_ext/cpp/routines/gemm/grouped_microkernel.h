// The microkernel of weights that are quantized in groups of 32, to 4, 6 or 8 bits. weights/groups.py has the scheme.
//
// A K group is two such groups. Each column has one word with their scales and zero points, and then the levels.
// Activations are rotated and quantized to bytes, 32 at a time, so that a group's sum is a dot product of integers.
#pragma once
#include "choice.h"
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
    return butterflies<2 * Distance>(fma(x, signs, partner));
  }
}

constexpr int group_vectors = group_size / lane_count;

KILN_INLINE void rotate_group(const float* input, Floats (&x)[group_vectors]) {
  KILN_UNROLL for (int i = 0; i < group_vectors; ++i) {
    x[i] = butterflies<1>(load<lane_count>(input + i * lane_count) * (1.0f / group_size));
  }
  KILN_UNROLL for (int distance = 1; distance < group_vectors; distance *= 2) {
    KILN_UNROLL for (int i = 0; i < group_vectors; ++i) {
      if (const Floats a = x[i], b = x[i | distance]; !(i & distance)) x[i] = a + b, x[i | distance] = a - b;
    }
  }
}

// Lane i of the result is all lanes of vector i, combined.
template <class Combine>
KILN_INLINE Floats fold_each(Floats (&vectors)[lane_count], Combine combine) {
  transpose(vectors);
  KILN_UNROLL for (int i = 1; i < lane_count; ++i) vectors[0] = combine(vectors[0], vectors[i]);
  return vectors[0];
}

// As many groups go together as a vector has lanes. One alone would wait for its reductions and its division.
template <int Bits>
void quantize_groups(const float* input, int64_t k_groups, float* left) {
  const auto larger = [](Floats a, Floats b) { return a > b ? a : b; };
  for (int64_t rest = 2 * k_groups; rest > 0; rest -= lane_count) {
    const int count = lesser(rest, lane_count);
    Floats rotated[lane_count][group_vectors], largest[lane_count] = {}, totals[lane_count] = {};
    for (int group = 0; group < count; ++group, input += group_size) {
      Floats x[group_vectors], found = {};
      rotate_group(input, x);
      // The rotation has spread any NaN to all 32 values, so it reaches the step.
      KILN_UNROLL for (int i = 0; i < group_vectors; ++i) {
        rotated[group][i] = x[i], found = larger(found, (Floats)((Words)x[i] & 0x7fffffff));
      }
      largest[group] = found;
    }
    const Floats tops = fold_each(largest, larger);
    const Floats steps = select(tops == 0, Floats{} + 1, larger(Floats{} + 0x1p-136f, tops / 127));
    for (int group = 0; group < count; ++group) {
      Floats total = {};
      KILN_UNROLL for (int i = 0; i < group_vectors; ++i) {
        const Floats levels = (rotated[group][i] / steps[group] + 0x1.8p23f) - 0x1.8p23f;  // Rounds to the nearest.
        store(reinterpret_cast<int8_t*>(left + group * prepared_words) + i * lane_count, cast<int8_t>(levels));
        total += levels;
      }
      totals[group] = total;
    }
    const Floats sums = fold_each(totals, [](Floats a, Floats b) { return a + b; }) * (-float(1 << Bits) / 256);
    for (int group = 0; group < count; ++group, left += prepared_words) {
      left[sum_word] = sums[group], left[step_word] = steps[group];
    }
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

#if defined(KILN_BYTE_DOTS)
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
  template <int Rows>
  static constexpr int distance = streaming_distance * (Bits == 4 && Rows > 1 ? 2 : 1);  // Measured on Zen 3.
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
    constexpr int together = lesser(Vectors, panel_vectors);  // One row has more vectors than fit the registers.
    const float* rows[Rows];
    const char* weights[Vectors / together][together];
    Floats totals[Rows][Vectors] = {};
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) weights[v / together][v % together] = columns[v];
    KILN_UNROLL for (int r = 0; r < Rows; ++r) keep_in_register(rows[r] = left.data + r * left.row_stride);
    for (int64_t k = 0, offset = 0; k < left.columns; offset += group_bytes, keep_in_register(k += left_words)) {
      upcoming.step();
      KILN_UNROLL for (int v = 0; v < Vectors; v += together) {
        add_group(totals, v, rows, k, weights[v / together], offset);
        if constexpr (Vectors > together) asm("" : : : "memory");  // Loading the row again spares registers.
      }
    }
    store_tile<Rows>(totals, sums);
  }

 private:
  template <int Rows, int AllVectors, int Vectors>
  static KILN_INLINE void add_group(Floats (&totals)[Rows][AllVectors], int first, const float* (&rows)[Rows], int64_t k,
                                    const char* (&weights)[Vectors], int64_t offset) {
    stream_weights<Rows, line_bytes, distance<Rows>>(weights, offset);
    KILN_UNROLL for (int half = 0; half < 2; ++half, k += prepared_words) {
      Words dots[Rows][Vectors][sums_a_row] = {};
      KILN_UNROLL for (int word = 0; word < Bits; word += Bits == 6 ? 3 : 1) {
        const int64_t at = offset + (1 + half * Bits + word) * line_bytes;
        if constexpr (Bits == 6) {
          add_three_words(dots, rows, k + word / 3 * 4, weights, at);
        } else {
          add_word(dots, rows, k, word, weights, at);
        }
      }
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Words header = load<lane_count>((const int32_t*)(weights[v] + offset)) >> 16 * half;
        // Scaled down, so that the sums overflow no sooner than the result does.
        const Floats scale = cast<float>(header & 255) * 0x1p-16f;
        const Floats zero = cast<float>((header >> 8 & 255) - (Bits == 8 ? Dots::shift : 0));
        KILN_UNROLL for (int r = 0; r < Rows; ++r) {
          Words dot = Bits == 6 ? dots[r][v][0] : Dots::template total<1>(dots[r][v][0]);
          if constexpr (splits_bytes) dot += Dots::template total<16>(dots[r][v][1]);
          const Floats centred = fma(zero, splat<lane_count>(rows[r][k + sum_word]), cast<float>(dot));
          Floats& total = totals[r][first + v];
          total = fma(centred * scale, splat<lane_count>(rows[r][k + step_word]), total);
        }
      }
    }
  }

  // In 6 bits, three words hold twelve weights in their bytes' low bits, and the next four in what is left.
  // Only two pairs of such products fit 16 bits.
  template <int Rows, int Vectors>
  static KILN_INLINE void add_three_words(Words (&dots)[Rows][Vectors][sums_a_row], const float* (&rows)[Rows], int64_t k,
                                          const char* (&weights)[Vectors], int64_t offset) {
    stream_weights<Rows, 3 * line_bytes>(weights, offset);
    KILN_UNROLL for (int pair = 0; pair < 2; ++pair) {
      Words levels[Vectors][2];
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
        const auto word = [&](int n) { return load<lane_count>((const uint32_t*)(weights[v] + offset + n * line_bytes)); };
        const auto rest = [&] { return (word(0) >> 6 & 0x03030303) | (word(1) >> 4 & 0x0c0c0c0c) | (word(2) >> 2 & 0x30303030); };
        levels[v][0] = (Words)(word(2 * pair) & 0x3f3f3f3f), levels[v][1] = (Words)(pair ? rest() : word(1) & 0x3f3f3f3f);
      }
      KILN_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto bytes = [&](int n) { return splat<lane_count>(load((const int32_t*)rows[r] + k + 2 * pair + n)); };
        KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
          const Words sum = Dots::add(Dots::add(Words{}, levels[v][0], bytes(0)), levels[v][1], bytes(1));
          dots[r][v][0] = in_order(dots[r][v][0] + Dots::template total<1>(sum));
        }
      }
    }
  }

  // In 4 bits, a word's low nibbles are four weights and its high ones the next four.
  template <int Rows, int Vectors>
  static KILN_INLINE void add_word(Words (&dots)[Rows][Vectors][sums_a_row], const float* (&rows)[Rows], int64_t k,
                                   int word, const char* (&weights)[Vectors], int64_t offset) {
    constexpr int parts = Bits == 4 || splits_bytes ? 2 : 1;
    Words levels[Vectors][parts];
    stream_weights<Rows, line_bytes, distance<Rows>>(weights, offset);  // A whole group's at once would stall arithmetic.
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
constexpr Candidate grouped_candidates[] = {
#if defined(KILN_BYTE_DOTS)
    {KILN_BYTE_DOTS, microkernel<Grouped<Bits, ByteDots>>},
#endif
    {"portable", 0, microkernel<Grouped<Bits, NibbleDots>>},
};

}  // namespace kiln
