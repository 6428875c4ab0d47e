// Compiles the functions that stage weights and scales, and that store results.

#include "kernellib/ops/segmented_matmul/panels/product.h"

#define KL_KERNELS "kernellib/ops/segmented_matmul/panels/movers.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {

Movers MoversFor(const Product& p) {
  Movers movers = KL_DISPATCH(MoversFor(p));
#if defined(__x86_64__)
  // A transpose of sixteen lines at once waits longer for memory than one of eight.
  if (CurrentIsa() > Isa::kAvx2 && p.arrangement == Arrangement::kColumnsFirst)
    movers.stage_words = avx2::StageColumnsFirst;
#endif
  return movers;
}

}  // namespace kernellib
