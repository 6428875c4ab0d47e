// Multiplies a block of a few rows, too few to repay packing rhs. It reads rhs from memory once,
// where it lies. `rows` are those of lhs, as PackLines leaves them, and `sums` lie as
// [row][column]. Included once for each instruction set.
//
// Where the columns of rhs are contiguous, StreamColumns takes dot products with kDottedColumns of
// them at a time. Where its rows are, StreamRows adds multiples of a group of them to the sums at
// a time, so that they share one load and one store of each sum.

template <class Lane>
struct Stream {
  const Lane* rows;
  int64_t row_stride;
  Wide<Lane>* sums;
  int64_t sums_stride, m, k, n;
};

// The sums of the even and of the odd lanes.
template <class W, int kBytes = kVectorBytes>
KL_INLINE auto AlternateSums(typename VectorOf<W, kBytes>::type vector) {
  if constexpr (kBytes > 2 * sizeof(W)) {
    typename VectorOf<W, kBytes / 2>::type halves[2];
    __builtin_memcpy(halves, &vector, kBytes);
    return AlternateSums<W, kBytes / 2>(halves[0] + halves[1]);
  } else {
    return vector;
  }
}

constexpr int kDottedRows = kVectorBytes == 64 ? 6 : 3, kDottedColumns = 4;

// Contiguous columns: a dot product for each output, with the lanes along the depth.
template <int kRows, class Reader, class Lane>
__attribute__((noinline)) void DotColumns(const Stream<Lane>& stream, const Reader& rhs,
                                          int64_t first_row, int64_t group) {
  using W = Wide<Lane>;
  constexpr int64_t kStep = kLanes<Lane> * Reader::kDepth, kLine = 64 / sizeof *rhs.data;
  // Columns that lie far apart are each one long stream, which gets more from memory. With 64-byte
  // vectors and several passes, it is better to fetch the next neighbours while these are reused.
  const bool lie_apart = kVectorBytes < 64 || stream.m <= kDottedRows;
  int64_t columns[kDottedColumns];
  for (int i = 0; i < kDottedColumns; ++i) {
    const int64_t column =
        lie_apart ? group + i * CeilDiv(stream.n, kDottedColumns) : group * kDottedColumns + i;
    columns[i] = std::min(column, stream.n - 1);
  }
  const int64_t ahead = lie_apart ? 512 : kDottedColumns * rhs.stride * sizeof *rhs.data;
  const Lane* rows = stream.rows + first_row * stream.row_stride;
  Vec<W> sums[kRows][kDottedColumns] = {};
  const auto add = [&](int64_t k, int64_t depth) __attribute__((always_inline)) {
    Vec<Lane> a[kRows];
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      a[row] = LoadBytes<Vec<Lane>>(rows + row * stream.row_stride + uint64_t(k) / Reader::kDepth);
    }
#pragma GCC unroll 4
    for (int column = 0; column < kDottedColumns; ++column) {
      const Vec<Lane> b = rhs.Along(columns[column], k, depth);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) AddProducts(sums[row][column], a[row], b);
    }
  };
  int64_t k = 0;
  for (const int64_t whole = stream.k - stream.k % kStep; k < whole;) {
#pragma GCC unroll 4
    for (int64_t column : columns) {
      const auto* line = rhs.data + column * rhs.stride + k;
      lie_apart ? PrefetchAhead(line, ahead) : FetchFromMemory(line, ahead);
    }
    for (const int64_t stop = std::min(k + kLine, whole); k < stop; k += kStep) add(k, kStep);
  }
  if (k < stream.k) add(k, stream.k - k);
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    W* to = stream.sums + (first_row + row) * stream.sums_stride;
#pragma GCC unroll 2
    for (int column = 0; column < kDottedColumns; column += 2) {
      const Vec<W> a = sums[row][column], b = sums[row][column + 1];
      const auto both = AlternateSums<W>(Shuffle<Zipped<0>>(a, b) + Shuffle<Zipped<1>>(a, b));
      to[columns[column]] = both[0], to[columns[column + 1]] = both[1];
    }
  }
}

template <int kRows, class Reader, class Lane>
KL_INLINE void DotColumnsOf(int64_t rows, const Stream<Lane>& stream, const Reader& rhs,
                            int64_t row, int64_t group) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return DotColumnsOf<kRows - 1>(rows, stream, rhs, row, group);
  }
  DotColumns<kRows>(stream, rhs, row, group);
}

template <class Reader, class Lane>
void StreamColumns(const Stream<Lane>& stream, const Reader rhs) {
  const int64_t height = CeilDiv(stream.m, CeilDiv(stream.m, kDottedRows));
  for (int64_t group = 0; group < CeilDiv(stream.n, kDottedColumns); ++group) {
    for (int64_t row = 0; row < stream.m; row += height) {
      DotColumnsOf<kDottedRows>(std::min(height, stream.m - row), stream, rhs, row, group);
    }
  }
}

