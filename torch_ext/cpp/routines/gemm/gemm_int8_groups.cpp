// Weights and activations in 8 bits, both in groups of 32.
#include "grouped_microkernel.h"

namespace kiln {

KILN_GEMM_OF_CANDIDATES(gemm_int8_groups, grouped_candidates<8>, Trial::groups)

}  // namespace kiln
