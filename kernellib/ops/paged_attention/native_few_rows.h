// The sums of a piece with few rows, as in decoding. The lanes run along the features, which are
// read where they lie. Included once for each instruction set.
//
// Rows are taken in tiles of up to four. A tile's logits lie as [token][row], so that a vector of
// them repeats the rows, and needs no shuffle until its block ends.

constexpr int64_t kMostTileRows = 4;
// Features are loaded a pair of vectors at a time.
constexpr int64_t kPair = 2 * kLanes<float>;

// A whole pair of bfloat16 is split into its even and odd features, which takes no shuffle.
template <class T, bool kIsWhole = true>
KL_INLINE void LoadPair(const T* from, int64_t count, Floats& first, Floats& second) {
  if constexpr (!kIsWhole) {
    first = LoadFirst(from, count);
    second =
        count > kLanes<float> ? LoadFirst(from + kLanes<float>, count - kLanes<float>) : Floats{};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const Words both = LoadBytes<Words>(from);
    first = (Floats)(both << 16), second = (Floats)(both & 0xffff0000);
  } else {
    first = Load(from), second = Load(from + kLanes<float>);
  }
}

// Keeps the compiler from loading it again for each use.
KL_INLINE Floats InRegister(Floats x) {
#if KL_X86_BITS
  asm("" : "+v"(x));
#endif
  return x;
}

// Where LoadPair puts a feature.
template <class T>
KL_INLINE int64_t LaneOf(uint64_t feature, uint64_t features) {
  if (!std::is_same_v<T, BFloat16> || feature >= features / kPair * kPair) return feature;
  return feature / kPair * kPair + feature % 2 * kLanes<float> + feature % kPair / 2;
}

// `queries` and `weighted` lie as [pair][row][kPair].
template <class T, int kUsed>
struct Tile {
  static constexpr int kRows = kUsed == 3 ? 4 : kUsed;   // A spare row costs no products.
  static constexpr int kTokens = kLanes<float> / kRows;  // In a vector of logits.
  static constexpr int kAtOnce = std::min(kTokens, 2);   // Keys that share the load of a query.
  static constexpr int kPairs =                          // Of a value, in one pass over a block.
      kRows == 4 && kVectorBytes == 64 ? 2 : kMostTileRows / kRows;
  static constexpr int LinesOf(int pairs) { return CeilDiv(pairs * kPair * sizeof(T), 64); }

  // How often a whole block calls on the fetcher, at most.
  static int64_t Turns(const Attention& a) {
    const int64_t pairs = CeilDiv(a.value_dim, kPair), whole = a.value_dim / kPair / kPairs;
    return kBlockTokens / kTokens * CeilDiv(a.key_dim, kPair) * LinesOf(kTokens) +
           kBlockTokens * (whole * LinesOf(kPairs) + (pairs - whole * kPairs) * LinesOf(1));
  }

  float *queries, *weighted;
  Floats most, totals;
  int64_t last_seen[kRows];

