// Rows so short that a branch for each would cost more than reading it. Included once for each
// instruction set. Each row's chain of instructions is long, so several are under way at once.

constexpr int kChains = 4;
constexpr int64_t kLongestShortRow = 64;  // A bit for each element.

// Gives each lane the highest key of its ring, which is `length` neighbouring lanes.
template <class I, int kSteps>
struct Rings {
  Vec<I> partners[kSteps];

  explicit Rings(int64_t length) {
    for (int step = 0; step < kSteps; ++step) {
      for (int lane = 0; lane < kLanes<I>; ++lane) {
        const int64_t start = lane / length * length;
        partners[step][lane] = (start + (lane + (1 << step) - start) % length) % kLanes<I>;
      }
    }
  }

  KL_INLINE void Spread(Vec<I> (&most)[kChains]) const {
#pragma GCC unroll 6
    for (const Vec<I>& partner : partners) {
#pragma GCC unroll 4
      for (Vec<I>& own : most) own = Max(own, Permute(own, partner));
    }
  }
};

// Calls reduce(x, out) for `rows` rows at a time. It may read a vector past them.
template <class I, class Reduce>
KL_INLINE void InBatches(const Reduction<I> p, int64_t first, int64_t end, int64_t rows,
                         Reduce reduce) {
  const int64_t last_start = (p.outer - rows) * p.length - kLanes<I>;
  for (; first < end; first += rows) {
    I padded[kChains * kLongestShortRow + kLanes<I>];
    int32_t found[kChains * kLanes<I>];
    const bool is_whole = first + rows <= end && first * p.length <= last_start;
    const int64_t count = std::min(rows, end - first);
    const I* x = p.x + first * p.length;
    if (!is_whole) {
      std::memset(padded, 0, sizeof padded);
      x = static_cast<I*>(std::memcpy(padded, x, count * p.length * sizeof(I)));
    }
    reduce(x, is_whole ? p.out + first : found);
    if (!is_whole) std::copy(found, found + count, p.out + first);
  }
}

// As many rows in each vector as fit.
template <int kSteps, class I, bool kIsFloat>
void ReduceWithinVectors(Order<I, kIsFloat> order, const Reduction<I> p, int64_t first,
                         int64_t end) {
  const int64_t length = p.length, rows = 2 << kSteps > kLanes<I> ? 1 : kLanes<I> / length;
  const Rings<I, kSteps> rings(length);
  InBatches(p, first, end, kChains * rows, [&](const I* x, int32_t* out) {
    Vec<I> keys[kChains], most[kChains];
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain, x += rows * length) {
      PrefetchAhead(x);
      keys[chain] = most[chain] = order.Keys(LoadBytes<Vec<I>>(x));
    }
    rings.Spread(most);
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) {
      uint64_t matches = LaneBits<I>(keys[chain] == most[chain]);
      for (int64_t row = 0; row < rows; ++row, matches >>= length & 63) {
        *out++ = __builtin_ctzll(matches);
      }
    }
  });
}

// A few vectors for each row, of which the last may overlap.
template <int kSteps, class I, bool kIsFloat>
void ReduceAcrossVectors(Order<I, kIsFloat> order, const Reduction<I> p, int64_t first,
                         int64_t end) {
  const int64_t length = p.length, last = length - kLanes<I>;
  const Rings<I, kSteps> rings(kLanes<I>);
  InBatches(p, first, end, kChains, [&](const I* x, int32_t* out) {
    Vec<I> keys[kLongestShortRow / kLanes<I>][kChains], tails[kChains], most[kChains];
    uint64_t matches[kChains];
#pragma GCC unroll 4
    for (int row = 0; row < kChains; ++row) {
      PrefetchAhead(x + row * length + last, 2048);
      most[row] = tails[row] = order.Keys(LoadBytes<Vec<I>>(x + row * length + last));
    }
    for (int64_t i = 0, v = 0; i < last; i += kLanes<I>, ++v) {
#pragma GCC unroll 4
      for (int row = 0; row < kChains; ++row) {
        PrefetchAhead(x + row * length + i, 2048);
        keys[v][row] = order.Keys(LoadBytes<Vec<I>>(x + row * length + i));
        most[row] = Max(most[row], keys[v][row]);
      }
    }
    rings.Spread(most);
#pragma GCC unroll 4
    for (int row = 0; row < kChains; ++row) {
      matches[row] = LaneBits<I>(tails[row] == most[row]) << last;
    }
    for (int64_t i = 0, v = 0; i < last; i += kLanes<I>, ++v) {
#pragma GCC unroll 4
      for (int row = 0; row < kChains; ++row) {
        matches[row] |= LaneBits<I>(keys[v][row] == most[row]) << i;
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < kChains; ++row) out[row] = __builtin_ctzll(matches[row]);
  });
}

template <int kSteps = 1, class I, bool kIsFloat>
void ReduceShortRows(Order<I, kIsFloat> order, const Reduction<I>& p, int64_t first, int64_t end) {
  if (p.length <= 1 << kSteps) return ReduceWithinVectors<kSteps>(order, p, first, end);
  if constexpr (1 << kSteps < kLanes<I>) {
    ReduceShortRows<kSteps + 1>(order, p, first, end);
  } else {
    ReduceAcrossVectors<kSteps>(order, p, first, end);
  }
}

// No instruction set here permutes a whole vector of bytes, so their keys are widened first.
template <bool kIsFloat>
void ReduceShortRows(Order<int8_t, kIsFloat> order, const Reduction<int8_t>& p, int64_t first,
                     int64_t end) {
  constexpr int64_t kKeys = 16384;
  int16_t keys[kKeys];
  for (const int64_t batch = kKeys / p.length; first < end; first += batch) {
    const int64_t rows = std::min(batch, end - first);
    const int8_t* x = p.x + first * p.length;
    int64_t i = 0;
    for (; i + kLanes<int8_t> <= rows * p.length; i += kLanes<int8_t>) {
      using Widened = VectorOf<int16_t, 2 * kVectorBytes>::type;
      const Vec<int8_t> narrow = order.Keys(LoadBytes<Vec<int8_t>>(x + i));
      const Widened wide = __builtin_convertvector(narrow, Widened);
      std::memcpy(keys + i, &wide, sizeof wide);
    }
    for (; i < rows * p.length; ++i) keys[i] = order.Key(x[i]);
    const Reduction<int16_t> widened{keys, p.out + first, rows, p.length, 1, 0, 0};
    ReduceShortRows(Order<int16_t, false>{}, widened, 0, rows);
  }
}
