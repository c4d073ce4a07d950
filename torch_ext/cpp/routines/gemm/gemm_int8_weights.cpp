// Weights in signed bytes, widened as they are read. Activations are float32.
#include "packed_gemm.h"

namespace kiln {

// A K group is four rows of 16 bytes.
struct WithByteWeights : InFloat32 {
  static constexpr int words = 4, column_bytes = 1, other_registers = 2;
  static constexpr int widened_rows = 16;

  // Activations are scaled down, so that the sums overflow no sooner than the result does.
  static void prepare(const float* input, int64_t groups, float* left) {
    for (int64_t i = 0; i < groups * words; i += words) store(left + i, load<words>(input + i) * 0x1p-10f);
  }

  static KILN_INLINE Words weights(const char* group, int word) {
    return (Words)cast<float>(load<lane_count>((const int8_t*)group + word * panel_width));
  }
};

KILN_EXPORT void kiln_gemm_int8_weights(const Team& team, const PackedGemm& problem, const Epilogue& epilogue) {
  run_packed_gemm(microkernel<Broadcast<WithByteWeights>>, team, problem, epilogue);
}

}  // namespace kiln
