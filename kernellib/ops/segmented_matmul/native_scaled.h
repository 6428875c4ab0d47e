// Compiles the readers of the quantised type KL_WEIGHTS. Included once for each instruction set.

#include "kernellib/ops/segmented_matmul/native_readers.h"

template <class Q>
Readers<float> ScaledReaders(const Weights& rhs) {
  using Contiguous = Scaled<Q, Spread::kContiguous>;
  using One = Scaled<Q, Spread::kOne>;
  Readers<float> readers{PackPanels<Scaled<Q, Spread::kScattered>>, nullptr};
  // Where they cut the lines, as in a gradient, the scales go on the weights.
  if (SpreadOf(rhs.scales) == Spread::kContiguous) {
    readers.pack = PackPanels<Contiguous>;
    readers.stream = [](auto& stream, auto& rhs) { StreamColumns(stream, Contiguous::Of(rhs)); };
  } else if (SpreadOf(rhs.scales) == Spread::kOne) {
    readers.pack = PackPanels<One>;
    readers.stream = [](auto& stream, auto& rhs) { StreamRows(stream, One::Of(rhs)); };
  }
  const bool cut_the_depth = rhs.scales.blocks_cut_rows != rhs.layout.lines_are_contiguous;
  if (cut_the_depth) readers.stream = StreamWeights<Unscaled<Q>>;
  return readers;
}

template Readers<float> ScaledReaders<KL_WEIGHTS>(const Weights&);
