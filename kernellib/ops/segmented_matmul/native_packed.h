// Multiplies a block of many rows, from the strips and panels of native_packing.h. Included once
// for each instruction set.
//
// The loops, outermost first, take a step of depth, as many panels of rhs as fit kPanelsBytes, a
// strip of lhs, and one panel. So the strip stays in the L1 cache while the panels stream from L2
// past it, and a tile of the output is summed in registers. Between steps of depth the sums stay
// wide, so a narrow output is rounded once.

// Where a tile's sums come from and go to. Rows and columns may be more than a tile's.
template <class W, class Out>
struct TileOutput {
  const W* partial;  // Null in the first step of depth.
  int64_t partial_stride;
  Out* out;
  int64_t out_stride, rows, columns;
};

// The memory that is packed next, spread over `fetches` calls of FetchSome.
inline Upcoming ToBePacked(const void* from, int64_t element_bytes, Layout layout, int64_t lines,
                           int64_t depth, int64_t fetches) {
  if (!layout.lines_are_contiguous) std::swap(lines, depth);
  Upcoming upcoming{static_cast<const char*>(from), layout.stride * element_bytes, lines,
                    depth * element_bytes};
  upcoming.lines_at_once = std::min<int64_t>(CeilDiv(upcoming.Lines(), fetches), 32);
  return upcoming;
}

constexpr int64_t kDepthOfAFetch = 8;
// With AVX2's small tile the loop's own instructions show, most of all on a shared core.
constexpr bool kIsUnrolled = kVectorBytes == 32;

