// Takes the words of a panel apart. Included once for each instruction set.

using Floats = Vec<float>;
using Ints = Vec<int32_t>;
using Bytes = Vec<uint8_t>;

// The vector at `offset` in a line of `length` bytes.
KL_INLINE Words LoadWithin(const char* line, int64_t offset, int64_t length) {
  if (__builtin_expect(offset + kVectorBytes <= length, 1)) return LoadBytes<Words>(line + offset);
  Words padded{};
  if (offset >= length) return padded;
#if KL_X86_BITS == 512
  return (Words)_mm512_maskz_loadu_epi8(FirstBits(length - offset), line + offset);
#else
  __builtin_memcpy(&padded, line + offset, length - offset);
  return padded;
#endif
}

// Byte i of the result is the byte of its own 16 that `places[i]` names, or 0 if that is 128.
KL_INLINE Words PickBytes(Words from, Words places) {
#if KL_X86_BITS == 512
  return (Words)_mm512_shuffle_epi8((__m512i)from, (__m512i)places);
#elif KL_X86_BITS == 256
  return (Words)_mm256_shuffle_epi8((__m256i)from, (__m256i)places);
#else
  return (Words)Permute((Bytes)from, (Bytes)places);  // Only tables, which repeat, come here.
#endif
}

template <size_t... kLane>
KL_INLINE Words Repeated(const uint32_t (&four)[4], std::index_sequence<kLane...>) {
  return Words{four[kLane % 4]...};
}

// The same 16 bytes throughout.
KL_INLINE Words Repeated(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return Repeated({a, b, c, d}, std::make_index_sequence<kLanes<uint32_t>>{});
}

// A byte for each of a word's even, or odd, 4-bit values.
KL_INLINE Words Nibbles(Words words, int parity) { return words >> 4 * parity & 0x0f0f0f0f; }

// Each word's byte `from`, alone, as its byte `to`.
KL_INLINE Words MoveByte(Words words, int from, int to) {
  if (from == to) return words & 0xffu << 8 * to;
  if (from + to == 3 && from * to == 0) return to ? words << 24 : words >> 24;
#if KL_X86_BITS
  const uint32_t first = (0x80808080 & ~(0xffu << 8 * to)) | from << 8 * to, next = 4 << 8 * to;
  return PickBytes(words, Repeated(first, first + next, first + 2 * next, first + 3 * next));
#else
  return (words >> 8 * from & 0xff) << 8 * to;
#endif
}

// With 16 lanes, one instruction looks any 4-bit value up.
template <Format kFormat>
constexpr bool kIsLookedUp = kLanes<float> == 16 && BitsOf(kFormat) == 4;

// A weight is its Field times this. A signed one is left in its word's top bits, to save a shift.
template <Format kFormat>
constexpr float kUnit = kIsLookedUp<kFormat>         ? 1
                        : kFormat == Format::kInt4   ? 0x1p-28f
                        : kFormat == Format::kFloat4 ? 0x1p-25f
                        : kFormat == Format::kInt8   ? 0x1p-24f
                        : kFormat == Format::kE4M3   ? 0x1p8f
                                                     : 1;

template <Format kFormat>
constexpr float kFourBitValues[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
template <>
inline constexpr float kFourBitValues<Format::kInt4>[16] = {0,  1,  2,  3,  4,  5,  6,  7,
                                                            -8, -7, -6, -5, -4, -3, -2, -1};
template <>
inline constexpr float kFourBitValues<Format::kFloat4>[16] = {0, .5,  1,  1.5,  2,  3,  4,  6,
                                                              0, -.5, -1, -1.5, -2, -3, -4, -6};

struct EvensThenOdds {
  static constexpr int Of(size_t lane, size_t lanes) { return 2 * lane % lanes + 2 * lane / lanes; }
};

// Both kinds of float8 are a float16 with fewer bits.
template <Format kFormat>
KL_INLINE Floats Float8Field(Words words, int depth) {
  using Halves = Vec<uint16_t>;
  const Halves pairs = Shuffle<EvensThenOdds>((Halves)words, (Halves)words);
  Halves bits = depth % 2 ? pairs & 0xff00 : pairs << 8;
  if constexpr (kFormat == Format::kE4M3) {
    // The exponent's missing top bit is set only for a NaN, whose other bits carry into it.
    bits = (Halves)((Vec<int16_t>)bits >> 1) & 0xbfff;
    bits |= (bits + 0x80) & 0x4000;
  }
  return Load(reinterpret_cast<const Float16*>(&bits) + depth / 2 * kLanes<float>);
}

// The weights at one of a word's depths, in units of kUnit.
template <Format kFormat>
KL_INLINE Floats Field(Words words, int depth) {
  const auto of_byte = [](Words bytes, int from, int to) __attribute__((always_inline)) {
    return __builtin_convertvector((Ints)MoveByte(bytes, from, to), Floats);
  };
  if constexpr (kIsLookedUp<kFormat>) {
    return Permute(Load(kFourBitValues<kFormat>), words >> 4 * depth);
  } else if constexpr (kFormat == Format::kInt4) {
    return of_byte((depth % 2 ? words : words << 4) & 0xf0f0f0f0, depth / 2, 3);
  } else if constexpr (kFormat == Format::kUint4) {
    return of_byte(Nibbles(words, depth % 2), depth / 2, 0);
  } else if constexpr (kFormat == Format::kFloat4) {
    const Words doubled = Repeated(0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc);
    return of_byte(PickBytes(doubled, Nibbles(words, depth % 2)), depth / 2, 3);
  } else if constexpr (kFormat == Format::kInt8 || kFormat == Format::kUint8) {
    return of_byte(words, depth, kFormat == Format::kInt8 ? 3 : 0);
  } else if constexpr (BitsOf(kFormat) == 8) {
    return Float8Field<kFormat>(words, depth);
  } else if constexpr (kFormat == Format::kBFloat16) {
    return (Floats)(depth ? words & 0xffff0000 : words << 16);
  } else {
    return (Floats)words;
  }
}

// An offset adds the same to each weight of a run, and so multiplies the run's sum of lhs.
template <bool kIsInSteps>
void AddOffsets(const Pass& pass) {
  constexpr int kVectors = kPanelColumns / kLanes<float>;
  const int64_t runs = CeilDiv(pass.depth, pass.run);
  for (int64_t row = 0; row < pass.rows; ++row) {
    Floats totals[kVectors] = {};
    for (int64_t run = 0; run < runs; ++run) {
      const Term& term = pass.terms[run * pass.rows + row];
      const float sum = kIsInSteps ? term.sum * term.step : term.sum;
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i)
        totals[i] += sum * Load(pass.offsets + run * kPanelColumns + i * kLanes<float>);
    }
    float* to = pass.sums + row * kPanelColumns;
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i, to += kLanes<float>) Store(to, Load(to) + totals[i]);
  }
}

// The kernels `Family::Of<rows>`, up to kMostRows. Any number of rows is a sum of few of these.
template <class Family, int kMostRows, int... kRows>
KernelsByRows ByRows(std::integer_sequence<int, kRows...>) {
  KernelsByRows kernels;
  ((kernels.of[std::min(kRows, kMostRows)] = Family::template Of<std::min(kRows, kMostRows)>), ...);
  return kernels;
}

template <class Family, int kMostRows>
KernelsByRows ByRows() {
  return ByRows<Family, kMostRows>(std::integer_sequence<int, 1, 2, 3, 4, 6, 8, 12>{});
}
