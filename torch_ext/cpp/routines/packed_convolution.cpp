// Products and convolutions in float32.
#include "packed_product.h"

namespace kiln {

KILN_EXPORT void kiln_packed_convolution(const Team& team, const PackedConvolution& problem, const Epilogue& epilogue) {
  PackedProduct(packed_tiles<InFloat32>, team, problem, epilogue).run();
}

}  // namespace kiln
