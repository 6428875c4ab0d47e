// Products of bfloat16 in pairs, with sums in float32. `Along` loads consecutive depths of one
// line, and `Across` loads neighbouring lines at two depths. Whatever lies past `depth` or `lines`
// loads as zeros, and is never read. Included once for each instruction set.

// The lanes of 2 * kLanes neighbouring lines, at one depth.
template <class Lane>
struct TwoVectors {
  Vec<Lane> left, right;
};

// A lane holds two bfloat16 of neighbouring depths, which one instruction multiplies and sums.
struct Paired {
  using Element = BFloat16;
  using Lane = uint32_t;
  static constexpr int64_t kDepth = 2;

  static KL_INLINE Words Along(const BFloat16* from, int64_t depth) {
    if (__builtin_expect(depth >= kLanes<uint16_t>, 1)) return LoadBytes<Words>(from);
#if KL_X86_BITS == 512
    return (Words)_mm512_maskz_loadu_epi16((1u << depth) - 1, from);
#else
    Words padded{};
    __builtin_memcpy(&padded, from, depth * sizeof *from);
    return padded;
#endif
  }

  static KL_INLINE TwoVectors<Lane> Across(const BFloat16* from, int64_t stride, int64_t depth,
                                           int64_t lines) {
    const auto even = (Vec<uint16_t>)Along(from, lines);
    const auto odd = (Vec<uint16_t>)(depth > 1 ? Along(from + stride, lines) : Words{});
    return {(Words)Shuffle<Zipped<0>>(even, odd), (Words)Shuffle<Zipped<1>>(even, odd)};
  }
};

template <class V>
KL_INLINE void AddProducts(V& sums, V a, V b) {
  sums += a * b;
}

KL_INLINE void AddProducts(Vec<float>& sums, Words a, Words b) {
#if KL_X86_BITS == 512
  // Assembly, because its intrinsic would need every kernel compiled for one more target.
  Vec<float> copy = sums;  // Or GCC keeps the caller's array of sums in memory.
  asm("vdpbf16ps %2, %1, %0" : "+v"(copy) : "v"(a), "v"(b));
  sums = copy;
#else
  sums += (Vec<float>)(a & 0xffff0000) * (Vec<float>)(b & 0xffff0000);
  sums += (Vec<float>)(a << 16) * (Vec<float>)(b << 16);
#endif
}
