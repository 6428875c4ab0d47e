// Rounds the rows of lhs, and multiplies them by the weights, for native_rounded.cc. Included once
// for each instruction set.
//
// A lane is a column of the result, and holds a quad: the weights of four depths, as bytes. So a
// block's dot products need no sum across lanes, and scales apply with no shuffle. The weights lie
// as [column][depth], and are transposed in registers, one block at a time for all the rows of a
// task.

using Ints = Vec<int32_t>;
constexpr int kQuads = kRoundedDepth / 4;

// The dot product instructions take unsigned weights, so this is added to each. AVX2's would then
// saturate for int8, so there the weights' signs move to lhs.
template <class W>
constexpr int32_t kAdded = kBitsOf<W> == 4      ? 8
                           : KL_X86_BITS == 256 ? 0
                                                : 128;

// int4's quads are the even and then the odd depths of each eight.
struct EvenThenOdd {
  static constexpr int Of(size_t lane, size_t) {
    return lane / 8 * 8 + lane % 4 * 2 + lane % 8 / 4;
  }
};

// Returns the block's largest magnitude. It must round as quantised.py does.
template <class W, class T>
KL_INLINE float RoundBlock(const T* from, int64_t depth, RoundedBlock& to) {
  constexpr int kVectors = kRoundedDepth / kLanes<float>;
  Vec<float> x[kVectors];
  Ints most{};  // Compared as integers, a NaN is the largest.
#pragma GCC unroll 8
  for (int i = 0; i < kVectors; ++i) {
    const int64_t at = i * kLanes<float>;
    x[i] = at < depth ? LoadFirst(from + at, depth - at) : Vec<float>{};
    most = Max(most, (Ints)x[i] & 0x7fffffff);
  }
  const int32_t bits = MaxLane<int32_t>(most);
  const float largest = LoadBytes<float>(&bits);
  float factor = 127 / largest;
  if (__builtin_expect(largest < kLeastUsual, 0)) {  // That factor may have overflowed.
    constexpr float kBoost = 0x1p16f;
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) x[i] *= kBoost;
    factor = largest < kLeastNormal ? 0 : 127 / (largest * kBoost);
  }
  Vec<float> total{};
#pragma GCC unroll 8
  for (int i = 0; i < kVectors; ++i) {
    Store(to.values + i * kLanes<float>, x[i] * factor);
    if (kAdded<W>) total += Load(to.values + i * kLanes<float>);
  }
  to.step = largest * (1.f / 127);
  to.correction = -kAdded<W> * int32_t(SumOfLanes<float>(total));
  for (int at = 0; kBitsOf<W> == 4 && at < kRoundedDepth; at += 16) {
    const auto values = LoadBytes<VectorOf<int8_t, 16>::type>(to.values + at);
    StoreBytes(to.values + at, Shuffle<EvenThenOdd>(values, values));
  }
  return largest;
}

// Returns whether any block is extreme.
template <class W, class T>
bool RoundRows(const RoundedProduct& p, Rows rows) {
  RoundedBlock* to = p.rounded + rows.first * p.blocks();
  float* largests = p.largests + rows.first * p.blocks();
  for (int64_t row = 0; row < rows.count; ++row) {
    const T* from = static_cast<const T*>(p.lhs) + (rows.first + row) * p.k;
    for (int64_t k = 0; k < p.k; k += kRoundedDepth) {
      const int64_t place = k / kRoundedDepth * rows.count + row;
      largests[place] = RoundBlock<W>(from + k, p.k - k, to[place]);
    }
  }
  return std::any_of(largests, largests + rows.count * p.blocks(), IsExtreme);
}

// One block of a vector of columns, which lie `stride` bytes apart.
template <class W>
KL_INLINE void LoadQuads(const uint8_t* from, int64_t stride, Words (&quads)[kQuads]) {
#pragma GCC unroll 2
  for (int part = 0; part < kBitsOf<W> / 4; ++part) {
    Words square[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      square[i] = (Words)LoadPieces(from + 16 * part + i * stride, 4 * stride);
    Transpose(square);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBitsOf<W> == 4) {
        const Words both = square[i] ^ 0x88888888;
        quads[2 * i] = both & 0x0f0f0f0f, quads[2 * i + 1] = both >> 4 & 0x0f0f0f0f;
      } else {
        quads[4 * part + i] = square[i] ^ kAdded<W> * 0x01010101u;
      }
    }
  }
}

