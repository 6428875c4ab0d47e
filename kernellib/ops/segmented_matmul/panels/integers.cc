// Compiles the kernels that round lhs to int8, and multiply it by panels in integers.

#include "kernellib/ops/segmented_matmul/panels/product.h"

#define KL_KERNELS "kernellib/ops/segmented_matmul/panels/integers.h"
#include "kernellib/backends/native/for_each_isa.h"

#if defined(__aarch64__)
#define KL_X86_BITS 0
// What lets the assembler take the instruction, where the build's target lacks it.
#if defined(__ARM_FEATURE_DOTPROD)
#define KL_NEON_DOT ""
#else
#define KL_NEON_DOT ".arch armv8.2-a+dotprod\n"
#endif
namespace kernellib::neon_dot {
constexpr int kVectorBytes = 16;
#include "kernellib/backends/native/simd.h"
#include KL_KERNELS
}  // namespace kernellib::neon_dot
#endif

namespace kernellib {

Kernels IntegerKernels(const Product& p) {
#if defined(__x86_64__)
  // Without VNNI, the 64-byte path would have no dot product of bytes.
  if (UsesVnni()) return avx512::IntegerKernels(p);
  if (CurrentIsa() >= Isa::kAvx2) return avx2::IntegerKernels(p);
#elif defined(__aarch64__)
  if (CurrentIsa() == Isa::kNeonDot) return neon_dot::IntegerKernels(p);
#endif
  return portable::IntegerKernels(p);
}

}  // namespace kernellib
