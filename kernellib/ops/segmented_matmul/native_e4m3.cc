// The readers of float8_e4m3fn weights.

#include "kernellib/ops/segmented_matmul/native_blocks.h"

#define KL_WEIGHTS Float8E4M3
#define KL_KERNELS "kernellib/ops/segmented_matmul/native_scaled.h"
#include "kernellib/backends/native/for_each_isa.h"
