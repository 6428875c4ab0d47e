// Stages a tile's weights as panels and its scales as float32, and stores results. Whatever lies
// past an array's end is staged as zeros, and is never read. Included once for each instruction
// set.

#include "kernellib/ops/segmented_matmul/panels/words.h"

// From [n, k]. A column's words are already whole, so it is a transpose.
inline void StageColumnsFirst(const Product& p, const Tile& tile, uint32_t* to, Upcoming& upcoming,
                              int64_t lines_to_fetch) {
  constexpr int kSide = kLanes<uint32_t>;
  const int64_t bits = BitsOf(p.format), length = p.k * bits / 8;
  const int64_t begin = tile.first_depth * bits / 8, end = begin + tile.depth * bits / 8;
  const char* matrix = static_cast<const char*>(p.rhs) + tile.group * p.n * length;
  Upcoming next =
      upcoming.Paced(lines_to_fetch, kPanelColumns / kSide * CeilDiv(end - begin, kVectorBytes));
  for (int64_t column = tile.column; column < tile.column + kPanelColumns; column += kSide) {
    const int64_t lines = p.n - column;
    uint32_t* own = to + column - tile.column;
    for (int64_t at = begin; at < end; at += kVectorBytes, own += kSide * kPanelColumns) {
      next.FetchSome();
      Words square[kSide];
      if (lines >= kSide && at + kVectorBytes <= length) {
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i)
          square[i] = LoadBytes<Words>(matrix + (column + i) * length + at);
      } else {
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i)
          square[i] = i < lines ? LoadWithin(matrix + (column + i) * length, at, length) : Words{};
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) StoreBytes(own + i * kPanelColumns, square[i]);
    }
  }
  upcoming = next;
}

// Zipping is quick only within pieces of 16 bytes. This deals groups of four columns to the pieces,
// so that the zipped vectors have their columns in order.
template <size_t kGroupsOfAPiece>
struct DealtToPieces {
  static constexpr int Of(size_t lane, size_t lanes) {
    return lane % kGroupsOfAPiece * (lanes / kGroupsOfAPiece) + lane / kGroupsOfAPiece;
  }
};

// Alternate elements of T from the first or the second halves of each piece.
template <class T, int kHalf>
KL_INLINE Words Zip(Words a, Words b) {
  return (Words)Shuffle<Zipped<kHalf, 16 / sizeof(T)>>((Vec<T>)a, (Vec<T>)b);
}

// Makes words of four vectors of bytes, and stores them from the tile's column `column` on.
KL_INLINE void StoreZipped(const Words (&bytes)[4], uint32_t* to, int64_t column,
                           int64_t panel_words) {
  const Words first[2] = {Zip<uint8_t, 0>(bytes[0], bytes[1]), Zip<uint8_t, 1>(bytes[0], bytes[1])};
  const Words last[2] = {Zip<uint8_t, 0>(bytes[2], bytes[3]), Zip<uint8_t, 1>(bytes[2], bytes[3])};
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i, column += kLanes<uint32_t>) {
    const Words words = i % 2 ? Zip<uint16_t, 1>(first[i / 2], last[i / 2])
                              : Zip<uint16_t, 0>(first[i / 2], last[i / 2]);
    StoreBytes(to + column / kPanelColumns * panel_words + column % kPanelColumns, words);
  }
}

// From [k, n], kWideTileColumns at a time, into panels that follow each other.
template <int kBits>
void StageDepthFirst(const Product& given, const Tile& tile, uint32_t* to, Upcoming& upcoming,
                     int64_t lines_to_fetch) {
  constexpr int kWord = 32 / kBits, kColumns = kVectorBytes * 8 / kBits;
  const Product p = given;
  const int64_t length = p.n * kBits / 8, panel_words = tile.depth / kWord * kPanelColumns;
  const int64_t begin = tile.column * kBits / 8, end = tile.first_depth + tile.depth;
  const char* matrix = static_cast<const char*>(p.rhs) + tile.group * p.k * length;
  Upcoming next = upcoming.Paced(lines_to_fetch, tile.depth / kWord);
  for (int64_t k = tile.first_depth; k < end; k += kWord, to += kPanelColumns) {
    next.FetchSome();
    const bool is_whole = k + kWord <= p.k && begin + kWideTileColumns * kBits / 8 <= length;
#pragma GCC unroll 2
    for (int64_t column = 0; column < kWideTileColumns; column += kColumns) {
      const int64_t at = begin + column * kBits / 8;
      Words lines[kWord];
#pragma GCC unroll 8
      for (int i = 0; i < kWord; ++i) {
        lines[i] = is_whole      ? LoadBytes<Words>(matrix + (k + i) * length + at)
                   : k + i < p.k ? LoadWithin(matrix + (k + i) * length, at, length)
                                 : Words{};
        using Groups = Vec<std::conditional_t<kBits == 8, uint32_t, uint16_t>>;
        lines[i] = (Words)Shuffle<DealtToPieces<kWord>>((Groups)lines[i], (Groups)lines[i]);
      }
      if constexpr (kBits == 8) {
        StoreZipped(lines, to, column, panel_words);
      } else {  // A byte of two columns becomes a byte of two depths.
        Words halves[2][4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const Words swapped = (lines[2 * i] >> 4 ^ lines[2 * i + 1]) & 0x0f0f0f0f;
          const Words even = lines[2 * i] ^ swapped << 4, odd = lines[2 * i + 1] ^ swapped;
          halves[0][i] = Zip<uint8_t, 0>(even, odd), halves[1][i] = Zip<uint8_t, 1>(even, odd);
        }
        StoreZipped(halves[0], to, column, panel_words);
        StoreZipped(halves[1], to, column + kColumns / 2, panel_words);
      }
    }
  }
  upcoming = next;
}

