// Weights in 6 bits and activations in 8, both in groups of 32.
#include "grouped_microkernel.h"
#include "packed_gemm.h"

namespace kiln {

KILN_EXPORT void kiln_gemm_int6(const Team& team, const PackedGemm& problem, const Epilogue& epilogue) {
  run_packed_gemm(grouped_microkernel<6>(), team, problem, epilogue);
}

}  // namespace kiln
