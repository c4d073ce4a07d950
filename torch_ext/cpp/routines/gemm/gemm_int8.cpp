// Unsigned bytes of activations by signed bytes of weights, four to a word. The sums are int32, and exact.
#include "amx_microkernel.h"
#include "choice.h"
#include "dot_products.h"
#include "mmla_microkernel.h"

namespace kiln {

// The bytes are widened first, since vpmaddubsw would saturate at two products of 255 x 127.
struct InBytes : InFloat32 {
  using Sum = int32_t;
  static constexpr int weight_copies = 2, other_registers = lane_count >= 8 ? 4 : 6;

  static KILN_INLINE Words multiply_add(Words sum, Words left, Words right) {
    sum = in_order(sum + multiply_pairs(first_unsigned(left), first_signed(right)));
    return sum + multiply_pairs(second_unsigned(left), second_signed(right));
  }
};

#if defined(KILN_BYTE_DOTS)
struct InNativeBytes : InFloat32 {
  using Sum = int32_t;
  static constexpr bool has_offset = unsigned_shift != 0;
  static constexpr int other_registers = has_offset ? 3 : 1;

  static KILN_INLINE Words multiply_add(Words sum, Words left, Words right) {
    return dot_bytes(sum, shifted_bytes(left), right);
  }
};
#endif

constexpr Candidate byte_candidates[] = {
#if defined(KILN_TILES)
    {"AMX", byte_tiles | byte_dots, amx_microkernel<Broadcast<InNativeBytes>, true>},
#elif defined(KILN_MATRICES)
    {"i8mm", byte_matrices | byte_dots, microkernel<Mmla<Broadcast<InNativeBytes>>>},
#endif
#if defined(KILN_BYTE_DOTS)
    {KILN_BYTE_DOTS, microkernel<Broadcast<InNativeBytes>>},
#endif
    {"portable", 0, microkernel<Broadcast<InBytes>>},
};

KILN_GEMM_OF_CANDIDATES(gemm_int8, byte_candidates, Trial::bytes)

}  // namespace kiln
