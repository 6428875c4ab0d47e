// The functions that read rhs, by its dtype. Included once for each instruction set.

#include "kernellib/ops/segmented_matmul/native_lanes.h"
#include "kernellib/ops/segmented_matmul/native_weights.h"
#include "kernellib/ops/segmented_matmul/native_packing.h"
#include "kernellib/ops/segmented_matmul/native_packed.h"
#include "kernellib/ops/segmented_matmul/native_streamed.h"

// All that depends on the dtype of rhs, so that it is not compiled again for each dtype of lhs.
template <class Lane>
struct Readers {
  Packer<Lane> pack;
  void (*stream)(const Stream<Lane>&, const Weights&);
};

// Each type of quantised weights is slow to compile, and so has a source of its own.
template <class Q>
Readers<float> ScaledReaders(const Weights& rhs);
