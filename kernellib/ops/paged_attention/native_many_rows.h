// The sums of a piece with many rows, as in prefill. A lane is a row, so nothing is summed across
// lanes. Each block is first laid out in lanes, for all the rows. Included once for each
// instruction set.
//
// A Lane of the queries and keys is one float32, or two bfloat16 of neighbouring features, which
// multiply exactly and twice as fast. The softmax's weights stay in float32.

template <class Lane>
constexpr bool kIsPaired = std::is_same_v<Lane, Paired::Lane>;
template <class Lane>
constexpr int64_t kInALane = kIsPaired<Lane> ? 2 : 1;

// Both must be bfloat16 already.
KL_INLINE Words PairOf(Floats even, Floats odd) { return (Words)even >> 16 | (Words)odd; }

constexpr int64_t kBandRows = 2 * kLanes<float>;
constexpr int kLinesAtOnce = kVectorBytes == 64 ? 8 : 4;  // Each has two vectors of sums.

// Adds, to each line i, the sum over j of factors[i * line_stride + j * stride] times from[j].
// `from` lies as [j][row].
template <class Lane>
KL_INLINE void AddLines(Floats (&sums)[kLinesAtOnce][2], const float* factors, int64_t line_stride,
                        int64_t stride, const float* from, int64_t count) {
#pragma GCC unroll 2
  for (const float* end = from + count * kBandRows; from < end; from += kBandRows) {
    const auto left = LoadBytes<Vec<Lane>>(from), right = LoadBytes<Vec<Lane>>(from + kLanes<Lane>);
#pragma GCC unroll 8
    for (int i = 0; i < kLinesAtOnce; ++i) {
      const Vec<Lane> factor = Splat(LoadBytes<Lane>(factors + i * line_stride));
      AddProducts(sums[i][0], left, factor), AddProducts(sums[i][1], right, factor);
    }
    factors += stride;
  }
}

// A block's keys and values as [token][feature], with the features padded to whole vectors.
struct WideBlock {
  float *keys, *values;
  int64_t key_stride, value_stride;

  template <class T>
  static void Widen(const T* const* from, int64_t tokens, int64_t features, float* to) {
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t d = 0; d < features; d += kLanes<float>, to += kLanes<float>)
        Store(to, LoadFirst(from[token] + d, features - d));
    }
  }

  template <class Lane, class T>
  void Fill(const Attention& a, const Block<T>& block) const {
    const int64_t tokens = RoundUp(block.count, kLinesAtOnce);
    if constexpr (kIsPaired<Lane>) {
      for (int64_t token = 0; token < tokens; ++token) {
        for (int64_t d = 0; d < a.key_dim; d += kLanes<BFloat16>) {
          StoreBytes(keys + token * key_stride + d / 2,
                     Paired::Along(block.keys[token] + d, a.key_dim - d));
        }
      }
    } else {
      Widen(block.keys, tokens, a.key_dim, keys);
    }
    Widen(block.values, block.count, a.value_dim, values);
  }
};

// kBandRows rows. `queries` and `weighted` lie as [feature][row].
template <class Lane>
struct Band {
  using Ints = Vec<int32_t>;

  float *queries, *weighted;
  Floats most[2], totals[2];
  float logit_factor;  // What is left of it, when the queries have been scaled.
  alignas(64) int32_t last_seen[kBandRows];

  // Takes the piece's rows from `first` on. The last is repeated to fill the band.
  void Start(const Attention& a, const Piece& piece, int64_t first, const WideBlock& wide,
             float* working) {
    queries = working, weighted = working + kBandRows * wide.key_stride;
    std::fill_n(weighted, kBandRows * wide.value_stride, 0.f);
    float query_factor = a.logit_factors[piece.head];
    if constexpr (kIsPaired<Lane>) {  // Only a power of two leaves them in bfloat16.
      int exponent;
      logit_factor = 2 * std::frexp(query_factor, &exponent);
      query_factor = std::ldexp(0.5f, exponent);
    }
    for (int half = 0; half < 2; ++half) {
      most[half] = Splat(std::numeric_limits<float>::lowest()), totals[half] = Floats{};
      int64_t places[kLanes<float>];
      for (int lane = 0; lane < kLanes<float>; ++lane) {
        const int64_t own = half * kLanes<float> + lane;
        const int64_t row = piece.first_row + std::min(first + own, piece.rows - 1);
        places[lane] = a.Place(piece.sequence, piece.head, row);
        last_seen[own] = a.LastSeen(piece.sequence, row);
      }
      for (int64_t d = 0; d < a.key_dim; d += kLanes<float>) {
        Floats square[kLanes<float>];
        for (int i = 0; i < kLanes<float>; ++i)
          square[i] = LoadQuery(a, places[i], d) * query_factor;
        Transpose(square);
        for (int i = 0; i < kLanes<float>; i += kInALane<Lane>) {
          float* to = queries + (d + i) / kInALane<Lane> * kBandRows + half * kLanes<float>;
          Store(to, kIsPaired<Lane> ? (Floats)PairOf(square[i], square[i + 1]) : square[i]);
        }
      }
    }
  }

  void Mask(const int32_t* positions, int64_t count, int32_t window, float* logits) const {
    for (int64_t i = 0; i < 2 * count; ++i, logits += kLanes<float>) {
      const Ints last = LoadBytes<Ints>(last_seen + i % 2 * kLanes<float>);
      const Words age = (Words)last - uint32_t(positions[i / 2]);
      Store(logits,
            last >= positions[i / 2] && age < uint32_t(window) ? Load(logits) : Splat(-INFINITY));
    }
  }