  template <bool kIsWhole>
  KL_INLINE void AddProducts(const T* const* keys, int64_t at, int64_t count, Floats* sums,
                             Fetcher& fetcher) const {
    fetcher.Next<LinesOf(kTokens)>();
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; token += kAtOnce) {
      Floats halves[2][kAtOnce];
#pragma GCC unroll 2
      for (int i = 0; i < kAtOnce; ++i) {
        LoadPair<T, kIsWhole>(keys[token + i] + at, count, halves[0][i], halves[1][i]);
      }
#pragma GCC unroll 8
      for (int n = 0; n < 2 * kUsed; ++n) {
        const int half = n / kUsed, row = n % kUsed;
        const Floats query =
            InRegister(Load(queries + at * kRows + row * kPair + half * kLanes<float>));
#pragma GCC unroll 2
        for (int i = 0; i < kAtOnce; ++i)
          sums[(token + i) * kRows + row] += halves[half][i] * query;
      }
    }
  }

  KL_INLINE Floats Logits(const T* const* keys, int64_t features, Fetcher& fetcher) const {
    Floats sums[kLanes<float>] = {};
    int64_t at = 0;
    for (; at + kPair <= features; at += kPair) AddProducts<true>(keys, at, kPair, sums, fetcher);
    if (__builtin_expect(at < features, 0))
      AddProducts<false>(keys, at, features - at, sums, fetcher);
    return SumOfEach(sums);
  }

  void Mask(const Block<T>& block, int64_t window, float* logits) const {
    const bool sees_all = block.positions[block.count - 1] <= last_seen[0] &&
                          block.positions[0] > last_seen[kRows - 1] - window;
    for (int64_t i = sees_all ? block.count : 0; i < RoundUp(block.count, kTokens); ++i) {
      for (int row = 0; row < kRows; ++row) {
        const int64_t age = i < block.count ? last_seen[row] - block.positions[i] : -1;
        if (age < 0 || age >= window) logits[i * kRows + row] = -INFINITY;
      }
    }
  }

  // Turns logits into weights, and returns the factor by which the earlier ones shrink.
  KL_INLINE Floats Weigh(float* logits, int64_t count) {
    Floats largest = most;
    for (int64_t i = 0; i < count; i += kLanes<float>) largest = Max(Load(logits + i), largest);
    largest = MaxOfEvery<kRows>(largest);
    const Floats decay = Exp(most - largest);
    Floats sum = totals * decay;
    for (int64_t i = 0; i < count; i += kLanes<float>) {
      const Floats weights = Exp(Load(logits + i) - largest);
      Store(logits + i, weights);
      sum += weights;
    }
    most = largest, totals = sum;
    return decay;
  }

  template <int kCount, bool kIsWhole>
  KL_INLINE void AddValues(const Block<T>& block, const float* weights, Floats decay, int64_t at,
                           int64_t count, Fetcher& fetcher) const {
    constexpr int kSums = 2 * kCount * kRows;
    float* const stored = weighted + at * kRows;
    Floats sums[kSums];
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) {
      if (i / 2 % kRows < kUsed) sums[i] = Load(stored + i * kLanes<float>) * decay[i / 2 % kRows];
    }
    for (int64_t token = 0; token < block.count; ++token) {
      fetcher.Next<LinesOf(kCount)>();
#pragma GCC unroll 4
      for (int pair = 0; pair < kCount; ++pair) {
        Floats first, second;
        LoadPair<T, kIsWhole>(block.values[token] + at + pair * kPair, count, first, second);
#pragma GCC unroll 4
        for (int row = 0; row < kUsed; ++row) {
          sums[2 * (pair * kRows + row)] += first * weights[token * kRows + row];
          sums[2 * (pair * kRows + row) + 1] += second * weights[token * kRows + row];
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) {
      if (i / 2 % kRows < kUsed) Store(stored + i * kLanes<float>, sums[i]);
    }
  }

  // Returns the fetcher as it has moved on. It is passed by value, to stay in registers.
  Fetcher Add(const Attention& a, const Block<T>& block, Fetcher fetcher) {
    if (block.positions[0] > last_seen[kRows - 1]) return fetcher;
    if (block.positions[block.count - 1] <= last_seen[0] - a.window) return fetcher;
    alignas(64) float logits[kBlockTokens * kRows];
    const int64_t count = block.count * kRows, key_dim = a.key_dim, value_dim = a.value_dim;
    for (int64_t i = 0; i < count; i += kLanes<float>) {
      Store(logits + i, Logits(block.keys + i / kRows, key_dim, fetcher));
    }
    for (int64_t i = 0; a.soft_cap && i < count; i += kLanes<float>) {
      Store(logits + i, SoftCap(Load(logits + i), a.soft_cap));
    }
    Mask(block, a.window, logits);
    const Floats decay = Weigh(logits, count);
    int64_t at = 0;
    for (; at + kPairs * kPair <= value_dim; at += kPairs * kPair) {
      AddValues<kPairs, true>(block, logits, decay, at, kPair, fetcher);
    }
    for (; at + kPair <= value_dim; at += kPair)
      AddValues<1, true>(block, logits, decay, at, kPair, fetcher);
    if (at < value_dim) AddValues<1, false>(block, logits, decay, at, value_dim - at, fetcher);
    return fetcher;
  }

  static int64_t Place(int row, int64_t feature, int64_t features) {
    const uint64_t lane = LaneOf<T>(feature, features);
    return (lane / kPair * kRows + row) * kPair + lane % kPair;
  }

  // Takes the piece's rows from `first` on. `working` holds zeros.
  void Start(const Attention& a, const Piece& piece, int64_t first, float* working) {
    queries = working, weighted = working + kRows * RoundUp(a.key_dim, kPair);
    most = Splat(std::numeric_limits<float>::lowest()), totals = Floats{};
    const float factor = a.logit_factors[piece.head];
    for (int own = 0; own < kRows; ++own) {
      const int64_t row = piece.first_row + first + std::min(own, kUsed - 1);
      const int64_t place = a.Place(piece.sequence, piece.head, row);
      last_seen[own] = a.LastSeen(piece.sequence, row);
      for (int64_t d = 0; own < kUsed && d < a.key_dim; d += kLanes<float>) {
        const Floats query = LoadQuery(a, place, d) * factor;
        for (int64_t lane = 0; lane < std::min(kLanes<float>, a.key_dim - d); ++lane)
          queries[Place(own, d + lane, a.key_dim)] = query[lane];
      }
    }
  }

  void Report(const Attention& a, float* sums) const {
    for (int own = 0; own < kUsed; ++own, sums += kFloatsOfSums + a.value_dim) {
      sums[0] = most[own], sums[1] = 0;
      for (int lane = own; lane < kLanes<float>; lane += kRows) sums[1] += totals[lane];
      for (int64_t d = 0; d < a.value_dim; ++d)
        sums[kFloatsOfSums + d] = weighted[Place(own, d, a.value_dim)];
    }
  }
};

