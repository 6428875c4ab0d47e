// Vectors of kVectorBytes, on the compiler's vector extensions. Included once for each instruction
// set, so it has no guard. Intrinsics stand only where the compiler's own code is slow.

template <class T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
constexpr int64_t kLanes = kVectorBytes / sizeof(T);

using Words = Vec<uint32_t>;
using HalfWords = VectorOf<uint16_t, kVectorBytes / 2>::type;

template <class V>
KL_INLINE V LoadBytes(const void* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
KL_INLINE void StoreBytes(void* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// 16 bytes from each of several places, `stride` elements apart.
template <class T>
KL_INLINE Vec<T> LoadPieces(const T* from, int64_t stride) {
#if KL_X86_BITS
  const auto piece = [&](int i) { return LoadBytes<__m128i>(from + i * stride); };
#endif
#if KL_X86_BITS == 512
  const __m512i two = _mm512_inserti32x4(_mm512_castsi128_si512(piece(0)), piece(1), 1);
  return (Vec<T>)_mm512_inserti32x4(_mm512_inserti32x4(two, piece(2), 2), piece(3), 3);
#elif KL_X86_BITS == 256
  return (Vec<T>)_mm256_inserti128_si256(_mm256_castsi128_si256(piece(0)), piece(1), 1);
#else
  char pieces[kVectorBytes / 16][16];
  for (int i = 0; i < kVectorBytes / 16; ++i) __builtin_memcpy(pieces[i], from + i * stride, 16);
  return LoadBytes<Vec<T>>(pieces);
#endif
}

template <class T>
KL_INLINE Vec<T> Splat(T value) {
  return value - Vec<T>{};  // Unlike adding zero, this keeps -0.0 and folds away.
}

// Starts to fetch what a stream will reach shortly. The hardware's own prefetcher stops at each
// page's end. The address is never read, so it may lie past the array.
KL_INLINE void PrefetchAhead(const void* address, int64_t bytes = 1024) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes));
}

template <class V>
KL_INLINE V Max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
KL_INLINE V Min(V a, V b) {
  return a < b ? a : b;
}

// `size` must be 0 wherever `sign` is.
template <class V>
KL_INLINE V WithSignOf(V size, V sign) {
#if KL_X86_BITS == 256
  if constexpr (sizeof size[0] == 1) return (V)_mm256_sign_epi8((__m256i)size, (__m256i)sign);
  if constexpr (sizeof size[0] == 2) return (V)_mm256_sign_epi16((__m256i)size, (__m256i)sign);
  if constexpr (sizeof size[0] == 4) return (V)_mm256_sign_epi32((__m256i)size, (__m256i)sign);
#endif
  return sign < 0 ? -size : size;
}

// Whether any bit is set.
template <class V>
KL_INLINE bool Any(V vector) {
#if KL_X86_BITS == 512
  return _mm512_test_epi64_mask((__m512i)vector, (__m512i)vector) != 0;
#elif KL_X86_BITS == 256
  return !_mm256_testz_si256((__m256i)vector, (__m256i)vector);
#else
  uint64_t bits = 0;
  for (int lane = 0; lane < kLanes<uint64_t>; ++lane) bits |= ((Vec<uint64_t>)vector)[lane];
  return bits != 0;
#endif
}

template <class T, int kBytes = kVectorBytes>
KL_INLINE T MaxLane(typename VectorOf<T, kBytes>::type vector) {
  if constexpr (kBytes > 16) {
    typename VectorOf<T, kBytes / 2>::type halves[2];
    __builtin_memcpy(halves, &vector, kBytes);
    return MaxLane<T, kBytes / 2>(Max(halves[0], halves[1]));
  } else {
    T most = vector[0];
    for (unsigned lane = 1; lane < kBytes / sizeof(T); ++lane) most = Max<T>(most, vector[lane]);
    return most;
  }
}

template <class T, int kBytes = kVectorBytes>
KL_INLINE T SumOfLanes(typename VectorOf<T, kBytes>::type vector) {
  if constexpr (kBytes > 16) {
    typename VectorOf<T, kBytes / 2>::type halves[2];
    __builtin_memcpy(halves, &vector, kBytes);
    return SumOfLanes<T, kBytes / 2>(halves[0] + halves[1]);
  } else if constexpr (sizeof(T) == 4) {
    vector += decltype(vector){vector[2], vector[3], vector[2], vector[3]};
  }
  return vector[0] + vector[1];
}

// By loads of one lane each: the gather instructions are slower on many CPUs.
template <class T, size_t... kLane>
KL_INLINE Vec<T> GatherLanes(const T* from, const int32_t* at, std::index_sequence<kLane...>) {
  return Vec<T>{from[at[kLane]]...};
}

template <class T>
KL_INLINE Vec<T> Gather(const T* from, const int32_t* at) {
  return GatherLanes(from, at, std::make_index_sequence<kLanes<T>>{});
}

// Lane i of the result is lane `Source::Of(i)` of a followed by b.
template <class Source, class V, size_t... kLane>
KL_INLINE V ShuffleLanes(V a, V b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source::Of(kLane, sizeof...(kLane))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Source::Of(kLane, sizeof...(kLane))...});
#endif
}

