// Multiplies rounded strips of lhs by panels, in integers. A quad is four depths of one column, as
// bytes. Included once for each instruction set.

#include "kernellib/ops/segmented_matmul/panels/words.h"
#include "kernellib/ops/segmented_matmul/panels/rounding.h"

constexpr int kQuads = kChunk / 4;

// One of a chunk's quads, with kAdded added.
template <Format kFormat>
KL_INLINE Words Quad(const uint32_t* chunk, int number) {
  const Words words = LoadBytes<Words>(chunk + number * BitsOf(kFormat) / 8 * kPanelColumns);
  if constexpr (BitsOf(kFormat) == 8) {
    return kAdded<kFormat> ? words ^ 0x80808080 : words;
  } else if constexpr (kFormat == Format::kFloat4) {
    const Words values = Repeated(0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608);
    return PickBytes(values, Nibbles(words, number % 2));
  } else {
    return Nibbles(words, number % 2) ^ kAdded<kFormat> * 0x01010101u;
  }
}

// Adds each lane's products of its quads with one chunk of a row.
template <Format kFormat>
KL_INLINE Ints AddChunk(Ints dots, const Words (&quads)[kQuads], const char* chunk) {
  [[maybe_unused]] Vec<int16_t> pairs{};  // Those of a whole chunk of 4-bit weights fit.
#pragma GCC unroll 4
  for (int i = 0; i < kQuads; ++i) {
    const Words values = Splat(LoadBytes<uint32_t>(chunk + 4 * i));
#if KL_X86_BITS == 512
    // Assembly, because its intrinsic would need every kernel compiled for one more target.
    asm("vpdpbusd %2, %1, %0" : "+v"(dots) : "v"(quads[i]), "v"(values));
#elif KL_X86_BITS == 256
    const __m256i a = (__m256i)quads[i], b = (__m256i)values;
    if constexpr (BitsOf(kFormat) == 4) {
      pairs += (Vec<int16_t>)_mm256_maddubs_epi16(a, b);
    } else {
      pairs = (Vec<int16_t>)_mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
    }
    if (BitsOf(kFormat) == 8 || i == kQuads - 1)
      dots += (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#elif defined(KL_NEON_DOT)
    asm(KL_NEON_DOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(dots) : "w"(quads[i]), "w"(values));
#else
    using Halves = Vec<uint16_t>;
    const Halves a = (Halves)quads[i], b = (Halves)values;
    const auto high = [](Halves x)
                          __attribute__((always_inline)) { return (Halves)((Vec<int16_t>)x >> 8); };
    const Words even = (Words)((a & 0xff) * high(b << 8)), odd = (Words)((a >> 8) * high(b));
    dots += ((Ints)(even << 16) >> 16) + ((Ints)even >> 16) + ((Ints)(odd << 16) >> 16) +
            ((Ints)odd >> 16);
#endif
  }
  return dots;
}

template <Format kFormat>
struct IntegerFamily {
  static constexpr int64_t kWordsOfAChunk = kChunk * BitsOf(kFormat) / 32 * kPanelColumns;

  template <int kRows, int kVectors>
  static KL_INLINE void AddChunks(Ints (&dots)[kRows][kVectors], const uint32_t* words,
                                  const char* chunks) {
    Words quads[kVectors][kQuads];
#pragma GCC unroll 8
    for (int i = 0; i < kVectors * kQuads; ++i)
      quads[i / kQuads][i % kQuads] = Quad<kFormat>(words + i / kQuads * kLanes<float>, i % kQuads);
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      Ints& own = dots[i / kVectors][i % kVectors];
      own = AddChunk<kFormat>(own, quads[i % kVectors], chunks + i / kVectors * kChunk);
    }
  }

  template <int kRows>
  static void Of(const Pass& given, Upcoming& upcoming) {
    constexpr int kVectors = kVectorBytes == 64 || kRows <= 2 ? 2 : 1;
    constexpr int64_t kWidth = kVectors * kLanes<float>;
    const Pass pass = given;
    const int64_t runs = pass.depth >> __builtin_ctzll(pass.run);
    Upcoming next = upcoming.Paced(pass.lines_to_fetch, kPanelColumns / kWidth * runs);
    for (int64_t column = 0; column < kPanelColumns; column += kWidth) {
      const uint32_t* words = pass.words + column;
      const char* chunks = pass.values;
      const float* scales = pass.scales + column;
      float* sums = pass.sums + column;
      for (const Term* terms = pass.terms; terms < pass.terms + runs * kRows; terms += kRows) {
        next.FetchSome();
        Ints dots[kRows][kVectors];
#pragma GCC unroll 16
        for (int i = 0; i < kRows * kVectors; ++i)
          dots[i / kVectors][i % kVectors] = Splat(terms[i / kVectors].correction);
        AddChunks(dots, words, chunks);
        words += kWordsOfAChunk, chunks += kRows * kChunk;
        if (__builtin_expect(pass.run > kChunk, 1)) {
          AddChunks(dots, words, chunks);
          words += kWordsOfAChunk, chunks += kRows * kChunk;
        }
        asm("" : "+r"(sums));  // Or GCC would try to hold them all in registers too.
#pragma GCC unroll 16
        for (int i = 0; i < kRows * kVectors; ++i) {
          const int row = i / kVectors, at = i % kVectors * kLanes<float>;
          const Floats steps = __builtin_convertvector(dots[row][i % kVectors], Floats);
          float* to = sums + row * kPanelColumns + at;
          Store(to, Load(to) + steps * terms[row].step * Load(scales + at));
        }
        scales += kPanelColumns;
      }
    }
    upcoming = next;
    if (pass.offsets) AddOffsets<true>(pass);
  }

  // Takes each run's term in float64, where no part of it can overflow or be flushed.
  static void OfExtremeRows(const Pass& pass, Upcoming&) {
    for (int64_t row = 0; row < pass.rows; ++row) {
      for (int64_t column = 0; column < kPanelColumns; column += kLanes<float>) {
        for (int64_t run = 0; run < pass.depth / pass.run; ++run) {
          const Term& term = pass.terms[run * pass.rows + row];
          Ints dots[1][1] = {{Splat(term.correction)}};
          for (int64_t i = run * pass.run / kChunk; i < (run + 1) * pass.run / kChunk; ++i) {
            AddChunks(dots, pass.words + i * kWordsOfAChunk + column,
                      pass.values + (i * pass.rows + row) * kChunk);
          }
          const double step = term.largest / (127.0 * kMultiple<kFormat>);
          for (int lane = 0; lane < kLanes<float>; ++lane) {
            const int64_t place = run * kPanelColumns + column + lane;
            const double offset = pass.offsets ? pass.offsets[place] : 0;
            const double steps = dots[0][0][lane] * double(pass.scales[place]) + term.sum * offset;
            pass.sums[row * kPanelColumns + column + lane] += steps * step;
          }
        }
      }
    }
  }
};

inline Kernels IntegerKernels(const Product& p) {
  Kernels kernels{sizeof(int8_t)};
  WithFormat<Format::kInt4, Format::kUint4, Format::kFloat4, Format::kInt8, Format::kUint8>(
      p.format, [&](auto format) {
        constexpr Format kFormat = format();
        kernels.fill_strip =
            WithReal(p.lhs_type, [](auto x) { return FillWithIntegers<kFormat, decltype(x)>; });
        kernels.on_words = ByRows<IntegerFamily<kFormat>, kVectorBytes == 64 ? 8 : 4>();
        kernels.on_extreme_rows = IntegerFamily<kFormat>::OfExtremeRows;
      });
  return kernels;
}
