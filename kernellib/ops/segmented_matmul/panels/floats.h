// Multiplies strips of lhs by panels, in float32. Included once for each instruction set.

#include "kernellib/ops/segmented_matmul/native_lanes.h"
#include "kernellib/ops/segmented_matmul/panels/words.h"
#include "kernellib/ops/segmented_matmul/panels/streaming.h"

constexpr int kMostFloatRows = kVectorBytes == 64 ? 12 : 6;  // Two vectors of sums for each.

template <class T>
void FillWithFloats(const Product& p, Strip& strip) {
  for (int64_t row = 0; row < strip.rows; ++row) {
    const T* from = static_cast<const T*>(p.lhs) + (strip.first + row) * p.k;
    float* to = reinterpret_cast<float*>(strip.values) + row * kChunk;
    Floats sum{};
    for (int64_t k = 0; k < p.padded_k(); k += kChunk, to += strip.rows * kChunk) {
#pragma GCC unroll 4
      for (int64_t at = k; at < k + kChunk; at += kLanes<float>) {
        const Floats x = at < p.k ? LoadFirst(from + at, p.k - at) : Floats{};
        Store(to + at - k, x);
        sum += x;
      }
      if (strip.terms && ((k + kChunk) % p.run == 0 || k + kChunk == p.padded_k())) {
        strip.terms[k / p.run * strip.rows + row].sum = SumOfLanes<float>(sum);
        sum = Floats{};
      }
    }
  }
}

inline void FillWithPairs(const Product& p, Strip& strip) {
  BFloat16* to = reinterpret_cast<BFloat16*>(strip.values);
  for (int64_t k = 0; k < p.padded_k(); k += kChunk) {
    for (int64_t row = strip.first; row < strip.first + strip.rows; ++row, to += kChunk) {
      const BFloat16* from = static_cast<const BFloat16*>(p.lhs) + row * p.k;
      if (k + kChunk <= p.k) {
        __builtin_memcpy(to, from + k, kChunk * sizeof *to);
        continue;
      }
      for (int64_t at = k; at < k + kChunk; ++at) to[at - k] = at < p.k ? from[at] : BFloat16{};
    }
  }
}

template <Format kFormat>
struct FloatFamily {
  static constexpr bool kIsPaired = kFormat == Format::kPairs;
  using Lane = std::conditional_t<kIsPaired, uint32_t, float>;
  // In lanes of lhs: a word and a chunk.
  static constexpr int kWord = kIsPaired ? 1 : 32 / BitsOf(kFormat);
  static constexpr int kLanesOfAChunk = kIsPaired ? kChunk / 2 : kChunk;

  static KL_INLINE Vec<Lane> Weights(const uint32_t* words, int depth) {
    const Words own = LoadBytes<Words>(words + depth / kWord * kPanelColumns);
    if constexpr (kIsPaired) {
      return own;
    } else {
      return Field<kFormat>(own, depth % kWord);
    }
  }

  // Adds one vector of a run's sums to those in memory.
  static KL_INLINE void AddRun(const Pass& pass, int64_t run, int row, int64_t column,
                               Floats sums) {
    float* to = pass.sums + row * kPanelColumns + column;
    if constexpr (IsQuantised(kFormat)) {
      if (kUnit<kFormat> != 1) sums *= kUnit<kFormat>;
      Store(to, Load(to) + sums * Load(pass.scales + run * kPanelColumns + column));
    } else {
      Store(to, Load(to) + sums);
    }
  }

