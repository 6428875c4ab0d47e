// Reads a piece's queries, and walks its tokens in blocks, through the page table. Included once
// for each instruction set.

// The features of the query at `place`, from `feature` on.
KL_INLINE Floats LoadQuery(const Attention& a, int64_t place, int64_t feature) {
  const int64_t at = place * a.key_dim + feature, left = a.key_dim - feature;
  return a.has_bfloat16_queries ? LoadFirst(static_cast<const BFloat16*>(a.queries) + at, left)
                                : LoadFirst(static_cast<const float*>(a.queries) + at, left);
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
