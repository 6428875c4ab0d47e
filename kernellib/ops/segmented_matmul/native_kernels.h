// Included once for each instruction set. A strip of lhs stays in the L1 cache while panels of rhs
// stream from L2 past it, and a tile of the output is summed in registers.

// Two vectors of sums for each row, within 16 or 32 registers.
constexpr int kTileRows = kVectorBytes == 64 ? 12 : 6;
template <class W>
constexpr int64_t kTileColumns = 2 * kLanes<W>;

constexpr int64_t kMostDepth = 512;
// The padding keeps a strip's rows out of each other's cache sets.
constexpr int64_t kStripStride = kMostDepth + 16;
constexpr int64_t kPanelsBytes = 256 << 10;

// Where a tile's sums come from and go to. Rows and columns may be more than a tile's.
template <class W, class Out>
struct TileOutput {
  const W* partial;  // Null in the first step of depth.
  int64_t partial_stride;
  Out* out;
  int64_t out_stride, rows, columns;
};

// The rows of lhs that are packed next. Fetching a few lines with each tile hides the wait.
struct NextRows {
  const char* row = nullptr;
  int64_t stride = 0, rows = 0, bytes = 0, offset = 0;

  KL_INLINE void FetchSome() {
    for (int line = 0; line < 4 * kTileRows && rows > 0; ++line) {
      __builtin_prefetch(row + offset, 0, 2);
      if ((offset += 64) < bytes) continue;
      offset = 0;
      if (--rows > 0) row += stride;
    }
  }
};

template <int kRows, class W, class Out>
KL_INLINE void MultiplyTile(const W* strip, const W* panel, int64_t depth,
                            const TileOutput<W, Out>& to, int64_t column) {
  Vec<W> left[kRows] = {}, right[kRows] = {};
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
    __builtin_prefetch(to.out + (row < to.rows ? row : 0) * to.out_stride + column + kLanes<W>, 1);
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, panel += kTileColumns<W>) {
    const Vec<W> b0 = Load(panel), b1 = Load(panel + kLanes<W>);
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      const Vec<W> a = Splat(strip[row * kStripStride + k]);
      left[row] += a * b0;
      right[row] += a * b1;
    }
  }
  const int64_t columns = to.columns - column;
  if (to.rows >= kRows && columns >= kTileColumns<W>) {
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      if (to.partial) {
        left[row] += Load(to.partial + row * to.partial_stride + column);
        right[row] += Load(to.partial + row * to.partial_stride + column + kLanes<W>);
      }
      Store(to.out + row * to.out_stride + column, left[row]);
      Store(to.out + row * to.out_stride + column + kLanes<W>, right[row]);
    }
    return;
  }
  Vec<W> edge[kRows][2];
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) edge[row][0] = left[row], edge[row][1] = right[row];
  for (int64_t row = 0; row < std::min<int64_t>(kRows, to.rows); ++row) {
    for (int64_t half = 0; half < 2 && half * kLanes<W> < columns; ++half) {
      const int64_t at = column + half * kLanes<W>, count = to.columns - at;
      Vec<W> sums = edge[row][half];
      if (to.partial) sums += LoadFirst(to.partial + row * to.partial_stride + at, count);
      StoreFirst(to.out + row * to.out_stride + at, sums, count);
    }
  }
}

template <int kRows, class W, class Out>
__attribute__((noinline)) void MultiplyStripOf(const W* strip, const W* panels, int64_t depth,
                                               const TileOutput<W, Out> to, NextRows& next) {
  for (int64_t column = 0; column < to.columns; column += kTileColumns<W>) {
    next.FetchSome();
    MultiplyTile<kRows>(strip, panels + column * depth, depth, to, column);
  }
}

template <class W, class Out>
void MultiplyStrip(const W* strip, const W* panels, int64_t depth, const TileOutput<W, Out>& to,
                   NextRows& next) {
  constexpr int kThird = kTileRows / 3;
  if (to.rows <= kThird) return MultiplyStripOf<kThird>(strip, panels, depth, to, next);
  if (to.rows <= 2 * kThird) return MultiplyStripOf<2 * kThird>(strip, panels, depth, to, next);
  MultiplyStripOf<kTileRows>(strip, panels, depth, to, next);
}

template <class T, class W>
void PackStrip(const T* lhs, int64_t stride, int64_t rows, int64_t depth, W* strip) {
  for (int64_t row = 0; row < kTileRows; ++row, strip += kStripStride) {
    for (int64_t k = 0; k < depth; k += kLanes<W>) {
      Store(strip + k, row < rows ? LoadFirst(lhs + row * stride + k, depth - k) : Vec<W>{});
    }
  }
}

