// Compiles the header named by KL_KERNELS once for each instruction set, in a namespace of that
// name. KL_DISPATCH then picks one at run time, so one build serves every CPU.
//
// With KL_EMULATE_AVX512, the 64-byte path is built from AVX2 instructions. That tests its logic
// on a CPU that cannot run it.

#include "kernellib/backends/native/runtime.h"

#define KL_PRAGMA(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define KL_BEGIN_TARGET(features) \
  KL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define KL_END_TARGET KL_PRAGMA(clang attribute pop)
#else
#define KL_BEGIN_TARGET(features) KL_PRAGMA(GCC push_options) KL_PRAGMA(GCC target(features))
#define KL_END_TARGET KL_PRAGMA(GCC pop_options)
#endif

#define KL_X86_BITS 0
namespace kernellib::portable {
constexpr int kVectorBytes = 16;
#include "kernellib/backends/native/simd.h"
#include KL_KERNELS
}  // namespace kernellib::portable
#undef KL_X86_BITS

#if defined(__x86_64__)

#define KL_X86_BITS 256
KL_BEGIN_TARGET("avx2,fma,f16c")
namespace kernellib::avx2 {
constexpr int kVectorBytes = 32;
#include "kernellib/backends/native/simd.h"
#include KL_KERNELS
}  // namespace kernellib::avx2
KL_END_TARGET
#undef KL_X86_BITS

#if defined(KL_EMULATE_AVX512)
#define KL_X86_BITS 0
KL_BEGIN_TARGET("avx2,fma,f16c")
#else
#define KL_X86_BITS 512
KL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif
namespace kernellib::avx512 {
constexpr int kVectorBytes = 64;
#include "kernellib/backends/native/simd.h"
#include KL_KERNELS
}  // namespace kernellib::avx512
KL_END_TARGET
#undef KL_X86_BITS

#endif
