// Weights in 6 bits and activations in 8, both in groups of 32.
#include "grouped_microkernel.h"

namespace kiln {

KILN_GEMM_OF_CANDIDATES(gemm_int6, grouped_candidates<6>, Trial::groups)

}  // namespace kiln