template <class Source, class V>
KL_INLINE V Shuffle(V a, V b) {
  return ShuffleLanes<Source>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>{});
}

// Alternate lanes of the first or second halves of two vectors, or of each piece of kPiece lanes.
template <size_t kHalf, size_t kPiece = 0>
struct Zipped {
  static constexpr int Of(size_t lane, size_t lanes) {
    const size_t piece = kPiece ? kPiece : lanes;
    return lane / piece * piece + (kHalf * piece + lane % piece) / 2 + lane % 2 * lanes;
  }
};

// In each piece of kCount lanes, lane j of vector i changes places with lane i of vector j.
template <class V, int kCount>
KL_INLINE void Transpose(V (&square)[kCount]) {
#pragma GCC unroll 4
  for (int done = 1; done < kCount; done *= 2) {
    V zipped[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = Shuffle<Zipped<0, kCount>>(square[i], square[i + kCount / 2]);
      zipped[2 * i + 1] = Shuffle<Zipped<1, kCount>>(square[i], square[i + kCount / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) square[i] = zipped[i];
  }
}

template <class W>
using LaneNumbers = Vec<std::conditional_t<sizeof(W) == 8, int64_t, int32_t>>;

// Lane i of the result is lane `lanes[i]`, which may be known only at run time.
template <class V, class Numbers>
KL_INLINE V Permute(V vector, Numbers lanes) {
#if defined(__clang__)
  return __builtin_shufflevector(vector, lanes);
#else
  return __builtin_shuffle(vector, lanes);
#endif
}

KL_INLINE Words Widen(HalfWords halves) {
#if KL_X86_BITS == 512
  return (Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif KL_X86_BITS == 256
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

// Each word must be below 2^16.
KL_INLINE HalfWords Narrow(Words words) {
#if KL_X86_BITS == 512
  return (HalfWords)_mm512_cvtepi32_epi16((__m512i)words);
#elif KL_X86_BITS == 256
  const __m256i both = (__m256i)words;
  return (HalfWords)_mm_packus_epi32(_mm256_castsi256_si128(both),
                                     _mm256_extracti128_si256(both, 1));
#else
  return __builtin_convertvector(words, HalfWords);
#endif
}

// Load and Store move one vector of Wide<T>, converting from and to T. Ties round to even.

KL_INLINE Vec<float> Load(const float* from) { return LoadBytes<Vec<float>>(from); }
KL_INLINE Vec<double> Load(const double* from) { return LoadBytes<Vec<double>>(from); }
KL_INLINE void Store(float* to, Vec<float> values) { StoreBytes(to, values); }
KL_INLINE void Store(double* to, Vec<double> values) { StoreBytes(to, values); }

KL_INLINE Vec<float> Load(const BFloat16* from) {
  return (Vec<float>)(Widen(LoadBytes<HalfWords>(from)) << 16);
}

// The values must be results of arithmetic on 16-bit or float32 numbers, so any NaN is quiet.
KL_INLINE void Store(BFloat16* to, Vec<float> values) {
  const Words bits = (Words)values;
  const Words rounding = (0x7fff + (bits >> 16 & 1)) & (Words)(values == values);
  StoreBytes(to, Narrow((bits + rounding) >> 16));
}

KL_INLINE Vec<float> Load(const Float16* from) {
  const HalfWords halves = LoadBytes<HalfWords>(from);
#if KL_X86_BITS == 512
  return (Vec<float>)_mm512_cvtph_ps((__m256i)halves);
#elif KL_X86_BITS == 256
  return (Vec<float>)_mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
  return (Vec<float>)vcvt_f32_f16((float16x4_t)halves);
#else
  // XLA's threads flush float32 subnormals, so none may arise on the way.
  const Words bits = Widen(halves), size = bits & 0x7fff;
  const Words normal = (size << 13) + ((127 - 15) << 23), special = size << 13 | 0x7f800000;
  const Words tiny = (Words)(__builtin_convertvector((Vec<int32_t>)size, Vec<float>) * 0x1p-24f);
  return (Vec<float>)((size < 0x400    ? tiny
                       : size < 0x7c00 ? normal
                                       : special) |
                      (bits >> 15 << 31));
#endif
}

KL_INLINE void Store(Float16* to, Vec<float> values) {
#if KL_X86_BITS == 512
  StoreBytes(to, _mm512_cvtps_ph((__m512)values, _MM_FROUND_TO_NEAREST_INT));
#elif KL_X86_BITS == 256
  StoreBytes(to, _mm256_cvtps_ph((__m256)values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  StoreBytes(to, vcvt_f16_f32((float32x4_t)values));
#else
  const Words bits = (Words)values, size = bits & 0x7fffffff;
  // At 0.5 a float32's last place is float16's smallest step, so the adder does the rounding.
  const Words tiny = (Words)((Vec<float>)size + 0.5f) - 0x3f000000;
  const Words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words finite = size < (127 - 14) << 23 ? tiny : Min(normal, Splat<uint32_t>(0x7c00));
  StoreBytes(to, Narrow((size > 0x7f800000 ? Splat<uint32_t>(0x7e00) : finite) | bits >> 31 << 15));
#endif
}

#include "kernellib/backends/native/simd_bytes.h"

KL_INLINE uint64_t FirstBits(int64_t count) { return count > 0 ? ~0ull >> (64 - count) : 0; }

// The first `count` lanes only, which may be all of them. The other lanes load as zeros.

template <class T>
KL_INLINE Vec<Wide<T>> LoadFirst(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes<Wide<T>>, 1)) return Load(from);
#if KL_X86_BITS == 512
  const __m512i padded = _mm512_maskz_loadu_epi8(FirstBits(count * sizeof(T)), from);
  return Load(reinterpret_cast<const T*>(&padded));
#else
#if KL_X86_BITS == 256
  // Only words have masked loads. A copy would stall the wide load that follows it.
  if constexpr (sizeof(T) >= 2) {
    const int32_t words = std::max<int64_t>(count, 0) * sizeof(T) / 4;
    const auto mask = (__m256i)(Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < words);
    auto halves = (Vec<int16_t>)_mm256_maskload_epi32(reinterpret_cast<const int*>(from), mask);
    if (sizeof(T) == 2 && count > 0 && count % 2) {
      const Vec<int16_t> places{0, 1, 2, 3, 4, 5, 6, 7};
      halves = places == int16_t(count - 1) ? Splat(LoadBytes<int16_t>(from + count - 1)) : halves;
    }
    return Load(reinterpret_cast<const T*>(&halves));
  }
#endif
  T padded[kLanes<Wide<T>>] = {};
  if (count > 0) __builtin_memcpy(padded, from, count * sizeof(T));
  return Load(padded);
#endif
}

template <class T>
KL_INLINE void StoreFirst(T* to, Vec<Wide<T>> values, int64_t count) {
  if (__builtin_expect(count >= kLanes<Wide<T>>, 1)) return Store(to, values);
  T padded[kLanes<Wide<T>>];
  Store(padded, values);
#if KL_X86_BITS == 512
  // A load wider than the store before it would stall.
  const uint64_t mask = FirstBits(count * sizeof(T));
  if constexpr (sizeof padded == 16) _mm_mask_storeu_epi8(to, mask, LoadBytes<__m128i>(padded));
  if constexpr (sizeof padded == 32) _mm256_mask_storeu_epi8(to, mask, LoadBytes<__m256i>(padded));
  if constexpr (sizeof padded == 64) _mm512_mask_storeu_epi8(to, mask, LoadBytes<__m512i>(padded));
#else
  int64_t done = 0;
#pragma GCC unroll 4
  for (int size = kLanes<Wide<T>> / 2; size > 0; size /= 2) {
    if (count - done < size) continue;
    __builtin_memcpy(to + done, padded + done, size * sizeof(T));
    done += size;
  }
#endif
}

// One bit for each lane of a comparison's result.
template <class T, class Mask>
KL_INLINE uint64_t LaneBits(Mask mask) {
#if KL_X86_BITS == 512
  if constexpr (sizeof(T) == 1) return _mm512_movepi8_mask((__m512i)mask);
  if constexpr (sizeof(T) == 2) return _mm512_movepi16_mask((__m512i)mask);
  if constexpr (sizeof(T) == 4) return _mm512_movepi32_mask((__m512i)mask);
  return _mm512_movepi64_mask((__m512i)mask);
#elif KL_X86_BITS == 256
  const __m256i bits = (__m256i)mask;
  if constexpr (sizeof(T) == 1) return uint32_t(_mm256_movemask_epi8(bits));
  if constexpr (sizeof(T) == 2) {
    return _mm_movemask_epi8(
        _mm_packs_epi16(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
  }
  if constexpr (sizeof(T) == 4) return _mm256_movemask_ps((__m256)bits);
  return _mm256_movemask_pd((__m256d)bits);
#else
  uint64_t bits = 0;
  if (!Any(~mask)) return ~bits >> (64 - kLanes<T>);
  for (int lane = 0; lane < kLanes<T>; ++lane) bits |= uint64_t(mask[lane] & 1) << lane;
  return bits;
#endif
}

// One vector of int32 from integers of any width, none of them negative.
template <class I>
KL_INLINE Vec<int32_t> LoadAsInt32(const I* from) {
  if constexpr (sizeof(I) == 2) return (Vec<int32_t>)Widen(LoadBytes<HalfWords>(from));
#if KL_X86_BITS == 512
  if constexpr (sizeof(I) == 1) return (Vec<int32_t>)_mm512_cvtepu8_epi32(LoadBytes<__m128i>(from));
#elif KL_X86_BITS == 256
  if constexpr (sizeof(I) == 1) return (Vec<int32_t>)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
#endif
  typename VectorOf<I, kLanes<int32_t> * sizeof(I)>::type integers;
  __builtin_memcpy(&integers, from, sizeof integers);
  return __builtin_convertvector(integers, Vec<int32_t>);
}
