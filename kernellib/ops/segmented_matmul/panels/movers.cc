// Compiles the functions that stage weights and scales, and that store results.

#include "kernellib/ops/segmented_matmul/panels/product.h"

#define KL_KERNELS "kernellib/ops/segmented_matmul/panels/movers.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {

Movers MoversFor(const Product& p) { return KL_DISPATCH(MoversFor(p)); }

}  // namespace kernellib
