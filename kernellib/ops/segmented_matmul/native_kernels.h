// Computes the Blocks that Plan has made. Each worker takes the next block when it is free, and
// reuses its own scratch for all of them. Included once for each instruction set.
//
// Packing rhs pays only if many rows of lhs then use it. So a block of few rows is streamed
// (native_streamed.h), and any other is packed (native_packed.h). Block::IsStreamed draws the line.

#include "kernellib/ops/segmented_matmul/native_lanes.h"
#include "kernellib/ops/segmented_matmul/native_packing.h"
#include "kernellib/ops/segmented_matmul/native_packed.h"
#include "kernellib/ops/segmented_matmul/native_streamed.h"

// All that depends on the dtype of rhs, so that it is not compiled again for each dtype of lhs.
template <class Lane>
struct Readers {
  Packer<Lane> pack;
  void (*stream)(const Stream<Lane>&, const Weights&);
};

template <class Lanes>
Readers<typename Lanes::Lane> PlainReaders() {
  return {PackPanels<Plain<Lanes>>, StreamWeights<Plain<Lanes>>};
}

template <class Lanes>
Readers<typename Lanes::Lane> ReadersOf(const Weights& rhs) {
  if constexpr (std::is_same_v<typename Lanes::Lane, float>) {
    if (rhs.stored == Stored::kBFloat16) return PlainReaders<Widened<BFloat16>>();
    if (rhs.stored == Stored::kFloat16) return PlainReaders<Widened<Float16>>();
  }
  return PlainReaders<Lanes>();
}

template <class Lanes>
constexpr int64_t RowStride(int64_t depth) {
  return RoundUp(CeilDiv(depth, Lanes::kDepth), 32) + 16;
}

template <class Lanes, class Out>
void MultiplyStreamed(const Block& block, const Layouts& layouts,
                      const typename Lanes::Element* lhs, const Weights& rhs,
                      Readers<typename Lanes::Lane> readers, Out* out, typename Lanes::Lane* rows,
                      Wide<Out>* sums) {
  const Stream<typename Lanes::Lane> stream{
      rows, RowStride<Lanes>(block.k), sums, SumsStride(block.n), block.m, block.k, block.n};
  PackLines<Lanes>(lhs, layouts.lhs.stride, block.m, block.k, rows, stream.row_stride);
  readers.stream(stream, rhs);
  for (int64_t row = 0; row < block.m; ++row) {
    for (int64_t column = 0; column < block.n; column += kLanes<Wide<Out>>) {
      const auto results = LoadFirst(sums + row * stream.sums_stride + column, block.n - column);
      StoreFirst(out + row * layouts.out_stride + column, results, block.n - column);
    }
  }
}

// How many elements of scratch the blocks need.
struct ScratchSizes {
  int64_t rows = 0, panels = 0, sums = 0;

  template <class Lanes>
  void FitStreamed(const Block& block) {
    rows = std::max(rows, block.m * RowStride<Lanes>(block.k));
    sums = std::max(sums, block.m * SumsStride(block.n));
  }

  template <class Lanes, class Out>
  void FitPacked(const Block& block, const Layouts& layouts) {
    using Lane = typename Lanes::Lane;
    rows = std::max(rows, RoundUp(RoundUp(block.m, kTileRows), kTileColumns<Lane>) * kStripStride);
    const int64_t whole = RoundUp(block.n, kTileColumns<Lane>) * PanelDepth<Lane>(block.k);
    panels = std::max(panels, std::min<int64_t>(whole, kPanelsBytes / sizeof(Lane)));
    if (!std::is_same_v<Out, Wide<Out>> && block.k > MostDepth<Lanes>(layouts)) {
      sums = std::max(sums, block.m * SumsStride(block.n));
    }
  }
};

template <class Lanes, class Out>
void MultiplyBlocks(const Threads& threads, int64_t workers, const std::vector<Block>& blocks,
                    const Layouts& layouts, const typename Lanes::Element* lhs, const Weights& rhs,
                    Out* out) {
  using Lane = typename Lanes::Lane;
  using W = Wide<Out>;
  const Readers<Lane> readers = ReadersOf<Lanes>(rhs);
  const auto is_streamed = [&](const Block& block) {
    return block.IsStreamed(layouts, kVectorBytes);
  };
  ScratchSizes most;
  for (const Block& block : blocks) {
    is_streamed(block) ? most.FitStreamed<Lanes>(block)
                       : most.FitPacked<Lanes, Out>(block, layouts);
  }
  std::atomic<size_t> next{0};
  threads.Run(workers, [&](int64_t) {
    const Scratch<Lane> rows(most.rows), panels(most.panels);
    const Scratch<W> sums(most.sums);
    for (size_t index; (index = next++) < blocks.size();) {
      const Block& block = blocks[index];
      Out* to = out + block.out;
      if (block.k == 0) {
        for (int64_t row = 0; row < block.m; ++row) {
          std::memset(to + row * layouts.out_stride, 0, block.n * sizeof(Out));
        }
      } else if (is_streamed(block)) {
        MultiplyStreamed<Lanes>(block, layouts, lhs + block.lhs, rhs.AtOffset(block.rhs), readers,
                                to, rows.data(), sums.data());
      } else {
        MultiplyPacked<Lanes>(block, layouts, lhs + block.lhs, rhs.AtOffset(block.rhs),
                              readers.pack, to, rows.data(), panels.data(), sums.data());
      }
    }
  });
}

template <class T, class Out>
void Multiply(const Threads& threads, int64_t workers, const std::vector<Block>& blocks,
              const Layouts& layouts, const T* lhs, const Weights& rhs, Out* out) {
  if constexpr (kVectorBytes == 64 && std::is_same_v<T, BFloat16>) {
    // Pairing neighbouring rows of rhs breaks its streams, which matters where memory is the limit.
    const auto waits = [&](const Block& block) {
      return block.k == 0 || (block.m <= 3 && block.StreamsLongRuns(layouts));
    };
    const bool all_wait = std::all_of(blocks.begin(), blocks.end(), waits);
    if (CurrentIsa() == Isa::kAvx512Bf16 && rhs.stored == Stored::kAsLhs && !all_wait) {
      return MultiplyBlocks<Paired>(threads, workers, blocks, layouts, lhs, rhs, out);
    }
  }
  MultiplyBlocks<Widened<T>>(threads, workers, blocks, layouts, lhs, rhs, out);
}