  template <int kRows>
  static void Of(const Pass& given, Upcoming& upcoming) {
    // Few rows alternate between two sets of sums, or each product would wait for the last.
    constexpr int kSets = kRows <= 2 ? 2 : 1;
    constexpr int kUnrolled = kRows <= 2 ? kLanesOfAChunk : std::max(kWord, 4);
    constexpr int64_t kWidth = 2 * kLanes<float>;
    const Pass pass = given;
    const int64_t run_depth = IsQuantised(kFormat) ? pass.run : pass.depth;
    Upcoming next =
        upcoming.Paced(pass.lines_to_fetch, kPanelColumns / kWidth * pass.depth / kChunk);
#pragma GCC unroll 24
    for (int line = 0; line < 2 * kRows; ++line) PrefetchAhead(pass.sums, 64 * line);
    for (int64_t column = 0; column < kPanelColumns; column += kWidth) {
      const uint32_t* words = pass.words + column;
      const Lane* chunk = reinterpret_cast<const Lane*>(pass.values);
      for (int64_t k = 0, run = 0; k < pass.depth; ++run) {
        Floats left[kSets][kRows] = {}, right[kSets][kRows] = {};
        const int64_t end = std::min(k + run_depth, pass.depth);
        do {
          next.FetchSome();
#pragma GCC unroll 1
          for (const Lane* x = chunk; x < chunk + kLanesOfAChunk; x += kUnrolled) {
#pragma GCC unroll 16
            for (int i = 0; i < kUnrolled; ++i) {
              const Vec<Lane> b0 = Weights(words, i), b1 = Weights(words + kLanes<float>, i);
#pragma GCC unroll 12
              for (int row = 0; row < kRows; ++row) {
                const Vec<Lane> a = Splat(x[row * kLanesOfAChunk + i]);
                AddProducts(left[i % kSets][row], a, b0);
                AddProducts(right[i % kSets][row], a, b1);
              }
            }
            words += kUnrolled / kWord * kPanelColumns;
          }
          chunk += kRows * kLanesOfAChunk;
        } while ((k += kChunk) < end);
#pragma GCC unroll 12
        for (int row = 0; row < kRows; ++row) {
          if (kSets > 1)
            left[0][row] += left[kSets - 1][row], right[0][row] += right[kSets - 1][row];
          AddRun(pass, run, row, column, left[0][row]);
          AddRun(pass, run, row, column + kLanes<float>, right[0][row]);
        }
      }
    }
    upcoming = next;
    if (IsQuantised(kFormat) && pass.offsets) AddOffsets<false>(pass);
  }
};

// Into [depth][column].
template <Format kFormat>
void Dequantise(const Pass& given, uint32_t* to) {
  constexpr int kWord = 32 / BitsOf(kFormat);
  const Pass pass = given;
  const int shift = __builtin_ctzll(pass.run);
  for (int64_t k = 0; k < pass.depth; k += kWord) {
    for (int64_t column = 0; column < kPanelColumns; column += kLanes<float>) {
      const Words words = LoadBytes<Words>(pass.words + k / kWord * kPanelColumns + column);
#pragma GCC unroll 8
      for (int i = 0; i < kWord; ++i) {
        const int64_t place = ((k + i) >> shift) * kPanelColumns + column;
        const Floats values = Field<kFormat>(words, i) * kUnit<kFormat>;
        const Floats offsets = pass.offsets ? Load(pass.offsets + place) : Floats{};
        StoreBytes(to + (k + i) * kPanelColumns + column,
                   values * Load(pass.scales + place) + offsets);
      }
    }
  }
}

inline Kernels FloatKernels(const Product& p) {
  Kernels kernels{sizeof(float)};
  kernels.fill_strip = WithReal(p.lhs_type, [](auto x) { return FillWithFloats<decltype(x)>; });
  if constexpr (kVectorBytes == 64) {
    if (p.format == Format::kPairs) {
      return {sizeof(BFloat16), FillWithPairs,
              ByRows<FloatFamily<Format::kPairs>, kMostFloatRows>()};
    }
  }
  if (p.format == Format::kBFloat16) {
    kernels.on_words = ByRows<FloatFamily<Format::kBFloat16>, kMostFloatRows>();
    return kernels;
  }
  WithFormat<Format::kInt4, Format::kUint4, Format::kFloat4, Format::kInt8, Format::kUint8,
             Format::kE4M3, Format::kE5M2>(p.format, [&](auto format) {
    kernels.on_words = ByRows<FloatFamily<format()>, kMostFloatRows>();
    if (p.arrangement == Arrangement::kDepthFirst) kernels.stream = Streamer<format()>::Of;
    kernels.dequantise = Dequantise<format()>;
  });
  kernels.on_dequantised = ByRows<FloatFamily<Format::kFloat32>, kMostFloatRows>();
  kernels.many_rows = p.run < kChunk ? 0 : 3 * kMostFloatRows;
  return kernels;
}
