// Products and convolutions of floats by signed bytes.
#include "narrow.h"
#include "packed_product.h"

namespace kiln {

KILN_EXPORT void kiln_int8_weights(const Team& team, const PackedConvolution& problem, const Epilogue& epilogue) {
  PackedProduct(packed_tiles<WithByteWeights>, team, problem, epilogue).run();
}

}  // namespace kiln
