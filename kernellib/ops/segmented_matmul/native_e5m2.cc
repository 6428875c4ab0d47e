// The readers of float8_e5m2 weights.

#include "kernellib/ops/segmented_matmul/native_blocks.h"

#define KL_WEIGHTS Float8E5M2
#define KL_KERNELS "kernellib/ops/segmented_matmul/native_scaled.h"
#include "kernellib/backends/native/for_each_isa.h"
