// Products and convolutions of unsigned bytes by signed ones. The sums are int32, and exact.
#include "narrow.h"
#include "packed_product.h"

namespace kiln {

KILN_EXPORT void kiln_int8_convolution(const Team& team, const PackedConvolution& problem, const Epilogue& epilogue) {
#if defined(KILN_AVX512) || defined(KILN_NEON)
  static const bool is_native = has_byte_products();
  if (is_native) return PackedProduct(packed_tiles<InNativeBytes>, team, problem, epilogue).run();
#endif
  PackedProduct(packed_tiles<InBytes>, team, problem, epilogue).run();
}

}  // namespace kiln
