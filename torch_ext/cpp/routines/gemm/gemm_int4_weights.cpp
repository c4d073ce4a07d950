// Weights in 4 bits as other libraries quantize them, widened as they are read. Activations are float32.
#include "packed_gemm.h"

namespace kiln {

// A K group is 32 weights. Each column has a float for their scale, one for their offset, and four words of nibbles.
struct WithNibbleWeights : InFloat32 {
  static constexpr int words = 32, group_bytes = 6 * line_bytes, other_registers = 4;
  static constexpr int widened_rows = 16;

  static KILN_INLINE Words weights(const char* group, int word) {
    const auto row = [&](int number) { return load<lane_count>((const int32_t*)group + number * panel_width); };
    const Words levels = row(2 + word / 8) >> (word % 4 * 8 + word / 4 % 2 * 4) & 15;
    return (Words)fma(cast<float>(levels), (Floats)row(0), (Floats)row(1));
  }
};

KILN_EXPORT void kiln_gemm_int4_weights(const Team& team, const PackedGemm& problem, const Epilogue& epilogue) {
  run_packed_gemm(microkernel<Broadcast<WithNibbleWeights>>, team, problem, epilogue);
}

}  // namespace kiln
