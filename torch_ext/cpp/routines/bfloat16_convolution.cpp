// Products and convolutions of bfloat16, summed in float32.
#include "narrow.h"
#include "packed_product.h"

namespace kiln {

KILN_EXPORT void kiln_bfloat16_convolution(const Team& team, const PackedConvolution& problem, const Epilogue& epilogue) {
#if defined(KILN_AVX512)
  static const bool is_native = has_bfloat16_products();
  if (is_native) return PackedProduct(packed_tiles<InNativeBFloat16>, team, problem, epilogue).run();
#endif
  PackedProduct(packed_tiles<InBFloat16>, team, problem, epilogue).run();
}

}  // namespace kiln
