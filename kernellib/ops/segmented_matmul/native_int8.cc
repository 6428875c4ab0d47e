// The readers of int8 weights.

#include "kernellib/ops/segmented_matmul/native_blocks.h"

#define KL_WEIGHTS int8_t
#define KL_KERNELS "kernellib/ops/segmented_matmul/native_scaled.h"
#include "kernellib/backends/native/for_each_isa.h"
