// Copies lhs into strips and rhs into panels, from either layout, so that the inner loop of
// native_packed.h reads both in order and converts nothing. Included once for each instruction set.
//
// A strip is kTileRows rows, and lies as [row][depth] with its rows kStripStride apart. A panel is
// two vectors of columns, and lies as [depth][column]. Both are padded with zeros to a whole tile.

// Two vectors of sums for each row, within 16 or 32 registers.
constexpr int kTileRows = kVectorBytes == 64 ? 12 : 6;
template <class Lane>
constexpr int64_t kTileColumns = 2 * kLanes<Lane>;

// In lanes. The padding keeps a strip's rows out of each other's cache sets.
constexpr int64_t kMostDepth = 512, kStripStride = kMostDepth + 16;
constexpr int64_t kPanelsBytes = 200 << 10;

// In elements. Where the rows of rhs are contiguous, a deeper panel would cut them too short.
template <class Lanes>
int64_t MostDepth(const Layouts& layouts) {
  return layouts.rhs.lines_are_contiguous ? kMostDepth * Lanes::kDepth : kMostDepth;
}

// Transposing fills whole vectors of depth. One more lane keeps panels out of each other's sets.
template <class Lane>
constexpr int64_t PanelDepth(int64_t lanes) {
  return RoundUp(lanes, kLanes<Lane>) + 1;
}

constexpr int64_t SumsStride(int64_t columns) { return RoundUp(columns, 32) + 16; }

template <class Lanes>
void PackStrip(const typename Lanes::Element* from, int64_t stride, int64_t rows, int64_t depth,
               typename Lanes::Lane* strip) {
  PackLines<Lanes>(from, stride, std::min<int64_t>(rows, kTileRows), depth, strip, kStripStride);
  for (int64_t row = rows; row < kTileRows; ++row) {
    std::memset(strip + row * kStripStride, 0, CeilDiv(depth, Lanes::kDepth) * sizeof *strip);
  }
}

// All the strips of a transposed lhs at once, since its rows come more than a tile at a time.
template <class Lanes>
void PackStripsAcross(const typename Lanes::Element* from, int64_t stride, int64_t rows,
                      int64_t depth, typename Lanes::Lane* strips) {
  using Lane = typename Lanes::Lane;
  constexpr int64_t kSide = kLanes<Lane>;
  for (int64_t first = 0; first < depth; first += kSide * Lanes::kDepth) {
    for (int64_t row = 0; row < RoundUp(rows, kTileRows); row += 2 * kSide) {
      Vec<Lane> squares[2][kSide] = {};
      for (int64_t lane = 0, k = first; lane < kSide && k < depth && row < rows;
           ++lane, k += Lanes::kDepth) {
        const auto both = Lanes::Across(from + k * stride + row, stride, depth - k, rows - row);
        squares[0][lane] = both.left, squares[1][lane] = both.right;
      }
      for (int half = 0; half < 2; ++half) {
        Transpose(squares[half]);
        Lane* to = strips + (row + half * kSide) * kStripStride + first / Lanes::kDepth;
#pragma GCC unroll 16
        for (int line = 0; line < kSide; ++line)
          StoreBytes(to + line * kStripStride, squares[half][line]);
      }
    }
  }
}

template <class Reader>
void PackPanelsAcross(const Reader rhs, int64_t columns, int64_t depth,
                      typename Reader::Lane* panels) {
  using Lane = typename Reader::Lane;
  const int64_t panel_depth = PanelDepth<Lane>(CeilDiv(depth, Reader::kDepth));
  // A few rows at a time: reads stay sequential, and each panel gets whole cache lines in a run.
  constexpr int64_t kGroup = 8;
  for (int64_t first = 0; first < depth; first += kGroup) {
    const int64_t last = std::min(first + kGroup, depth);
    for (int64_t column = 0; column < columns; column += kTileColumns<Lane>) {
      Lane* to = panels + column * panel_depth + first / Reader::kDepth * kTileColumns<Lane>;
      for (int64_t k = first; k < last; k += Reader::kDepth, to += kTileColumns<Lane>) {
        if (k + kGroup < depth) __builtin_prefetch(rhs.data + (k + kGroup) * rhs.stride + column);
        if (Reader::kDepth > 1 && k + kGroup + 1 < depth)
          __builtin_prefetch(rhs.data + (k + kGroup + 1) * rhs.stride + column);
        const auto both = rhs.Across(k, column, depth - k, columns - column);
        StoreBytes(to, both.left);
        StoreBytes(to + kLanes<Lane>, both.right);
      }
    }
  }
}

template <class Reader>
void PackPanelsAlong(const Reader rhs, int64_t columns, int64_t depth,
                     typename Reader::Lane* panels) {
  using Lane = typename Reader::Lane;
  constexpr int64_t kSide = kLanes<Lane>, kStep = kSide * Reader::kDepth;
  const int64_t panel_depth = PanelDepth<Lane>(CeilDiv(depth, Reader::kDepth));
  for (int64_t column = 0; column < RoundUp(columns, 2 * kSide); column += kSide) {
    Lane* to = panels + column / (2 * kSide) * 2 * kSide * panel_depth + column % (2 * kSide);
    for (int64_t k = 0; k < depth; k += kStep, to += kSide * 2 * kSide) {
      const auto transpose = [&](auto load) __attribute__((always_inline)) {
        Vec<Lane> square[kSide];
#pragma GCC unroll 16
        for (int line = 0; line < kSide; ++line) square[line] = load(line);
        Transpose(square);
#pragma GCC unroll 16
        for (int lane = 0; lane < kSide; ++lane) StoreBytes(to + lane * 2 * kSide, square[lane]);
      };
      if (column + kSide <= columns && k + kStep <= depth) {
        transpose([&](int line) { return rhs.Along(column + line, k, kStep); });
        continue;
      }
      Vec<Lane> edge[kSide] = {};
      for (int64_t line = 0; line < std::min(kSide, columns - column); ++line) {
        edge[line] = rhs.Along(column + line, k, depth - k);
      }
      transpose([&](int line) { return edge[line]; });
    }
  }
}

template <class Lane>
using Packer = void (*)(const Weights& rhs, int64_t columns, int64_t depth, Lane* panels);

template <class Reader>
void PackPanels(const Weights& rhs, int64_t columns, int64_t depth, typename Reader::Lane* panels) {
  rhs.layout.lines_are_contiguous ? PackPanelsAlong(Reader::Of(rhs), columns, depth, panels)
                                  : PackPanelsAcross(Reader::Of(rhs), columns, depth, panels);
}
