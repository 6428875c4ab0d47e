// Multiplies a few rows by quantised [k, n] weights, in float32, where those lie. Staging them
// would cost as much as the products. Included once for each instruction set.
//
// A word is then neighbouring columns at one depth, so each of its fields has a vector of sums
// whose columns lie a word apart. They are put in order at the end of each run.

constexpr int kLinesAtOnce = 4;  // They share a load and a store of a sum.
constexpr int64_t kLinesAhead = 16;

template <Format kFormat>
struct Streamer {
  static constexpr int kFields = 32 / BitsOf(kFormat);
  static constexpr int64_t kColumns = kFields * kLanes<float>;  // Of a vector of words.

  // `partial` lies as [row][field][lane], and `lhs` as [row][line].
  static KL_INLINE void AddLines(const Words (&lines)[kLinesAtOnce], const float* lhs, int64_t rows,
                                 float* partial) {
#pragma GCC unroll 4
    for (int field = 0; field < kFields; field += 2) {
      Floats weights[kLinesAtOnce][2];
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kLinesAtOnce; ++i)
        weights[i / 2][i % 2] = Field<kFormat>(lines[i / 2], field + i % 2);
      for (int64_t row = 0; row < rows; ++row) {
        float* to = partial + row * kColumns + field * kLanes<float>;
        Floats left = Load(to), right = Load(to + kLanes<float>);
#pragma GCC unroll 8
        for (int i = 0; i < kLinesAtOnce; ++i) {
          const Floats x = Splat(lhs[row * kLinesAtOnce + i]);
          left += x * weights[i][0], right += x * weights[i][1];
        }
        Store(to, left), Store(to + kLanes<float>, right);
      }
    }
  }

  template <int kRows>
  static void SumRun(const Product& p, const Task& task, int64_t begin, int64_t end,
                     float* partial) {
    const int64_t length = p.n * BitsOf(kFormat) / 8, rows = kRows ? kRows : task.rows;
    const int64_t first = task.begin * BitsOf(kFormat) / 8, last = task.end * BitsOf(kFormat) / 8;
    const char* from = static_cast<const char*>(p.rhs) + (task.group * p.k + begin) * length;
    for (int64_t k = begin; k < end; k += kLinesAtOnce, from += kLinesAtOnce * length) {
      float lhs[kMostStreamedRows * kLinesAtOnce], *to = partial;
      for (const Strip* strip = task.strips; strip < task.strips + task.strip_count; ++strip) {
        for (int64_t row = 0; row < strip->rows; ++row) {
          const int64_t at = (k / kChunk * strip->rows + row) * kChunk + k % kChunk;
          __builtin_memcpy(lhs + (strip->first - task.strips->first + row) * kLinesAtOnce,
                           strip->values + at * sizeof(float), kLinesAtOnce * sizeof(float));
        }
      }
      int64_t at = first;
      Words lines[kLinesAtOnce];
      const int64_t whole = k + kLinesAtOnce <= end ? last : first;
      for (; at + kVectorBytes <= whole; at += kVectorBytes, to += rows * kColumns) {
#pragma GCC unroll 8
        for (int i = 0; i < kLinesAtOnce; ++i) {
          lines[i] = LoadBytes<Words>(from + i * length + at);
          FetchFromMemory(from + i * length + at, kLinesAhead * length);
        }
        AddLines(lines, lhs, rows, to);
      }
      for (; at < last; at += kVectorBytes, to += rows * kColumns) {
#pragma GCC unroll 8
        for (int i = 0; i < kLinesAtOnce; ++i)
          lines[i] = k + i < end ? LoadWithin(from + i * length, at, length) : Words{};
        AddLines(lines, lhs, rows, to);
      }
    }
  }

  // Adds one row of a run to its sums, and clears it. The sums lie as [panel][row][column].
  static void AddRun(const Task& task, float* partial, const float* scales, const float* offsets,
                     float lhs_sum, float* sums) {
    const int64_t rows = task.rows, columns = task.end - task.begin;
    for (int64_t column = 0; column < columns; partial += rows * kColumns) {
      Floats fields[kFields], zipped[kFields];
#pragma GCC unroll 8
      for (int i = 0; i < kFields; ++i) {
        fields[i] = Load(partial + i * kLanes<float>) * kUnit<kFormat>;
        Store(partial + i * kLanes<float>, Floats{});
      }
#pragma GCC unroll 3
      for (int done = 1; done < kFields; done *= 2) {
#pragma GCC unroll 4
        for (int i = 0; i < kFields / 2; ++i) {
          zipped[2 * i] = Shuffle<Zipped<0>>(fields[i], fields[i + kFields / 2]);
          zipped[2 * i + 1] = Shuffle<Zipped<1>>(fields[i], fields[i + kFields / 2]);
        }
#pragma GCC unroll 8
        for (int i = 0; i < kFields; ++i) fields[i] = zipped[i];
      }
#pragma GCC unroll 8
      for (int i = 0; i < kFields; ++i, column += kLanes<float>) {
        if (column >= columns) break;
        float* to = sums + (column & -kPanelColumns) * rows + (column & (kPanelColumns - 1));
        const Floats added = Load(to) + fields[i] * Load(scales + column);
        Store(to, offsets ? added + lhs_sum * Load(offsets + column) : added);
      }
    }
  }

  static void Of(const Product& p, const Movers& movers, const Task& task, float* sums) {
    const int64_t floats = StreamedFloats(task);
    alignas(64) float scales[kMostWideColumns], offsets[kMostWideColumns];
    float* const partial = sums + floats;
    std::fill_n(sums, 2 * floats, 0.f);
    for (int64_t k = 0, run = 0; k < p.k; k += p.run, ++run) {
      if (k % p.block_size == 0) {
        movers.widen_scales(p.scales, task, k / p.block_size, scales);
        if (p.offsets.data) movers.widen_offsets(p.offsets, task, k / p.block_size, offsets);
      }
      (task.rows == 1 ? SumRun<1> : SumRun<0>)(p, task, k, std::min(k + p.run, p.k), partial);
      for (const Strip* strip = task.strips; strip < task.strips + task.strip_count; ++strip) {
        for (int64_t own = 0, row = strip->first - task.strips->first; own < strip->rows;
             ++own, ++row) {
          const float lhs_sum = p.offsets.data ? strip->terms[run * strip->rows + own].sum : 0;
          AddRun(task, partial + row * kColumns, scales, p.offsets.data ? offsets : nullptr,
                 lhs_sum, sums + row * kPanelColumns);
        }
      }
    }
  }
};
