// Compiles the kernels that multiply panels in float32.

#include "kernellib/ops/segmented_matmul/panels/product.h"

#define KL_KERNELS "kernellib/ops/segmented_matmul/panels/floats.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {

Kernels FloatKernels(const Product& p) { return KL_DISPATCH(FloatKernels(p)); }

}  // namespace kernellib
