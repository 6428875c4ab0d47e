// Rotates contiguous rows of bfloat16, read as 32-bit words of an even and an odd feature. Widening
// and narrowing then take no shuffle, and those would otherwise be most of the work. The table of
// angles is put in the same order instead, once for all the rows that use it. Included once for
// each instruction set.

struct EvenAndOdd {
  Vec<float> even, odd;
};

KL_INLINE EvenAndOdd LoadWords(const BFloat16* from) {
  const Words words = LoadBytes<Words>(from);
  return {(Vec<float>)(words << 16), (Vec<float>)(words & 0xffff0000)};
}

// A NaN here comes from bfloat16 or is new. Its low half is zero, so rounding cannot carry out of
// it.
KL_INLINE void StoreWords(BFloat16* to, Vec<float> even, Vec<float> odd) {
  const Words low = (Words)even, high = (Words)odd;
  StoreBytes(to, (low + 0x7fff + (low >> 16 & 1)) >> 16 |
                     ((high + 0x7fff + (high >> 16 & 1)) & 0xffff0000));
}

template <int kFirst>
struct EveryOther {
  static constexpr int Of(int lane, int) { return 2 * lane + kFirst; }
};

// The pairs that one step turns.
KL_INLINE int64_t PairsOfWords(const Rotation& r) {
  return kLanes<float> * (r.interleaved ? 1 : 2);
}

// For split halves, each step's even pairs come before its odd ones.
inline void FillTableOfWords(const Rotation& r, int64_t token, float* cos, float* sin) {
  for (int64_t pair = 0; pair < r.pairs; pair += PairsOfWords(r)) {
    const int64_t next = pair + kLanes<float>;
    const CosSin<float> a = AcrossPairs<float>(r, token, pair);
    if (r.interleaved) {
      Store(cos + pair, a.cos), Store(sin + pair, a.sin);
    } else {
      const CosSin<float> b = AcrossPairs<float>(r, token, next);
      Store(cos + pair, Shuffle<EveryOther<0>>(a.cos, b.cos)),
          Store(cos + next, Shuffle<EveryOther<1>>(a.cos, b.cos));
      Store(sin + pair, Shuffle<EveryOther<0>>(a.sin, b.sin)),
          Store(sin + next, Shuffle<EveryOther<1>>(a.sin, b.sin));
    }
  }
}

KL_INLINE void RotateWords(const BFloat16* x, BFloat16* out, const float* cos, const float* sin,
                           int64_t pairs, bool interleaved, int64_t next_run) {
  constexpr int64_t kStep = kLanes<float>;
  for (int64_t i = 0; interleaved && i < pairs; i += kStep) {
    Fetch(x + 2 * i, next_run);
    const auto [a, b] = LoadWords(x + 2 * i);
    const Vec<float> c = Load(cos + i), s = Load(sin + i);
    StoreWords(out + 2 * i, a * c - b * s, b * c + a * s);
  }
  for (int64_t i = 0; !interleaved && i < pairs; i += 2 * kStep) {
#pragma GCC unroll 2
    for (int64_t line = 2 * i; line < 2 * i + 4 * kStep; line += 64 / sizeof *x)
      Fetch(x + line, next_run), Fetch(out + line, next_run);
    const EvenAndOdd a = LoadWords(x + i), b = LoadWords(x + pairs + i);
    const EvenAndOdd c{Load(cos + i), Load(cos + i + kStep)},
        s{Load(sin + i), Load(sin + i + kStep)};
    StoreWords(out + i, a.even * c.even - b.even * s.even, a.odd * c.odd - b.odd * s.odd);
    StoreWords(out + pairs + i, b.even * c.even + a.even * s.even, b.odd * c.odd + a.odd * s.odd);
  }
}