// Into [run][column]. It also fetches those of a tile that is soon to come.
template <class T>
void StageFactors(const Product& p, const Factors& factors, const Tile& tile, float* to) {
  const int64_t stride = factors.block_stride, run = p.run, block_size = p.block_size;
  const T* from = static_cast<const T*>(factors.data) + tile.group * factors.group_stride +
                  tile.column / kPanelColumns * factors.panel_stride +
                  tile.first_depth / block_size * stride;
  const int64_t ahead = p.arrangement == Arrangement::kPanels ? factors.panel_stride * sizeof(T)
                        : p.arrangement == Arrangement::kColumnsFirst
                            ? 2 * kPanelColumns * std::max<int64_t>(sizeof(T), 2)
                            : CeilDiv(tile.depth, block_size) * stride * sizeof(T);
  const int64_t columns = p.n - tile.column, end = tile.first_depth + tile.depth, k = p.k;
  int64_t left = block_size - tile.first_depth % block_size;
  for (int64_t at = tile.first_depth; at < end; at += run, to += kPanelColumns) {
#pragma GCC unroll 8
    for (int64_t column = 0; column < kPanelColumns; column += kLanes<float>) {
      if (column * sizeof(T) % 64 == 0) FetchFromMemory(from, ahead + column * sizeof(T));
      const bool is_there = at < k && column < columns;
      Store(to + column, is_there ? LoadFirst(from + column, columns - column) : Vec<float>{});
    }
    if ((left -= run) == 0 && at + run < k) left = block_size, from += stride;
  }
}

// A run is then one depth.
template <class T>
void StageFactorsBackward(const Product& p, const Factors& factors, const Tile& tile, float* to) {
  constexpr int kSide = kLanes<float>;
  const T* matrix = static_cast<const T*>(factors.data) + tile.group * factors.group_stride;
  for (int64_t column = 0; column < kPanelColumns; column += kSide) {
    const T* lines[kSide];
    for (int i = 0; i < kSide; ++i)
      lines[i] = matrix + std::min(tile.column + column + i, p.n - 1) / p.block_size * p.k;
    for (int64_t k = 0; k < tile.depth; k += kSide) {
      const int64_t at = tile.first_depth + k;
      const auto load = [&](int i) {
        return at < p.k ? LoadFirst(lines[i] + at, p.k - at) : Vec<float>{};
      };
      Vec<float> square[kSide];
      if (lines[0] == lines[kSide - 1]) {
        const Vec<float> shared = load(0);
        for (int i = 0; i < kSide; ++i) square[i] = Splat(shared[i]);
      } else {
        for (int i = 0; i < kSide; ++i) square[i] = load(i);
        Transpose(square);
      }
      for (int i = 0; i < kSide; ++i) Store(to + (k + i) * kPanelColumns + column, square[i]);
    }
  }
}

template <class T>
void WidenFactors(const Factors& factors, const Task& task, int64_t block, float* to) {
  const int64_t stride = factors.block_stride, columns = task.end - task.begin;
  const T* from = static_cast<const T*>(factors.data) + task.group * factors.group_stride +
                  block * stride + task.begin;
  for (int64_t column = 0; column < columns; column += kLanes<float>) {
    FetchFromMemory(from + column, stride * sizeof(T));
    Store(to + column, LoadFirst(from + column, columns - column));
  }
}

template <class Body>
auto WithFactorType(const Factors& factors, Body body) {
  return factors.type == Real::kPowerOfTwo ? body(Float8E8M0{}) : WithReal(factors.type, body);
}

template <class Out>
bool StorePanel(const Product& p, const float* sums, int64_t first_row, int64_t rows,
                int64_t column) {
  const int64_t n = p.n, columns = std::min(kPanelColumns, n - column);
  Out* to = static_cast<Out*>(p.out) + first_row * n + column;
  Words zeros_if_finite{};
  for (int64_t row = 0; row < rows; ++row, to += n, sums += kPanelColumns) {
    for (int64_t at = 0; at < columns; at += kLanes<float>) {
      const Vec<float> results = LoadFirst(sums + at, columns - at);
      StoreFirst(to + at, results, columns - at);
      zeros_if_finite |= (Words)(results - results);
    }
  }
  return !Any(zeros_if_finite);
}

inline Movers MoversFor(const Product& p) {
  const auto stager = [&](auto x) {
    return p.is_backward ? StageFactorsBackward<decltype(x)> : StageFactors<decltype(x)>;
  };
  const auto widener = [](auto x) { return WidenFactors<decltype(x)>; };
  return {p.arrangement == Arrangement::kColumnsFirst ? StageColumnsFirst
          : BitsOf(p.format) == 4                     ? StageDepthFirst<4>
                                                      : StageDepthFirst<8>,
          WithFactorType(p.scales, stager),
          WithFactorType(p.offsets, stager),
          WithFactorType(p.scales, widener),
          WithFactorType(p.offsets, widener),
          WithReal(p.out_type, [](auto x) { return StorePanel<decltype(x)>; })};
}
