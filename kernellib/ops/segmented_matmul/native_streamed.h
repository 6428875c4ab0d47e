// Products of a few rows, which read rhs once, where it lies. Included once for each instruction
// set. `rows` are those of lhs, as PackLines leaves them.

template <class Lane>
struct Stream {
  const Lane* rows;
  int64_t row_stride;
  Wide<Lane>* sums;
  int64_t sums_stride, m, k, n;
};

// Writes the sums of the even and of the odd lanes.
template <class W, int kBytes = kVectorBytes>
KL_INLINE void StoreAlternateSums(W* to, typename VectorOf<W, kBytes>::type vector) {
  if constexpr (kBytes > 2 * sizeof(W)) {
    typename VectorOf<W, kBytes / 2>::type halves[2];
    __builtin_memcpy(halves, &vector, kBytes);
    StoreAlternateSums<W, kBytes / 2>(to, halves[0] + halves[1]);
  } else {
    StoreBytes(to, vector);
  }
}

constexpr int kDottedRows = kVectorBytes == 64 ? 6 : 3, kDottedColumns = 4;

// Contiguous columns: a dot product for each output, with the lanes along the depth.
template <int kRows, class Reader, class Lane>
__attribute__((noinline)) void DotColumns(const Stream<Lane>& stream, const Reader& rhs,
                                          int64_t first_row, int64_t first_column) {
  using W = Wide<Lane>;
  constexpr int64_t kStep = kLanes<Lane> * Reader::kDepth;
  int64_t columns[kDottedColumns];
  for (int column = 0; column < kDottedColumns; ++column) {
    columns[column] = std::min(first_column + column, stream.n - 1);
  }
  const int64_t ahead = kDottedColumns * rhs.stride * std::max<int64_t>(sizeof *rhs.data, 2);
  const Lane* rows = stream.rows + first_row * stream.row_stride;
  Vec<W> sums[kRows][kDottedColumns] = {};
  const auto add = [&](int64_t k, int64_t depth) __attribute__((always_inline)) {
    if (kStep * sizeof *rhs.data >= 64 || k * sizeof *rhs.data % 64 == 0) {
      for (int64_t column : columns) FetchFromMemory(rhs.data + column * rhs.stride + k, ahead);
    }
    Vec<Lane> a[kRows];
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      a[row] = LoadBytes<Vec<Lane>>(rows + row * stream.row_stride);
    }
#pragma GCC unroll 4
    for (int column = 0; column < kDottedColumns; ++column) {
      const Vec<Lane> b = rhs.Along(columns[column], k, depth);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) AddProducts(sums[row][column], a[row], b);
    }
    rows += kLanes<Lane>;
  };
  int64_t k = 0;
  for (; k + kStep <= stream.k; k += kStep) add(k, kStep);
  if (k < stream.k) add(k, stream.k - k);
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
    for (int column = 0; column < kDottedColumns; column += 2) {
      const Vec<W> a = sums[row][column], b = sums[row][column + 1];
      StoreAlternateSums(
          stream.sums + (first_row + row) * stream.sums_stride + first_column + column,
          Shuffle<Zipped<0>>(a, b) + Shuffle<Zipped<1>>(a, b));
    }
  }
}

template <int kRows, class Reader, class Lane>
KL_INLINE void DotColumnsOf(int64_t rows, const Stream<Lane>& stream, const Reader& rhs,
                            int64_t row, int64_t column) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return DotColumnsOf<kRows - 1>(rows, stream, rhs, row, column);
  }
  DotColumns<kRows>(stream, rhs, row, column);
}

template <class Reader, class Lane>
void StreamColumns(const Stream<Lane>& stream, const Reader rhs) {
  const int64_t height = CeilDiv(stream.m, CeilDiv(stream.m, kDottedRows));
  for (int64_t column = 0; column < stream.n; column += kDottedColumns) {
    for (int64_t row = 0; row < stream.m; row += height) {
      DotColumnsOf<kDottedRows>(std::min(height, stream.m - row), stream, rhs, row, column);
    }
  }
}

// Contiguous rows of rhs: kGroup lanes of depth are added to the sums, which stay in the cache.
template <int kGroup, class Reader, class Lane>
KL_INLINE void AddRows(const Stream<Lane>& stream, const Reader& rhs, int64_t k, int64_t depth,
                       int64_t column, int64_t columns) {
  using W = Wide<Lane>;
  const int64_t row_bytes = rhs.stride * sizeof *rhs.data;
  const int64_t ahead = kGroup * (sizeof *rhs.data == 1 ? 3 : Reader::kDepth) * row_bytes;
  TwoVectors<Lane> b[kGroup];
#pragma GCC unroll 8
  for (int lane = 0; lane < kGroup; ++lane) {
    const int64_t row = k + lane * Reader::kDepth;
    const auto* line = rhs.data + row * rhs.stride + column;
    b[lane] = rhs.Across(row, column, depth, columns);
    FetchFromMemory(line, ahead);
    if (Reader::kDepth > 1) FetchFromMemory(line, ahead + row_bytes);
    if (2 * kLanes<Lane> * sizeof *line > 64) FetchFromMemory(line, ahead + 64);
  }
  for (int64_t row = 0; row < stream.m; ++row) {
    W* to = stream.sums + row * stream.sums_stride + column;
    Vec<W> left = Load(to), right = Load(to + kLanes<W>);
#pragma GCC unroll 8
    for (int lane = 0; lane < kGroup; ++lane) {
      const Vec<Lane> a = Splat(stream.rows[row * stream.row_stride + k / Reader::kDepth + lane]);
      AddProducts(left, a, b[lane].left);
      AddProducts(right, a, b[lane].right);
    }
    Store(to, left);
    Store(to + kLanes<W>, right);
  }
}

template <class Reader, class Lane>
void StreamRows(const Stream<Lane> stream, const Reader rhs) {
  constexpr int64_t kStep = kRowGroup * Reader::kDepth;
  constexpr int64_t kColumns = 2 * kLanes<Lane>;
  std::memset(stream.sums, 0, stream.m * stream.sums_stride * sizeof *stream.sums);
  const int64_t deep = stream.k / kStep * kStep, wide = stream.n / kColumns * kColumns;
  for (int64_t k = 0; k < deep; k += kStep) {
    const auto group = rhs.InGroupAt(k);
    for (int64_t column = 0; column < wide; column += kColumns) {
      AddRows<kRowGroup>(stream, group, k, kStep, column, kColumns);
    }
    if (wide < stream.n) AddRows<kRowGroup>(stream, group, k, kStep, wide, stream.n - wide);
  }
  for (int64_t k = deep; k < stream.k; k += Reader::kDepth) {
    for (int64_t column = 0; column < stream.n; column += kColumns) {
      AddRows<1>(stream, rhs, k, stream.k - k, column, stream.n - column);
    }
  }
}

template <class Reader>
void StreamWeights(const Stream<typename Reader::Lane>& stream, const Weights& rhs) {
  rhs.layout.lines_are_contiguous ? StreamColumns(stream, Reader::Of(rhs))
                                  : StreamRows(stream, Reader::Of(rhs));
}