// `kRest` is the number of rows past the last whole tile.
template <class T, int kRest>
void SumFewRows(const Attention& a, const Piece& piece, float* working, uintptr_t* lines,
                float* sums) {
  using Whole = Tile<T, kMostTileRows>;
  using Rest = Tile<T, kRest ? kRest : kMostTileRows>;
  const int64_t count = piece.rows / kMostTileRows, width = kFloatsOfSums + a.value_dim;
  const int64_t floats = kMostTileRows * (RoundUp(a.key_dim, kPair) + RoundUp(a.value_dim, kPair));
  std::fill_n(working, (count + (kRest > 0)) * floats, 0.f);
  Whole tiles[kMostRows / kMostTileRows];
  Rest rest;
  for (int64_t i = 0; i < count; ++i)
    tiles[i].Start(a, piece, i * kMostTileRows, working + i * floats);
  if (kRest) rest.Start(a, piece, count * kMostTileRows, working + count * floats);

  Block<T> blocks[2], *block = blocks, *next = blocks + 1;
  int64_t position = piece.begin;
  const int64_t turns = count * Whole::Turns(a) + (kRest ? Rest::Turns(a) : 0);
  for (block->Fill(a, piece, position); block->count; std::swap(block, next)) {
    next->Fill(a, piece, position);
    Fetcher fetcher = Fetcher::Of(a, *next, lines, turns);
    for (int64_t i = 0; i < count; ++i) fetcher = tiles[i].Add(a, *block, fetcher);
    if (kRest) rest.Add(a, *block, fetcher);
  }

  for (int64_t i = 0; i < count; ++i) tiles[i].Report(a, sums + i * kMostTileRows * width);
  if (kRest) rest.Report(a, sums + count * kMostTileRows * width);
}
