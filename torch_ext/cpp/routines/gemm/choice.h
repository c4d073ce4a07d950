// Chooses among a format's microkernels: the first that this CPU has the instructions for, and that agrees with the
// portable one on a small product. Some have never run on hardware, and this keeps a fault in them from a user's result.
#pragma once
#include "instructions.h"
#include "packed_gemm.h"

namespace kiln {

inline int extensions = 0;

// Called when the library is loaded, so that one build serves all CPUs of an instruction set.
KILN_EXPORT __attribute__((used)) inline void kiln_use_dot_products(int available) { extensions = available; }

struct Candidate {
  const char* name;
  int needs;
  const Microkernel& kernel;
};

// What the words of a trial may hold. Its floats have so few digits that every order of summing them is exact.
enum class Trial { bytes, bfloat16, groups };

enum Verdict { agrees, lacks_instructions, disagrees };  // As in diagnosis.py.

inline bool agree(const Microkernel& tried, const Microkernel& portable, Trial trial) {
  constexpr int most_rows = 32, columns = 7 * panel_width, pitch = 2 * 64;
  const int groups = trial == Trial::groups ? 2 : 19;
  uint32_t input[most_rows][pitch], weights[2 * 17 * columns], seed = 1;
  float prepared[most_rows][pitch], sums[2][most_rows * columns];
  const auto draw = [&](bool is_float) {
    seed = seed * 1664525 + 1013904223;
    return is_float ? ((seed ^ seed >> 16) & 0x80608060) | 0x3f803f80 : seed ^ seed >> 16;
  };
  for (uint32_t& word : weights) word = draw(trial == Trial::bfloat16);
  for (int row = 0; row < most_rows; ++row) {
    for (uint32_t& word : input[row]) word = draw(trial != Trial::bytes);
    if (portable.prepare) portable.prepare(reinterpret_cast<float*>(input[row]), groups, prepared[row]);
  }
  const float* left = portable.prepare ? prepared[0] : reinterpret_cast<float*>(input[0]);
  for (int rows = 1; rows <= most_rows; rows += rows < 8 ? 1 : 12) {
    for (int side = 0; side < 2; ++side) {
      const Microkernel& kernel = side ? portable : tried;
      Prefetcher nothing;
      for (int pass = 0; pass < 2; ++pass) {
        Tiling(kernel, rows, columns, panel_vectors)
            .multiply({left, rows, groups * kernel.left_words, pitch, 1}, PackedWeights(kernel, weights, groups), 0, 0,
                      groups, {sums[side], columns, pass > 0}, nothing);
      }
      if (kernel.finish) kernel.finish();
    }
    if (__builtin_memcmp(sums[0], sums[1], rows * columns * sizeof(float))) return false;
  }
  return true;
}

// The last candidate is the portable one.
template <int Count>
Verdict judge(const Candidate (&candidates)[Count], Trial trial, int index) {
  if (candidates[index].needs & ~extensions) return lacks_instructions;
  return index == Count - 1 || agree(candidates[index].kernel, candidates[Count - 1].kernel, trial) ? agrees : disagrees;
}

// Threads that come at once all find the same.
template <int Count>
const Microkernel& choose(const Candidate (&candidates)[Count], Trial trial, int& choice) {
  int index = __atomic_load_n(&choice, __ATOMIC_RELAXED);
  if (index < 0) {
    for (index = 0; judge(candidates, trial, index) != agrees;) ++index;
    __atomic_store_n(&choice, index, __ATOMIC_RELAXED);
  }
  return candidates[index].kernel;
}

// Defines a routine, and the function through which `doctor` asks about each candidate. That returns null past the last.
#define KILN_GEMM_OF_CANDIDATES(routine, candidates, trial)                                                  \
  KILN_EXPORT void kiln_##routine(const Team& team, const PackedGemm& problem, const Epilogue& epilogue) { \
    static int choice = -1;                                                                                \
    run_packed_gemm(choose(candidates, trial, choice), team, problem, epilogue);                           \
  }                                                                                                        \
  KILN_EXPORT const char* kiln_judge_##routine(int index, int* verdict) {                                  \
    if (index >= int(sizeof candidates / sizeof(Candidate))) return nullptr;                               \
    return *verdict = judge(candidates, trial, index), candidates[index].name;                             \
  }

}  // namespace kiln
