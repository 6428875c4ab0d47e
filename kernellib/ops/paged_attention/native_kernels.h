// Computes the sums of one Piece: for each row, its largest logit, the total of its weights and its
// weighted values. Included once for each instruction set.
//
// It is an online softmax over blocks of kBlockTokens tokens: when a block raises a row's largest
// logit, the earlier sums shrink by exp(old - new). A block stays in cache while every row of the
// piece uses it, so the query heads of a KV head share one read of it from memory.
//
// Rows are taken in tiles of kRows. A tile's logits lie as [token][row], so that a vector of them
// repeats the rows, and needs no shuffle until its block ends.

#include "kernellib/ops/paged_attention/native_math.h"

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

// The next stored tokens of a piece. The last is repeated to fill a vector.
template <class T>
struct Block {
  const T *keys[kBlockTokens], *values[kBlockTokens];
  int32_t positions[kBlockTokens];
  int64_t count;

  // Takes tokens from `position` on, and moves that past them.
  void Fill(const Attention& a, const Piece& piece, int64_t& position) {
    int64_t taken = 0;
    while (taken < kBlockTokens && position < piece.end) {
      const int64_t column = position / a.page_size, row = position - column * a.page_size;
      const int64_t page = a.table[piece.sequence * a.columns + column];
      if (page < 0) {
        position += a.page_size - row;
        continue;
      }
      const int64_t run = std::min({a.page_size - row, piece.end - position, kBlockTokens - taken});
      const int64_t token = piece.head * a.head_stride + (page * a.page_size + row) * a.slot_stride;
      for (int64_t i = 0; i < run; ++i) {
        keys[taken + i] = static_cast<const T*>(a.keys) + (token + i * a.slot_stride) * a.key_dim;
        values[taken + i] =
            static_cast<const T*>(a.values) + (token + i * a.slot_stride) * a.value_dim;
        positions[taken + i] = position + i;
      }
      taken += run, position += run;
    }
    count = taken;
    for (; taken % kLanes<float>; ++taken)
      keys[taken] = keys[count - 1], values[taken] = values[count - 1];
  }
};

// Fetches the next block while this one is worked on. It asks for a line at a time, at an even
// pace: a burst would stall the arithmetic until memory had answered.
struct Fetcher {
  static constexpr int kFraction = 16;
  const uintptr_t* lines;
  int64_t at, step;  // In lines, with kFraction bits after the point.

  // Its whole list takes `turns` calls of Next.
  template <class T>
  static Fetcher Of(const Attention& a, const Block<T>& block, uintptr_t* lines, int64_t turns) {
    uintptr_t* end = lines;
    *lines = reinterpret_cast<uintptr_t>(lines);  // In case the block is empty.
    const int64_t key_bytes = a.key_dim * sizeof(T), value_bytes = a.value_dim * sizeof(T);
    const int64_t half = CeilDiv(block.count, 2);
    // Four streams at once get more from memory than one after another.
    for (int64_t first = 0; first < half; ++first) {
      for (int64_t byte = 0; byte < std::max(key_bytes, value_bytes); byte += 64) {
#pragma GCC unroll 2
        for (const int64_t token : {first, std::min(first + half, block.count - 1)}) {
          if (byte < key_bytes) *end++ = reinterpret_cast<uintptr_t>(block.keys[token]) + byte;
          if (byte < value_bytes) *end++ = reinterpret_cast<uintptr_t>(block.values[token]) + byte;
        }
      }
    }
    return {lines, 0, ((end - lines) << kFraction) / turns};
  }

  template <int kTimes>
  KL_INLINE void Next() {
#pragma GCC unroll 16
    for (int i = 0; i < kTimes; ++i, at += step) {
      FetchFromMemory(reinterpret_cast<const void*>(lines[at >> kFraction]), 0);
    }
  }
};

