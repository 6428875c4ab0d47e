// The arithmetic of a softmax on vectors of float32: the exponential, the soft cap, sums and maxima
// across lanes, and the joining of partial results. Exp and SoftCap give a NaN for a NaN. Included
// once for each instruction set.

using Floats = Vec<float>;

// For x <= 0. A result that would be subnormal is 0.
KL_INLINE Floats Exp(Floats x) {
  // At this size a float32's last place is 1, so the low bits hold the nearest power of two.
  const Floats shifted = x * 1.44269504f + 0x1.8p23f, power = shifted - 0x1.8p23f;
  const Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts.
  const Floats tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f));
  const Floats series = 1.f + r * (1.f + r * (0.5f + r * (1 / 6.f + r * tail)));
  return x < -87.f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

// cap * tanh(x / cap).
KL_INLINE Floats SoftCap(Floats x, float cap) {
  const Floats ratio = x / cap, size = (Floats)((Words)ratio & 0x7fffffff);
  const Floats decayed = Exp(-2.f * size), square = ratio * ratio;
  const Floats large = cap * ((1.f - decayed) / (1.f + decayed));
  // Near 0 that difference would cancel. The series multiplies x itself, because under a huge cap
  // the ratio is flushed to 0.
  const Floats small = x + x * square * (-1 / 3.f + square * (2 / 15.f - square * (17 / 315.f)));
  return size < 0.15f ? small : x < 0.f ? -large : large;
}

// The lanes of two vectors whose numbers have, or lack, the bit kStep, in turns of kStep lanes.
template <size_t kStep, bool kHas>
struct WithBit {
  static constexpr int Of(size_t lane, size_t lanes) {
    return (lane & ~kStep) + kHas * kStep + (lane & kStep ? lanes : 0);
  }
};

// Lane i of the result is the sum of the lanes of vector i.
template <int kCount = kLanes<float>>
KL_INLINE Floats SumOfEach(Floats* vectors) {
  constexpr size_t kStep = kLanes<float> / kCount;
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = Shuffle<WithBit<kStep, false>>(a, b) + Shuffle<WithBit<kStep, true>>(a, b);
    }
    return SumOfEach<kCount / 2>(vectors);
  }
}

template <size_t kStep>
struct Swapped {
  static constexpr int Of(size_t lane, size_t) { return lane ^ kStep; }
};

// Each lane becomes the largest of those that are a multiple of kPeriod lanes from it.
template <size_t kPeriod>
KL_INLINE Floats MaxOfEvery(Floats x) {
  if constexpr (kPeriod == kLanes<float>) {
    return x;
  } else {
    return MaxOfEvery<2 * kPeriod>(Max(x, Shuffle<Swapped<kPeriod>>(x, x)));
  }
}

// The share and the factor apply in turn, since their product could be flushed to 0.
inline void AddScaled(float* to, const float* from, float share, float factor, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<float>) {
    const int64_t left = count - i;
    const Floats added = LoadFirst(from + i, left) * share;
    StoreFirst(to + i, LoadFirst(to + i, left) + added * factor, left);
  }
}
