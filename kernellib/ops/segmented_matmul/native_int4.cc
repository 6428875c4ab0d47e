// The readers of int4 weights.

#include "kernellib/ops/segmented_matmul/native_blocks.h"

#define KL_WEIGHTS Int4Pair
#define KL_KERNELS "kernellib/ops/segmented_matmul/native_scaled.h"
#include "kernellib/backends/native/for_each_isa.h"
