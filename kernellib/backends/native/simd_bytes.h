// Load and Store for int8 and float8, as a part of simd.h. Each converts between
// one vector of float32 and as many consecutive elements. A store rounds to nearest and saturates.

using QuarterWords = VectorOf<uint8_t, kVectorBytes / 4>::type;

KL_INLINE Vec<float> Load(const int8_t* from) {
#if KL_X86_BITS == 512
  return (Vec<float>)_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(LoadBytes<__m128i>(from)));
#elif KL_X86_BITS == 256
  return (Vec<float>)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  const auto bytes = LoadBytes<VectorOf<int8_t, kVectorBytes / 4>::type>(from);
  return __builtin_convertvector(__builtin_convertvector(bytes, Vec<int32_t>), Vec<float>);
#endif
}

KL_INLINE HalfWords LoadSignExtended(const void* from) {
#if KL_X86_BITS == 512
  return (HalfWords)_mm256_cvtepi8_epi16(LoadBytes<__m128i>(from));
#elif KL_X86_BITS == 256
  return (HalfWords)_mm_cvtepi8_epi16(_mm_loadu_si64(from));
#else
  const auto bytes = LoadBytes<VectorOf<int8_t, kVectorBytes / 4>::type>(from);
  return __builtin_convertvector(bytes, HalfWords);
#endif
}

// Both kinds of float8 are a float16 with fewer bits.

KL_INLINE Vec<float> Load(const Float8E5M2* from) {
  const HalfWords halves = LoadSignExtended(from) << 8;
  return Load(reinterpret_cast<const Float16*>(&halves));
}

KL_INLINE Vec<float> Load(const Float8E4M3* from) {
  // The exponent's missing top bit is set only for a NaN, whose other bits carry into it.
  const HalfWords bits = LoadSignExtended(from) << 7 & 0xbfff;
  const HalfWords halves = bits | ((bits + 0x80) & 0x4000);
  return Load(reinterpret_cast<const Float16*>(&halves)) * 256.f;
}

// The least, 2^-127, is subnormal in float32, and loads as 0.
KL_INLINE Vec<float> Load(const Float8E8M0* from) {
  const Words exponents = Widen(LoadSignExtended(from)) & 0xff;
  return (Vec<float>)(exponents << 23 | ((exponents + 1) & 0x100) << 14);  // 255 is NaN.
}

KL_INLINE void StoreLowBytes(void* to, Words words) {
#if KL_X86_BITS == 512
  StoreBytes(to, _mm512_cvtepi32_epi8((__m512i)words));
#elif KL_X86_BITS == 256
  const __m128i halves = (__m128i)Narrow(words & 0xff);
  _mm_storeu_si64(to, _mm_packus_epi16(halves, halves));
#else
  StoreBytes(to, __builtin_convertvector(words, QuarterWords));
#endif
}

// A NaN becomes 0.
KL_INLINE void Store(int8_t* to, Vec<float> values) {
  values = Min(Max(values == values ? values : Vec<float>{}, Splat(-128.f)), Splat(127.f));
  // At this size a float32's last place is 1, so the adder does the rounding.
  StoreLowBytes(to, (Words)(values + 0x1.8p23f));
}

template <int kMantissa, int kBias, uint32_t kLargest, uint32_t kNan>
KL_INLINE void StoreFloat8(void* to, Vec<float> values) {
  constexpr int kDropped = 23 - kMantissa;
  // At this size a float32's last place is the float8's smallest step.
  constexpr uint32_t kAdder = (127 + 24 - kBias - kMantissa) << 23;
  const Words bits = (Words)values, size = bits & 0x7fffffff;
  const Words tiny = (Words)((Vec<float>)size + (Vec<float>)Splat(kAdder)) - kAdder;
  const Words rounded = size + ((1 << (kDropped - 1)) - 1) + (size >> kDropped & 1);
  const Words normal = Min((rounded - ((127 - kBias) << 23)) >> kDropped, Splat(kLargest));
  const Words finite = size < (128 - kBias) << 23 ? tiny : normal;
  StoreLowBytes(to, (size > 0x7f800000 ? Splat(kNan) : finite) | bits >> 31 << 7);
}

KL_INLINE void Store(Float8E4M3* to, Vec<float> values) {
  StoreFloat8<3, 7, 0x7e, 0x7f>(to, values);
}

KL_INLINE void Store(Float8E5M2* to, Vec<float> values) {
  StoreFloat8<2, 15, 0x7b, 0x7e>(to, values);
}