  // Turns one half's logits into weights, and returns the factor by which the earlier ones shrink.
  KL_INLINE Floats Weigh(int half, float* logits, int64_t count) {
    float *const begin = logits + half * kLanes<float>, *const end = begin + count * kBandRows;
    Floats largest = most[half];
    for (float* at = begin; at < end; at += kBandRows) largest = Max(Load(at), largest);
    const Floats decay = Exp(most[half] - largest);
    Floats sum = totals[half] * decay;
#pragma GCC unroll 4
    for (float* at = begin; at < end; at += kBandRows) {
      const Floats weights = Exp(Load(at) - largest);
      Store(at, weights);
      sum += weights;
    }
    most[half] = largest, totals[half] = sum;
    return decay;
  }

  void Add(const Attention& a, const WideBlock& wide, const int32_t* positions, int64_t count) {
    while (count > 0 && positions[count - 1] > last_seen[kBandRows - 1]) --count;
    if (count == 0 || positions[count - 1] <= last_seen[0] - a.window) return;
    alignas(64) float logits[kBlockTokens * kBandRows];
    for (int64_t token = 0; token < count; token += kLinesAtOnce) {
      Floats sums[kLinesAtOnce][2] = {};
      AddLines<Lane>(sums, wide.keys + token * wide.key_stride, wide.key_stride, 1, queries,
                     CeilDiv(a.key_dim, kInALane<Lane>));
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kLinesAtOnce; ++i) {
        const Floats dots = sums[i / 2][i % 2];
        Store(logits + token * kBandRows + i * kLanes<float>,
              kIsPaired<Lane> ? dots * logit_factor : dots);
      }
    }
    for (int64_t i = 0; a.soft_cap && i < count * kBandRows; i += kLanes<float>)
      Store(logits + i, SoftCap(Load(logits + i), a.soft_cap));
    const bool sees_all =
        positions[count - 1] <= last_seen[0] && positions[0] > last_seen[kBandRows - 1] - a.window;
    if (!sees_all) Mask(positions, count, a.window, logits);
    const Floats decays[2] = {Weigh(0, logits, count), Weigh(1, logits, count)};
    for (int64_t d = 0; d < a.value_dim; d += kLinesAtOnce) {
      float* const stored = weighted + d * kBandRows;
      Floats sums[kLinesAtOnce][2];
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kLinesAtOnce; ++i)
        sums[i / 2][i % 2] = Load(stored + i * kLanes<float>) * decays[i % 2];
      AddLines<float>(sums, wide.values + d, 1, wide.value_stride, logits, count);
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kLinesAtOnce; ++i)
        Store(stored + i * kLanes<float>, sums[i / 2][i % 2]);
    }
  }

  void Report(const Attention& a, int64_t rows, float* sums) const {
    const int64_t width = kFloatsOfSums + a.value_dim;
    for (int64_t first = 0; first < rows; first += kLanes<float>, sums += kLanes<float> * width) {
      const int64_t half = first / kLanes<float>, count = std::min(kLanes<float>, rows - first);
      for (int i = 0; i < count; ++i)
        sums[i * width] = most[half][i], sums[i * width + 1] = totals[half][i];
      for (int64_t d = 0; d < a.value_dim; d += kLanes<float>) {
        Floats square[kLanes<float>];
        for (int i = 0; i < kLanes<float>; ++i)
          square[i] = Load(weighted + (d + i) * kBandRows + first);
        Transpose(square);
        for (int i = 0; i < count; ++i)
          StoreFirst(sums + i * width + kFloatsOfSums + d, square[i], a.value_dim - d);
      }
    }
  }
};

template <class T, class Lane>
void SumManyRows(const Attention& a, const Piece& piece, float* working, float* sums) {
  const int64_t key_stride = RoundUp(a.key_dim, kLanes<float>);
  const int64_t value_stride = RoundUp(a.value_dim, kLanes<float>),
                both = key_stride + value_stride;
  const WideBlock wide{working, working + kBlockTokens * key_stride, key_stride, value_stride};
  const int64_t count = CeilDiv(piece.rows, kBandRows);
  Band<Lane> bands[kMostRows / kBandRows];
  for (int64_t i = 0; i < count; ++i)
    bands[i].Start(a, piece, i * kBandRows, wide, working + (kBlockTokens + i * kBandRows) * both);

  Block<T> blocks[2], *block = blocks, *next = blocks + 1;
  int64_t position = piece.begin;
  for (block->Fill(a, piece, position); block->count; std::swap(block, next)) {
    next->Fill(a, piece, position);
    wide.Fill<Lane>(a, *block);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t token = i; token < next->count; token += count) {
        for (int64_t d = 0; d < a.key_dim; d += 64 / sizeof(T))
          FetchFromMemory(next->keys[token] + d, 0);
        for (int64_t d = 0; d < a.value_dim; d += 64 / sizeof(T))
          FetchFromMemory(next->values[token] + d, 0);
      }
      bands[i].Add(a, wide, block->positions, block->count);
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    bands[i].Report(a, std::min(kBandRows, piece.rows - i * kBandRows),
                    sums + i * kBandRows * (kFloatsOfSums + a.value_dim));
  }
}