// In lanes of depth: the rows of rhs that are added together, and the bytes to those to fetch.
struct RowGroup {
  int64_t first, apart, ahead;

  KL_INLINE int64_t operator[](int i) const { return first + i * apart; }
};

template <int kGroup, class Reader>
KL_INLINE void FetchRows(const Reader& rhs, RowGroup group, int64_t column) {
#pragma GCC unroll 8
  for (int i = 0; i < kGroup; ++i) {
#pragma GCC unroll 2
    for (int part = 0; part < Reader::kDepth; ++part) {
      const int64_t row = group[i] * Reader::kDepth + part;
      FetchFromMemory(rhs.data + row * rhs.stride + column, group.ahead);
    }
  }
}

// Contiguous rows of rhs are added to the sums, which stay in the cache. `factor(row, i)` is the
// lane of lhs for the group's row i.
template <int kGroup, class Reader, class Lane, class Factor>
KL_INLINE void AddRows(const Stream<Lane>& stream, int64_t m, const Reader& rhs, RowGroup group,
                       int64_t depth, int64_t column, int64_t columns, Factor factor) {
  using W = Wide<Lane>;
  TwoVectors<Lane> b[kGroup];
#pragma GCC unroll 8
  for (int i = 0; i < kGroup; ++i) {
    b[i] = rhs.Across(group[i] * Reader::kDepth, column, depth, columns);
  }
  for (int64_t row = 0; row < m; ++row) {
    W* to = stream.sums + row * stream.sums_stride + column;
    Vec<W> left = Load(to), right = Load(to + kLanes<W>);
#pragma GCC unroll 8
    for (int i = 0; i < kGroup; ++i) {
      const Vec<Lane> a = factor(row, i);
      AddProducts(left, a, b[i].left);
      AddProducts(right, a, b[i].right);
    }
    Store(to, left);
    Store(to + kLanes<W>, right);
  }
}

template <int kRowGroup, class Reader, class Lane>
void StreamRows(const Stream<Lane> stream, const Reader rhs) {
  constexpr int64_t kDepth = Reader::kDepth, kColumns = 2 * kLanes<Lane>;
  constexpr int64_t kLine = 64 / sizeof *rhs.data, kWidth = std::max(kColumns, kLine);
  const int64_t groups = stream.k / (kRowGroup * kDepth), row_bytes = rhs.stride * 64 / kLine;
  RowGroup group{0, groups, (CeilDiv(32 * kLine, stream.n) + 1) * row_bytes};
  const auto loaded = [&](int64_t row, int i) __attribute__((always_inline)) {
    return Splat(stream.rows[row * stream.row_stride + group[i]]);
  };
  const int64_t wide = stream.n / kWidth * kWidth;
  const auto add_wide = [&](int64_t m, auto factor) __attribute__((always_inline)) {
    for (int64_t first = 0; first < wide; first += kWidth) {
      for (int64_t at = 0; at < kWidth; at += kLine) FetchRows<kRowGroup>(rhs, group, first + at);
      for (int64_t at = first; at < first + kWidth; at += kColumns) {
        AddRows<kRowGroup>(stream, m, rhs, group, kDepth, at, kColumns, factor);
      }
    }
  };
  std::memset(stream.sums, 0, stream.m * stream.sums_stride * sizeof *stream.sums);
  for (int64_t done = 0; done < groups; ++done, ++group.first) {
    if (stream.m == 1) {  // Its lanes stay in registers.
      Vec<Lane> held[kRowGroup];
#pragma GCC unroll 8
      for (int i = 0; i < kRowGroup; ++i) held[i] = loaded(0, i);
      add_wide(1, [&](int64_t, int i) __attribute__((always_inline)) { return held[i]; });
    } else {
      add_wide(stream.m, loaded);
    }
    for (int64_t at = wide; at < stream.n; at += kColumns) {
      FetchRows<kRowGroup>(rhs, group, at);
      AddRows<kRowGroup>(stream, stream.m, rhs, group, kDepth, at, stream.n - at, loaded);
    }
  }
  for (group.first = groups * kRowGroup; group.first * kDepth < stream.k; ++group.first) {
    const int64_t depth = stream.k - group.first * kDepth;
    for (int64_t at = 0; at < stream.n; at += kColumns) {
      AddRows<1>(stream, stream.m, rhs, group, depth, at, stream.n - at, loaded);
    }
  }
}

template <class Reader>
void StreamWeights(const Stream<typename Reader::Lane>& stream, const Weights& rhs) {
  if (rhs.layout.lines_are_contiguous) return StreamColumns(stream, Reader::Of(rhs));
  // Four streams get the most from memory. More rows of lhs gain from sharing their sums' loads.
  if constexpr (kVectorBytes == 64) {
    if (stream.m > 4) return StreamRows<8>(stream, Reader::Of(rhs));
  }
  StreamRows<4 / Reader::kDepth>(stream, Reader::Of(rhs));
}