// Adds each lane's four products of an unsigned and a signed byte.
KL_INLINE Ints AddQuads(Ints sums, Words weights, Words values) {
#if KL_X86_BITS == 512
  // Assembly, because its intrinsic would need every kernel compiled for one more target.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(values));
#else
  using Halves = Vec<uint16_t>;
  const Halves a = (Halves)weights, b = (Halves)values;
  const auto high = [](Halves x)
                        __attribute__((always_inline)) { return (Halves)((Vec<int16_t>)x >> 8); };
  const Words even = (Words)((a & 0xff) * high(b << 8)), odd = (Words)((a >> 8) * high(b));
  sums += ((Ints)(even << 16) >> 16) + ((Ints)even >> 16) + ((Ints)(odd << 16) >> 16) +
          ((Ints)odd >> 16);
#endif
  return sums;
}

template <class W>
KL_INLINE Ints Dot(const Words (&quads)[kQuads], const RoundedBlock& block) {
  Ints sums = Splat(kAdded<W> ? block.correction : 0);
  [[maybe_unused]] Vec<int16_t> pairs{};  // Those of a whole block of int4 fit.
#pragma GCC unroll 8
  for (int i = 0; i < kQuads; ++i) {
    const Words values = Splat(LoadBytes<uint32_t>(block.values + 4 * i));
#if KL_X86_BITS == 256
    const __m256i a = (__m256i)quads[i], b = (__m256i)values;
    if constexpr (kBitsOf<W> == 4) {
      pairs += (Vec<int16_t>)_mm256_maddubs_epi16(a, b);
    } else {
      pairs = (Vec<int16_t>)_mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
    }
    if (kBitsOf<W> == 8 || i == kQuads - 1)
      sums += (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#else
    sums = AddQuads(sums, quads[i], values);
#endif
  }
  return sums;
}

// A strip is one column for each lane. Those of a span lie `strips` apart, so that each lane reads
// one long stream, which gets a quarter more from memory than neighbours would.
constexpr int64_t kWidth = kLanes<float>;

// Lays the scales out as [strip / kWidth][row of scales][strip % kWidth][lane].
template <class Scale>
void GatherScales(const RoundedProduct p, const Span span, float* to) {
  const auto* from =
      static_cast<const Scale*>(p.scales) + span.rows.group * p.scale_rows * p.n + span.begin;
  for (int64_t row = 0; row < p.scale_rows; ++row, from += p.n) {
    for (int64_t first = 0; first < span.strips; first += kWidth) {
      for (int64_t line = 0; line < kWidth * kWidth * int64_t(sizeof(Scale)); line += 64) {
        PrefetchAhead(from, (kScaleRowsAhead * p.n + first * kWidth) * sizeof(Scale) + line);
      }
      Vec<float> square[kWidth];
      if (span.lanes == kWidth && first + kWidth <= span.strips) {
#pragma GCC unroll 16
        for (int lane = 0; lane < kWidth; ++lane)
          square[lane] = Load(from + lane * span.strips + first);
      } else {
        for (int lane = 0; lane < kWidth; ++lane) {
          const int64_t at = std::min<int64_t>(lane, span.lanes - 1) * span.strips + first;
          square[lane] = LoadFirst(from + at, p.n - span.begin - at);
        }
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i)
        Store(to + (first * p.scale_rows + row * kWidth + i) * kWidth, square[i]);
    }
  }
}

// The sums of up to kWidth strips from `first` on, which lie as [strip][row][lane].
template <class Out>
void StoreStrips(const RoundedProduct& p, const Span& span, int64_t first, const float* sums) {
  Out* to = static_cast<Out*>(p.out) + span.rows.first * p.n + span.begin + first;
  for (int64_t row = 0; row < span.rows.count; ++row, to += p.n) {
    Vec<float> square[kWidth];
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) square[i] = Load(sums + (i * span.rows.count + row) * kWidth);
    Transpose(square);
    for (int lane = 0; lane < span.lanes; ++lane)
      StoreFirst(to + lane * span.strips, square[lane], span.strips - first);
  }
}

// dots * step * scale, in float64, where no part of that product can overflow or be flushed.
KL_INLINE Vec<float> ExtremeTerms(Vec<float> dots, float largest, Vec<float> scale) {
  const double step = largest / 127.0;
  for (int lane = 0; lane < kWidth; ++lane) dots[lane] = dots[lane] * step * scale[lane];
  return dots;
}

