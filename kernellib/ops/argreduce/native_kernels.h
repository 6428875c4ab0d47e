// Included once for each instruction set. Elements are read as signed integers of type I, and
// mapped to keys whose integer order is the wanted one.

template <class I, bool kIsFloat>
struct Order {
  using U = std::make_unsigned_t<I>;
  static constexpr I kLowest = std::numeric_limits<I>::min();
  static constexpr I kHighest = std::numeric_limits<I>::max();

  I flip, nan_above;

  // Both zeros get one key, and every NaN gets the highest.
  KL_INLINE Vec<I> Keys(Vec<I> bits) const {
    bits ^= flip;
    if constexpr (!kIsFloat) return bits;
    const Vec<I> size = bits & kHighest;
    return size > nan_above ? Splat(kHighest) : bits < 0 ? -size : size;
  }

  KL_INLINE I Key(I bits) const {
    bits ^= flip;
    if constexpr (!kIsFloat) return bits;
    const I size = bits & kHighest;
    return size > nan_above ? kHighest : bits < 0 ? -size : size;
  }

  // Each lane's highest key, over at least one vector of elements.
  KL_INLINE Vec<I> HighestKeys(const I* x, int64_t count) const {
    // The last vector may overlap the one before it.
    const Vec<I> last = LoadBytes<Vec<I>>(x + count - kLanes<I>);
    if constexpr (kIsFloat) {
      // The winner is one of three integer extremes of the raw bits, so keys are needed only for
      // those: the largest positive, the largest negative and the nearest to zero.
      Vec<I> positive = last;
      Vec<U> negative = (Vec<U>)last, smallest = negative;
#pragma GCC unroll 4
      for (int64_t i = 0; i + kLanes<I> <= count; i += kLanes<I>) {
        const Vec<I> bits = LoadBytes<Vec<I>>(x + i);
        positive = Max(positive, bits);
        negative = Max(negative, (Vec<U>)bits);
        smallest = Min(smallest, (Vec<U>)bits);
      }
      return Max(Keys(positive), Max(Keys((Vec<I>)negative), Keys((Vec<I>)smallest)));
    } else {
      Vec<I> highest = Keys(last);
#pragma GCC unroll 4
      for (int64_t i = 0; i + kLanes<I> <= count; i += kLanes<I>) {
        highest = Max(highest, Keys(LoadBytes<Vec<I>>(x + i)));
      }
      return highest;
    }
  }
};

// One pass finds the first block with the highest key; only that block is read again.
template <class I, bool kIsFloat>
Best ReduceRow(Order<I, kIsFloat> order, const I* x, int64_t count) {
  if (count < kLanes<I>) {
    Best best{order.Key(x[0]), 0};
    for (int64_t i = 1; i < count; ++i) best.Offer({order.Key(x[i]), i});
    return best;
  }
  constexpr int64_t kBlock = 32 * kLanes<I>;
  I key = order.kLowest;
  int64_t index = 0;
  for (int64_t start = 0, size; start < count; start += size) {
    size = count - start < kBlock + kLanes<I> ? count - start : kBlock;
    const Vec<I> keys = order.HighestKeys(x + start, size);
    if (Any(keys > key)) key = MaxLane<I>(keys), index = start;
  }
  while (index + kLanes<I> < count && !Any(order.Keys(LoadBytes<Vec<I>>(x + index)) == key)) {
    index += kLanes<I>;
  }
  index = std::min(index, count - kLanes<I>);
  const uint64_t matches = LaneBits<I>(order.Keys(LoadBytes<Vec<I>>(x + index)) == key);
  return {key, index + __builtin_ctzll(matches)};
}