template <int kRows, class Lane, class W, class Out>
KL_INLINE void MultiplyTile(const Lane* strip, const Lane* panel, int64_t depth,
                            const TileOutput<W, Out>& to, int64_t column, Upcoming& next) {
  Vec<W> left[kRows] = {}, right[kRows] = {};
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
    __builtin_prefetch(to.out + (row < to.rows ? row : 0) * to.out_stride + column + kLanes<W>, 1);
  }
  const auto add = [&](int64_t k) __attribute__((always_inline)) {
    const auto b0 = LoadBytes<Vec<Lane>>(panel), b1 = LoadBytes<Vec<Lane>>(panel + kLanes<Lane>);
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      const Vec<Lane> a = Splat(strip[row * kStripStride + k]);
      AddProducts(left[row], a, b0);
      AddProducts(right[row], a, b1);
    }
    panel += kTileColumns<Lane>;
  };
  int64_t k = 0;
  for (; kIsUnrolled && k + kDepthOfAFetch <= depth; k += kDepthOfAFetch) {
    next.FetchSome();
#pragma GCC unroll 8
    for (int i = 0; i < kDepthOfAFetch; ++i) add(k + i);
  }
  while (k < depth) {
    next.FetchSome();
    for (const int64_t end = std::min(k + kDepthOfAFetch, depth); k < end; ++k) add(k);
  }
  const int64_t columns = to.columns - column;
  if (to.rows >= kRows && columns >= kTileColumns<W>) {
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      if (to.partial) {
        left[row] += Load(to.partial + row * to.partial_stride + column);
        right[row] += Load(to.partial + row * to.partial_stride + column + kLanes<W>);
      }
      StoreSums<Lane>(to.out + row * to.out_stride + column, left[row], right[row]);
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

template <int kRows, class Lane, class W, class Out>
__attribute__((noinline)) void MultiplyStripOf(const Lane* strip, const Lane* panels, int64_t depth,
                                               const TileOutput<W, Out> to, Upcoming& upcoming,
                                               Upcoming& rows) {
  Upcoming next = upcoming;
  for (int64_t column = 0; column < to.columns; column += kTileColumns<W>) {
    rows.FetchSome();
    MultiplyTile<kRows>(strip, panels + column * PanelDepth<Lane>(depth), depth, to, column, next);
  }
  upcoming = next;
}

template <class Lane, class W, class Out>
void MultiplyStrip(const Lane* strip, const Lane* panels, int64_t depth,
                   const TileOutput<W, Out>& to, Upcoming& next, Upcoming& rows) {
  constexpr int kThird = kTileRows / 3;
  if (to.rows <= kThird) return MultiplyStripOf<kThird>(strip, panels, depth, to, next, rows);
  if (to.rows <= 2 * kThird)
    return MultiplyStripOf<2 * kThird>(strip, panels, depth, to, next, rows);
  MultiplyStripOf<kTileRows>(strip, panels, depth, to, next, rows);
}

template <class Lanes, class Out>
void MultiplyPacked(const Block& block, const Layouts& layouts, const typename Lanes::Element* lhs,
                    const Weights& rhs, Packer<typename Lanes::Lane> pack, Out* out,
                    typename Lanes::Lane* strips, typename Lanes::Lane* panels,
                    Wide<typename Lanes::Element>* sums) {
  using Lane = typename Lanes::Lane;
  using W = Wide<typename Lanes::Element>;
  // Sums that are not final stay wide: in the output itself if that is wide enough.
  int64_t sums_stride = SumsStride(block.n);
  if constexpr (std::is_same_v<Out, W>) sums = out, sums_stride = layouts.out_stride;

  const int64_t most = MostDepth<Lanes>(layouts);
  const int64_t step =
      RoundUp(CeilDiv(block.k, CeilDiv(block.k, most)), kLanes<Lane> * Lanes::kDepth);
  const int64_t fitting = kPanelsBytes /
                          (PanelDepth<Lane>(step / Lanes::kDepth) * 2 * kVectorBytes) *
                          kTileColumns<Lane>;
  const int64_t width = RoundUp(CeilDiv(block.n, CeilDiv(block.n, fitting)), kTileColumns<Lane>);
  for (int64_t k = 0; k < block.k; k += step) {
    const int64_t depth = std::min(step, block.k - k), lanes = CeilDiv(depth, Lanes::kDepth);
    const bool is_last = k + depth == block.k;
    if (!layouts.lhs.lines_are_contiguous) {
      PackStripsAcross<Lanes>(lhs + layouts.lhs.At(0, k), layouts.lhs.stride, block.m, depth,
                              strips);
    }
    for (int64_t column = 0; column < block.n; column += width) {
      const int64_t columns = std::min(width, block.n - column);
      pack(rhs.From(column, k), columns, depth, panels);
      const int64_t tiles = CeilDiv(columns, kTileColumns<Lane>);
      const int64_t next_column = column + width < block.n ? column + width : 0;
      const int64_t next_k = next_column ? k : k + step;
      Upcoming next;
      if (next_k < block.k) {
        next = ToBePacked(
            rhs.From(next_column, next_k).data, rhs.element_bytes, layouts.rhs,
            std::min(width, block.n - next_column), std::min(step, block.k - next_k),
            std::max<int64_t>(block.m / kTileRows, 1) * tiles * CeilDiv(lanes, kDepthOfAFetch));
      }
      for (int64_t row = 0; row < block.m; row += kTileRows) {
        const int64_t rows = block.m - row;
        // A strip that is needed only once reuses memory that is already in the cache.
        const bool is_kept = width < block.n || !layouts.lhs.lines_are_contiguous;
        Lane* strip = strips + (is_kept ? row * kStripStride : 0);
        Upcoming next_rows;
        if (column == 0 && layouts.lhs.lines_are_contiguous) {
          PackStrip<Lanes>(lhs + layouts.lhs.At(row, k), layouts.lhs.stride, rows, depth, strip);
          if (rows > kTileRows) {
            next_rows =
                ToBePacked(lhs + layouts.lhs.At(row + kTileRows, k), sizeof *lhs, layouts.lhs,
                           std::min<int64_t>(kTileRows, rows - kTileRows), depth, tiles);
          }
        }
        W* tile_sums = step < block.k ? sums + row * sums_stride + column : nullptr;
        const W* partial = k > 0 ? tile_sums : nullptr;
        if (is_last) {
          Out* to = out + row * layouts.out_stride + column;
          MultiplyStrip<Lane, W, Out>(strip, panels, lanes,
                                      {partial, sums_stride, to, layouts.out_stride, rows, columns},
                                      next, next_rows);
        } else {
          MultiplyStrip<Lane, W, W>(strip, panels, lanes,
                                    {partial, sums_stride, tile_sums, sums_stride, rows, columns},
                                    next, next_rows);
        }
      }
    }
  }
}