template <class W, int kRows = 0, bool kAreExtreme = false>
KL_INLINE void SumStrip(const RoundedProduct& p, const Span& span, const uint8_t* weights,
                        const float* scales, float* __restrict sums) {
  constexpr int64_t kBytes = kRoundedDepth * kBitsOf<W> / 8;
  const int64_t length = p.k * kBitsOf<W> / 8, stride = span.strips * length;
  const int64_t rows = kRows ? kRows : span.rows.count, blocks_of_a_scale = p.blocks_of_a_scale;
  const RoundedBlock* block = p.rounded + span.rows.first * p.blocks();
  int64_t at = 0, uses = 0;
  const auto add = [&](const uint8_t* from, int64_t apart) __attribute__((always_inline)) {
    Words quads[kQuads];
    LoadQuads<W>(from, apart, quads);
    const Vec<float> scale = Load(scales);
    if (++uses == blocks_of_a_scale) uses = 0, scales += kWidth * kWidth;
    for (int64_t row = 0; row < rows; ++row, ++block) {
      const Vec<float> dots = __builtin_convertvector(Dot<W>(quads, *block), Vec<float>);
      const Vec<float> terms = kAreExtreme
                                   ? ExtremeTerms(dots, p.largests[block - p.rounded], scale)
                                   : dots * block->step * scale;
      Store(sums + row * kWidth, Load(sums + row * kWidth) + terms);
    }
  };
  constexpr int kFetched = kWidth * kBytes / 64;  // Lanes take turns, each with a line at a time.
  for (int64_t lane = 0; span.lanes == kWidth && at + kBytes <= length; at += kBytes) {
#pragma GCC unroll 8
    for (int i = 0; i < kFetched; ++i)
      PrefetchAhead(weights + at, (lane + i) * stride + kWeightBytesAhead);
    lane = (lane + kFetched) & (kWidth - 1);
    add(weights + at, stride);
  }
  for (; at < length; at += kBytes) {
    uint8_t padded[kWidth][kBytes] = {};
    for (int64_t lane = 0; lane < span.lanes; ++lane) {
      std::memcpy(padded[lane], weights + lane * stride + at, std::min(kBytes, length - at));
    }
    add(reinterpret_cast<const uint8_t*>(padded), kBytes);
  }
}

// Not inlined, so that it takes no registers from the usual loops.
template <class W>
__attribute__((noinline)) void SumExtremeStrip(const RoundedProduct& p, const Span& span,
                                               const uint8_t* weights, const float* scales,
                                               float* sums) {
  SumStrip<W, 0, true>(p, span, weights, scales, sums);
}

template <class W>
void MultiplyColumns(const RoundedProduct& p, Rows rows, int64_t begin, int64_t end, Edges edges) {
  const Scratch<float> scales(RoundUp(CeilDiv(end - begin, kWidth), kWidth) * p.scale_rows *
                              kWidth);
  const int64_t length = p.k * kBitsOf<W> / 8, whole = (end - begin) / kWidth;
  alignas(64) float sums[kWidth * kMostRoundedRows * kWidth];
  for (const Span span : {Span{rows, begin, whole, kWidth},
                          Span{rows, begin + whole * kWidth, 1, (end - begin) % kWidth}}) {
    if (!span.strips || !span.lanes) continue;
    const auto* weights =
        static_cast<const uint8_t*>(p.rhs) + (rows.group * p.n + span.begin) * length;
    for (int64_t at = 0; at < kWeightBytesAhead; at += 64) {
      for (int64_t lane = 0; lane < span.lanes; ++lane)
        PrefetchAhead(weights, lane * span.strips * length + at);
    }
    edges.gather_scales(p, span, scales.data());
    for (int64_t first = 0; first < span.strips; first += kWidth) {
      std::fill_n(sums, kWidth * rows.count * kWidth, 0.f);
      for (int64_t strip = first; strip < std::min(first + kWidth, span.strips); ++strip) {
        const float* own = scales.data() + (first * p.scale_rows + strip - first) * kWidth;
        float* to = sums + (strip - first) * rows.count * kWidth;
        const uint8_t* from = weights + strip * length;
        if (rows.are_extreme) {
          SumExtremeStrip<W>(p, span, from, own, to);
        } else if (rows.count == 1) {
          SumStrip<W, 1>(p, span, from, own, to);
        } else {
          SumStrip<W>(p, span, from, own, to);
        }
      }
      edges.store_strips(p, span, first, sums);
    }
  }
}
