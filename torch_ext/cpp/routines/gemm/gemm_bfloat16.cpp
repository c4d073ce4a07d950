// Weights in bfloat16, widened as they are read. Activations are float32.
#include "packed_gemm.h"

namespace kiln {

// A column's word holds two weights that follow each other in depth.
struct WithBFloat16Weights : InFloat32 {
  static constexpr int words = 2, other_registers = 2, widened_rows = half_widened_rows;

  static KILN_INLINE Words weights(const char* group, int word) {
    const UnsignedWords pairs = load<lane_count>((const uint32_t*)group);
    return (Words)(word ? pairs & 0xffff0000 : pairs << 16);
  }
};

KILN_EXPORT void kiln_gemm_bfloat16(const Team& team, const PackedGemm& problem, const Epilogue& epilogue) {
  run_packed_gemm(microkernel<Broadcast<WithBFloat16Weights>>, team, problem, epilogue);
}

}  // namespace kiln