template <class I, bool kIsFloat>
void ReduceRows(const Threads& threads, Order<I, kIsFloat> order, const Reduction<I>& p) {
  const int64_t tasks = threads.TasksFor(p.outer * p.length * sizeof(I));
  // With fewer rows than tasks, each row is cut into pieces.
  const int64_t pieces = CeilDiv(tasks, p.outer), items = p.outer * pieces;
  std::vector<Best> bests(pieces > 1 ? items : 0);
  threads.Run(tasks, [&](int64_t task) {
    const int64_t end = PartStart(items, tasks, task + 1);
    for (int64_t item = PartStart(items, tasks, task); item < end; ++item) {
      if (pieces == 1) {
        p.out[item] = ReduceRow(order, p.x + item * p.length, p.length).index;
        continue;
      }
      const int64_t row = item / pieces, start = PartStart(p.length, pieces, item % pieces);
      const int64_t size = PartStart(p.length, pieces, item % pieces + 1) - start;
      bests[item] = ReduceRow(order, p.x + row * p.length + start, size);
      bests[item].index += start;
    }
  });
  for (int64_t row = 0; pieces > 1 && row < p.outer; ++row) {
    Best best = bests[row * pieces];
    for (int64_t piece = 1; piece < pieces; ++piece) best.Offer(bests[row * pieces + piece]);
    p.out[row] = best.index;
  }
}

constexpr int64_t kColumnTile = 1024;

// Reduces `width` neighbouring columns, one to a lane. A vector may read on into the next row;
// `x_end` keeps it inside the array.
template <class I, bool kIsFloat>
void ReduceColumns(Order<I, kIsFloat> order, const I* x, const I* x_end, int64_t length,
                   int64_t stride, int64_t width, int32_t* out) {
  Vec<I> keys[kColumnTile / kLanes<I>], rows[kColumnTile / kLanes<I>];
  const int64_t vectors = CeilDiv(width, kLanes<I>);
  for (int64_t v = 0; v < vectors; ++v) keys[v] = Splat(order.kLowest);
  // Rows are counted in lanes as narrow as the elements, so they go in runs that such a lane holds.
  const int64_t run = std::min<int64_t>(order.kHighest, length);
  for (int64_t first = 0; first < length; first += run) {
    for (int64_t v = 0; v < vectors; ++v) rows[v] = Splat<I>(first == 0 ? 0 : -1);
    for (int64_t row = 0; row < std::min(run, length - first); ++row) {
      const I* from = x + (first + row) * stride;
      I padded[kColumnTile];
      if (x_end - from < vectors * kLanes<I>) {
        std::memset(padded, 0, vectors * kVectorBytes);
        from = static_cast<I*>(std::memcpy(padded, from, width * sizeof(I)));
      }
      const Vec<I> this_row = Splat<I>(row);
      for (int64_t v = 0; v < vectors; ++v) {
        const Vec<I> key = order.Keys(LoadBytes<Vec<I>>(from + v * kLanes<I>));
        rows[v] = key > keys[v] ? this_row : rows[v];
        keys[v] = Max(key, keys[v]);
      }
    }
    const I* found = reinterpret_cast<const I*>(rows);
    int64_t column = 0;
    for (; first == 0 && column + kLanes<int32_t> <= width; column += kLanes<int32_t>) {
      StoreBytes(out + column, LoadAsInt32(found + column));
    }
    for (; column < width; ++column) {
      if (found[column] >= 0) out[column] = first + found[column];
    }
  }
}

template <class I, bool kIsFloat>
void ArgReduce(const Threads& threads, const Reduction<I>& p) {
  const Order<I, kIsFloat> order{p.flip, p.nan_above};
  if (p.inner == 1) return ReduceRows(threads, order, p);
  const int64_t count = p.outer * p.length * p.inner;
  const int64_t wanted = threads.TasksFor(count * sizeof(I));
  const int64_t share = CeilDiv(p.inner, CeilDiv(std::min(wanted, threads.count()), p.outer));
  const int64_t tile = std::min(kColumnTile, RoundUp(share, 64 / sizeof(I)));
  const int64_t tiles = CeilDiv(p.inner, tile), items = p.outer * tiles;
  const int64_t tasks = std::min(wanted, items);
  threads.Run(tasks, [&](int64_t task) {
    const int64_t end = PartStart(items, tasks, task + 1);
    for (int64_t item = PartStart(items, tasks, task); item < end; ++item) {
      const int64_t outer = item / tiles, column = item % tiles * tile;
      ReduceColumns(order, p.x + outer * p.length * p.inner + column, p.x + count, p.length,
                    p.inner, std::min(tile, p.inner - column), p.out + outer * p.inner + column);
    }
  });
}
