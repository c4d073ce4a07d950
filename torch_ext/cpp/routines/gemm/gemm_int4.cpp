// Weights in 4 bits and activations in 8, both in groups of 32.
#include "grouped_microkernel.h"

namespace kiln {

KILN_GEMM_OF_CANDIDATES(gemm_int4, grouped_candidates<4>, Trial::groups)

}  // namespace kiln
