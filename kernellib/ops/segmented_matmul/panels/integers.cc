// Compiles the kernels that round lhs to int8, and multiply it by panels in integers.

#include "kernellib/ops/segmented_matmul/panels/product.h"

#define KL_KERNELS "kernellib/ops/segmented_matmul/panels/integers.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {

Kernels IntegerKernels(const Product& p) {
#if defined(__x86_64__)
  // Without VNNI, the 64-byte path would have no dot product of bytes.
  if (UsesVnni()) return avx512::IntegerKernels(p);
  if (CurrentIsa() >= Isa::kAvx2) return avx2::IntegerKernels(p);
#endif
  return portable::IntegerKernels(p);
}

}  // namespace kernellib
