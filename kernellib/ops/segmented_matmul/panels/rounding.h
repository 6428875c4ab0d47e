// Rounds each kRoundedDepth elements of a row of lhs to int8, with a step of their own. It must
// round as quantised.py does. Included once for each instruction set.

// A run's sum of products is an integer below 2^20. If its block's largest element is within these
// bounds, that sum times the step is a normal float32, so only the weights' scale can take it out
// of range.
constexpr float kLeastUsual = 0x1p-110f, kMostUsual = 0x1p110f;
constexpr float kLeastNormal = std::numeric_limits<float>::min();  // Less counts as zeros.

// x86's dot product instructions take unsigned weights, so this is added to each. AVX2's would
// saturate for 8 bits, so there the weights are made signed, and their signs move to lhs. NEON's
// takes signed ones.
#if KL_X86_BITS == 256 || defined(KL_NEON_DOT)
constexpr bool kTakesSignedBytes = true;
#else
constexpr bool kTakesSignedBytes = false;
#endif
template <Format kFormat>
constexpr int32_t kAdded =
    kFormat == Format::kInt4     ? 8
    : kFormat == Format::kFloat4 ? 12
    : kFormat == Format::kUint4
        ? 0
        : (kFormat == Format::kInt8 ? 128 : 0) - (kTakesSignedBytes ? 128 : 0);

// float4's values are integers only when doubled.
template <Format kFormat>
constexpr float kMultiple = kFormat == Format::kFloat4 ? 2 : 1;

// The order in which 4-bit weights come out of their words: the even depths, and then the odd.
struct EvenThenOdd {
  static constexpr int Of(size_t lane, size_t) {
    return lane / 8 * 8 + lane % 4 * 2 + lane % 8 / 4;
  }
};

// A NaN becomes a number whose low byte is 0.
KL_INLINE Ints Nearest(Floats x) {
#if KL_X86_BITS == 512
  return (Ints)_mm512_cvtps_epi32((__m512)x);
#elif KL_X86_BITS == 256
  return (Ints)_mm256_cvtps_epi32((__m256)x);
#elif defined(__aarch64__)
  return (Ints)vcvtnq_s32_f32((float32x4_t)x);
#else
  // At this size a float32's last place is 1, so the adder does the rounding.
  return (Ints)((x == x ? x : Floats{}) + 0x1.8p23f) - 0x4b400000;
#endif
}

// Fills two chunks of a row, and the terms of their one or two runs. Returns the largest magnitude.
template <Format kFormat, class T>
KL_INLINE float RoundBlock(const T* from, int64_t depth, int64_t run, int64_t rows, char* values,
                           Term* terms) {
  constexpr int kVectors = kChunk / kLanes<float>;
  Floats x[2 * kVectors];
  Ints most{};  // Compared as integers, a NaN is the largest.
#pragma GCC unroll 8
  for (int i = 0; i < 2 * kVectors; ++i) {
    const int64_t at = i * kLanes<float>;
    x[i] = at < depth ? LoadFirst(from + at, depth - at) : Floats{};
    most = Max(most, (Ints)x[i] & 0x7fffffff);
  }
  const int32_t bits = MaxLane<int32_t>(most);
  const float largest = LoadBytes<float>(&bits);
  float factor = 127 / largest;
  if (__builtin_expect(largest < kLeastUsual, 0)) {  // That factor may have overflowed.
    constexpr float kBoost = 0x1p16f;
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kVectors; ++i) x[i] *= kBoost;
    factor = largest < kLeastNormal ? 0 : 127 / (largest * kBoost);
  }
  Words totals[2] = {};
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    VectorOf<int8_t, kChunk>::type chunk;
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      const Words rounded = (Words)Nearest(x[half * kVectors + i] * factor);
      StoreLowBytes(reinterpret_cast<char*>(&chunk) + i * kLanes<float>, rounded);
      totals[half] += rounded;
    }
    if (BitsOf(kFormat) == 4) chunk = Shuffle<EvenThenOdd>(chunk, chunk);
    StoreBytes(values + half * rows * kChunk, chunk);
  }
  const auto term_of = [&](Words total) __attribute__((always_inline)) {
    const int32_t sum = int16_t(SumOfLanes<uint32_t>(total));
    return Term{largest * (1.f / 127 / kMultiple<kFormat>), -kAdded<kFormat> * sum,
                sum * kMultiple<kFormat>, largest};
  };
  if (run == kRoundedDepth) {
    terms[0] = term_of(totals[0] + totals[1]);
  } else {
    terms[0] = term_of(totals[0]), terms[rows] = term_of(totals[1]);
  }
  return largest;
}

template <Format kFormat, class T>
void FillWithIntegers(const Product& p, Strip& strip) {
  const int64_t k = p.k, run = p.run, rows = strip.rows, runs_of_a_block = kRoundedDepth / run;
  bool is_extreme = false;
  for (int64_t row = 0; row < rows; ++row) {
    const T* from = static_cast<const T*>(p.lhs) + (strip.first + row) * k;
    char* values = strip.values + row * kChunk;
    Term* terms = strip.terms + row;
    for (int64_t at = 0; at < k; at += kRoundedDepth) {
      const float largest = RoundBlock<kFormat>(from + at, k - at, run, rows, values, terms);
      is_extreme |= (largest > kMostUsual) | ((largest < kLeastUsual) & (largest >= kLeastNormal));
      values += rows * kRoundedDepth, terms += rows * runs_of_a_block;
    }
  }
  strip.is_extreme = is_extreme;
}
