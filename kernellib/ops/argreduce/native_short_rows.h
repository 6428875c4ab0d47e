// Finds the first highest key of each row of [outer][length], for rows so short that a branch for
// each would cost more than reading it. Each lane takes a row, so no lanes are compared with each
// other. To get there, 16 bytes of every row are loaded and transposed at a time. Included once for
// each instruction set.

constexpr int64_t kLongestShortRow = 128;  // A byte's lane can count them.

// For kLanes rows. It may read 16 bytes past them.
template <class I, bool kIsFloat>
KL_INLINE Vec<I> ReduceTransposed(Order<I, kIsFloat> order, const I* x, int64_t length) {
  constexpr int kSide = 16 / sizeof(I);
  Vec<I> most = Splat(order.kLowest), found{};
  Vec<std::make_unsigned_t<I>> index{};
  for (int64_t start = 0; start < length; start += kSide) {
    Vec<I> square[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) {
      if (i * kVectorBytes % 64 == 0) PrefetchAhead(x + (start + i) * kLanes<I>, 2048);
      square[i] = LoadPieces(x + i * length + start, kSide * length);
    }
    Transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) {
      if (start + i == length) break;
      const Vec<I> keys = order.Keys(square[i]);
      found = keys > most ? (Vec<I>)index : found, most = Max(most, keys), index += 1;
    }
  }
  return found;
}

template <class I, bool kIsFloat>
void ReduceShortRows(Order<I, kIsFloat> order, const Reduction<I> p, int64_t first, int64_t end) {
  const int64_t last_start = (p.outer - kLanes<I>)*p.length - 16 / int64_t{sizeof(I)};
  for (; first < end; first += kLanes<I>) {
    const int64_t rows = std::min(kLanes<I>, end - first);
    const I* x = p.x + first * p.length;
    I padded[kLanes<I> * (kLongestShortRow + 1)];
    if (first * p.length > last_start) {
      std::memset(padded, 0, kVectorBytes * (p.length + 1));
      x = static_cast<I*>(std::memcpy(padded, x, rows * p.length * sizeof(I)));
    }
    const Vec<I> found = ReduceTransposed(order, x, p.length);
    StoreIndices(p.out + first, reinterpret_cast<const I*>(&found), rows);
  }
}
