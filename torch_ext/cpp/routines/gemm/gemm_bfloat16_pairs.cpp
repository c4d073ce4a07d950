// Weights and activations in bfloat16, two to a word, summed in float32.
#include "amx_microkernel.h"
#include "choice.h"
#include "mmla_microkernel.h"

namespace kiln {

struct InBFloat16 : InFloat32 {
  static constexpr int weight_copies = 2, other_registers = 3;

  static KILN_INLINE Floats multiply_add(Floats sum, Words left, Words right) {
    sum = fma((Floats)((UnsignedWords)left << 16), (Floats)((UnsignedWords)right << 16), sum);
    return fma((Floats)(left & -65536), (Floats)(right & -65536), sum);
  }
};

#if defined(KILN_BFLOAT16_DOTS)
struct InNativeBFloat16 : InFloat32 {
  static KILN_INLINE Floats multiply_add(Floats sum, Words left, Words right) { return dot_bfloat16(sum, left, right); }
};
#endif

constexpr Candidate bfloat16_candidates[] = {
#if defined(KILN_TILES)
    {"AMX", bfloat16_tiles | bfloat16_dots, amx_microkernel<Broadcast<InNativeBFloat16>, false>},
#elif defined(KILN_MATRICES)
    {"bfmmla", bfloat16_dots, microkernel<Mmla<Broadcast<InNativeBFloat16>>>},
#endif
#if defined(KILN_BFLOAT16_DOTS)
    {KILN_BFLOAT16_DOTS, microkernel<Broadcast<InNativeBFloat16>>},
#endif
    {"portable", 0, microkernel<Broadcast<InBFloat16>>},
};

KILN_GEMM_OF_CANDIDATES(gemm_bfloat16_pairs, bfloat16_candidates, Trial::bfloat16)

}  // namespace kiln