// `queries` and `weighted` lie as [pair][row][kPair].
template <class T, int kRows>
struct Tile {
  static constexpr int kTokens = kLanes<float> / kRows;  // In a vector of logits.
  static constexpr int kAtOnce = std::min(kTokens, 2);   // Keys that share the load of a query.
  static constexpr int kPairs = kMostTileRows / kRows;   // Of a value, in one pass over a block.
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
      for (int n = 0; n < 2 * kRows; ++n) {
        const int half = n / kRows, row = n % kRows;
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
    for (int i = 0; i < kSums; ++i)
      sums[i] = Load(stored + i * kLanes<float>) * decay[i / 2 % kRows];
    for (int64_t token = 0; token < block.count; ++token) {
      fetcher.Next<LinesOf(kCount)>();
#pragma GCC unroll 4
      for (int pair = 0; pair < kCount; ++pair) {
        Floats first, second;
        LoadPair<T, kIsWhole>(block.values[token] + at + pair * kPair, count, first, second);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          sums[2 * (pair * kRows + row)] += first * weights[token * kRows + row];
          sums[2 * (pair * kRows + row) + 1] += second * weights[token * kRows + row];
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) Store(stored + i * kLanes<float>, sums[i]);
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
};

inline int64_t WorkingFloats(const Attention& a, int64_t rows) {
  return RoundUp(rows, kMostTileRows) * (RoundUp(a.key_dim, kPair) + RoundUp(a.value_dim, kPair));
}

template <class T, int kRows>
void SumInTiles(const Attention& a, const Piece& piece, float* working, uintptr_t* lines,
                float* sums) {
  using Own = Tile<T, kRows>;
  Own tiles[kRows < kMostTileRows ? 1 : kMostRows / kRows];
  const int64_t count = CeilDiv(piece.rows, kRows), key_floats = kRows * RoundUp(a.key_dim, kPair);
  std::fill_n(working, WorkingFloats(a, piece.rows), 0.f);
  for (int64_t i = 0; i < count; ++i, working += key_floats + kRows * RoundUp(a.value_dim, kPair)) {
    tiles[i] = {
        working, working + key_floats, Splat(std::numeric_limits<float>::lowest()), Floats{}, {}};
    for (int own = 0; own < kRows; ++own) {  // The last row is repeated to fill a tile.
      const int64_t row = piece.first_row + std::min(i * kRows + own, piece.rows - 1);
      const float* query = a.queries + a.Place(piece.sequence, piece.head, row) * a.key_dim;
      const float factor = a.logit_factors[piece.head];
      tiles[i].last_seen[own] = a.LastSeen(piece.sequence, row);
      for (int64_t d = 0; d < a.key_dim; ++d)
        working[Own::Place(own, d, a.key_dim)] = query[d] * factor;
    }
  }

  Block<T> blocks[2], *block = blocks, *next = blocks + 1;
  int64_t position = piece.begin;
  for (block->Fill(a, piece, position); block->count; std::swap(block, next)) {
    next->Fill(a, piece, position);
    Fetcher fetcher = Fetcher::Of(a, *next, lines, count * Own::Turns(a));
    for (int64_t i = 0; i < count; ++i) fetcher = tiles[i].Add(a, *block, fetcher);
  }

  for (int64_t i = 0; i < piece.rows; ++i, sums += kFloatsOfSums + a.value_dim) {
    const Own& tile = tiles[i / kRows];
    const int own = i % kRows;
    sums[0] = tile.most[own], sums[1] = 0;
    for (int lane = own; lane < kLanes<float>; lane += kRows) sums[1] += tile.totals[lane];
    for (int64_t d = 0; d < a.value_dim; ++d) {
      sums[kFloatsOfSums + d] = tile.weighted[Own::Place(own, d, a.value_dim)];
    }
  }
}

template <class T>
void SumPiece(const Attention& a, const Piece& piece, float* working, uintptr_t* lines,
              float* sums) {
  if (piece.rows == 1) return SumInTiles<T, 1>(a, piece, working, lines, sums);
  if (piece.rows == 2) return SumInTiles<T, 2>(a, piece, working, lines, sums);
  SumInTiles<T, kMostTileRows>(a, piece, working, lines, sums);
}