template <class T, class W>
void PackPanels(const T* rhs, int64_t stride, int64_t depth, int64_t columns, W* panels) {
  // A few rows at a time: reads stay sequential, and each panel gets whole cache lines in a run.
  constexpr int64_t kGroup = 8;
  for (int64_t first = 0; first < depth; first += kGroup) {
    const int64_t last = std::min(first + kGroup, depth);
    for (int64_t column = 0; column < columns; column += kTileColumns<W>) {
      const int64_t count = columns - column;
      for (int64_t k = first; k < last; ++k) {
        const T* from = rhs + k * stride + column;
        W* to = panels + column * depth + k * kTileColumns<W>;
        if (k + kGroup < depth) __builtin_prefetch(from + kGroup * stride);
        Store(to, LoadFirst(from, count));
        Store(to + kLanes<W>,
              count > kLanes<W> ? LoadFirst(from + kLanes<W>, count - kLanes<W>) : Vec<W>{});
      }
    }
  }
}

// One thread's scratch memory, sized for the largest of the blocks.
template <class W>
struct Workspace {
  Scratch<W> strips, panels, sums;
};

template <class T, class Out, class W>
void MultiplyBlock(const Block& block, Strides strides, const T* lhs, const T* rhs, Out* out,
                   const Workspace<W>& space) {
  lhs += block.lhs, rhs += block.rhs, out += block.out;
  for (int64_t row = 0; block.k == 0 && row < block.m; ++row) {
    std::memset(out + row * strides.rhs, 0, block.n * sizeof(Out));
  }
  // Sums that are not final stay wide: in the output itself if that is wide enough.
  W* sums = space.sums.data();
  int64_t sums_stride = block.n;
  if constexpr (std::is_same_v<Out, W>) sums = out, sums_stride = strides.rhs;

  const int64_t steps = CeilDiv(block.k, kMostDepth);
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t k = PartStart(block.k, steps, step);
    const int64_t depth = PartStart(block.k, steps, step + 1) - k;
    const int64_t fitting = kPanelsBytes / (depth * sizeof(W) * kTileColumns<W>)*kTileColumns<W>;
    const int64_t width = RoundUp(CeilDiv(block.n, CeilDiv(block.n, fitting)), kTileColumns<W>);
    for (int64_t column = 0; column < block.n; column += width) {
      const int64_t columns = std::min(width, block.n - column);
      PackPanels(rhs + k * strides.rhs + column, strides.rhs, depth, columns, space.panels.data());
      for (int64_t row = 0; row < block.m; row += kTileRows) {
        const int64_t rows = block.m - row;
        // A strip that is needed only once reuses memory that is already in the cache.
        W* strip = space.strips.data() + (width < block.n ? row * kStripStride : 0);
        if (column == 0) PackStrip(lhs + row * strides.lhs + k, strides.lhs, rows, depth, strip);
        NextRows next;
        if (column == 0 && rows > kTileRows) {
          constexpr int64_t kSize = sizeof(T);
          next = {reinterpret_cast<const char*>(lhs + (row + kTileRows) * strides.lhs + k),
                  strides.lhs * kSize, std::min<int64_t>(kTileRows, rows - kTileRows),
                  depth * kSize};
        }
        W* tile_sums = steps > 1 ? sums + row * sums_stride + column : nullptr;
        const W* partial = step > 0 ? tile_sums : nullptr;
        if (step + 1 < steps) {
          MultiplyStrip<W, W>(strip, space.panels.data(), depth,
                              {partial, sums_stride, tile_sums, sums_stride, rows, columns}, next);
        } else {
          Out* to = out + row * strides.rhs + column;
          MultiplyStrip<W, Out>(strip, space.panels.data(), depth,
                                {partial, sums_stride, to, strides.rhs, rows, columns}, next);
        }
      }
    }
  }
}

template <class T, class Out>
void Multiply(const Threads& threads, int64_t workers, const std::vector<Block>& blocks,
              Strides strides, const T* lhs, const T* rhs, Out* out) {
  using W = Wide<T>;
  int64_t strips = 0, panels = 0, sums = 0;
  for (const Block& block : blocks) {
    strips = std::max(strips, RoundUp(block.m, kTileRows) * kStripStride);
    panels = std::max(panels, RoundUp(block.n, kTileColumns<W>) * block.k);
    if (!std::is_same_v<Out, W> && block.k > kMostDepth) sums = std::max(sums, block.m * block.n);
  }
  panels = std::min<int64_t>(panels, kPanelsBytes / sizeof(W));
  std::atomic<size_t> next{0};
  threads.Run(workers, [&](int64_t) {
    const Workspace<W> space{Scratch<W>(strips), Scratch<W>(panels), Scratch<W>(sums)};
    for (size_t index; (index = next++) < blocks.size();) {
      MultiplyBlock(blocks[index], strides, lhs, rhs, out, space);
    }
  });
}
