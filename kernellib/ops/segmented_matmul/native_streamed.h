// Products of a few rows, which read rhs once, where it lies. Included once for each instruction
// set. `rows` are those of lhs, as PackLines leaves them.

template <class Lanes>
struct Stream {
  const typename Lanes::Lane* rows;
  int64_t row_stride;
  const typename Lanes::Element* rhs;
  int64_t rhs_stride;
  Wide<typename Lanes::Element>* sums;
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
template <int kRows, class Lanes>
__attribute__((noinline)) void DotColumns(const Stream<Lanes>& stream, int64_t first_row,
                                          int64_t first_column) {
  using Lane = typename Lanes::Lane;
  using T = typename Lanes::Element;
  using W = Wide<T>;
  constexpr int64_t kStep = kLanes<Lane> * Lanes::kDepth;
  const T* columns[kDottedColumns];
  for (int column = 0; column < kDottedColumns; ++column) {
    columns[column] =
        stream.rhs + std::min(first_column + column, stream.n - 1) * stream.rhs_stride;
  }
  const int64_t ahead = kDottedColumns * stream.rhs_stride * sizeof(T);
  const Lane* rows = stream.rows + first_row * stream.row_stride;
  Vec<W> sums[kRows][kDottedColumns] = {};
  const auto add = [&](int64_t k, int64_t depth) __attribute__((always_inline)) {
    Vec<Lane> a[kRows];
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      a[row] = LoadBytes<Vec<Lane>>(rows + row * stream.row_stride);
    }
#pragma GCC unroll 4
    for (int column = 0; column < kDottedColumns; ++column) {
      FetchFromMemory(columns[column] + k, ahead);
      const Vec<Lane> b = Lanes::Along(columns[column] + k, depth);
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

template <class Lanes, int kRows = kDottedRows>
KL_INLINE void DotColumnsOf(int64_t rows, const Stream<Lanes>& stream, int64_t row,
                            int64_t column) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return DotColumnsOf<Lanes, kRows - 1>(rows, stream, row, column);
  }
  DotColumns<kRows>(stream, row, column);
}

template <class Lanes>
void StreamColumns(const Stream<Lanes>& stream) {
  const int64_t height = CeilDiv(stream.m, CeilDiv(stream.m, kDottedRows));
  for (int64_t column = 0; column < stream.n; column += kDottedColumns) {
    for (int64_t row = 0; row < stream.m; row += height) {
      DotColumnsOf(std::min(height, stream.m - row), stream, row, column);
    }
  }
}

// Contiguous rows of rhs: kGroup lanes of depth are added to the sums, which stay in the cache.
template <int kGroup, class Lanes>
KL_INLINE void AddRows(const Stream<Lanes> stream, int64_t k, int64_t depth, int64_t column,
                       int64_t columns) {
  using Lane = typename Lanes::Lane;
  using T = typename Lanes::Element;
  using W = Wide<T>;
  const int64_t ahead = kGroup * Lanes::kDepth * stream.rhs_stride * sizeof(T);
  TwoVectors<Lane> b[kGroup];
  const T* from = stream.rhs + k * stream.rhs_stride + column;
#pragma GCC unroll 8
  for (int lane = 0; lane < kGroup; ++lane) {
    const T* line = from + lane * Lanes::kDepth * stream.rhs_stride;
    b[lane] = Lanes::Across(line, stream.rhs_stride, depth, columns);
    FetchFromMemory(line, ahead);
    if (Lanes::kDepth > 1) FetchFromMemory(line, ahead + stream.rhs_stride * sizeof(T));
    if (2 * kLanes<Lane> * sizeof(T) > 64) FetchFromMemory(line, ahead + 64);
  }
  for (int64_t row = 0; row < stream.m; ++row) {
    W* to = stream.sums + row * stream.sums_stride + column;
    Vec<W> left = Load(to), right = Load(to + kLanes<W>);
#pragma GCC unroll 8
    for (int lane = 0; lane < kGroup; ++lane) {
      const Vec<Lane> a = Splat(stream.rows[row * stream.row_stride + k / Lanes::kDepth + lane]);
      AddProducts(left, a, b[lane].left);
      AddProducts(right, a, b[lane].right);
    }
    Store(to, left);
    Store(to + kLanes<W>, right);
  }
}

template <class Lanes>
void StreamRows(const Stream<Lanes> stream) {
  constexpr int64_t kGroup = kVectorBytes == 64 ? 8 : 4, kStep = kGroup * Lanes::kDepth;
  constexpr int64_t kColumns = 2 * kLanes<typename Lanes::Lane>;
  std::memset(stream.sums, 0, stream.m * stream.sums_stride * sizeof *stream.sums);
  const int64_t deep = stream.k / kStep * kStep, wide = stream.n / kColumns * kColumns;
  for (int64_t k = 0; k < deep; k += kStep) {
    for (int64_t column = 0; column < wide; column += kColumns) {
      AddRows<kGroup>(stream, k, kStep, column, kColumns);
    }
    if (wide < stream.n) AddRows<kGroup>(stream, k, kStep, wide, stream.n - wide);
  }
  for (int64_t k = deep; k < stream.k; k += Lanes::kDepth) {
    for (int64_t column = 0; column < stream.n; column += kColumns) {
      AddRows<1>(stream, k, stream.k - k, column, stream.n - column);
    }
  }
}
