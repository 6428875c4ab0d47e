// Finds the first highest key along the middle axis of [outer][length][inner]. Elements are read as
// signed integers of type I, and mapped to keys whose integer order is the wanted one. Included
// once for each instruction set.
//
// The shape decides what a vector's lanes hold, so that loads are contiguous and few lanes are
// idle:
//
//   ReduceSpans       inner is 1, and rows are long    neighbouring elements of one row
//   ReduceShortRows   inner is 1, and rows are short   one row each
//   ReduceFewColumns  a long axis, and few columns     several rows of all the columns
//   ReduceColumns     any other shape                  one column each
//
// Columns go in tiles of up to kColumnTile, which bounds the running keys that each row updates.

template <class I, bool kIsFloat>
struct Order {
  static constexpr I kLowest = std::numeric_limits<I>::min();
  static constexpr I kHighest = std::numeric_limits<I>::max();

  I flip, nan_above;

  // Both zeros get one key, and every NaN gets the highest.
  KL_INLINE Vec<I> Keys(Vec<I> bits) const {
    bits ^= flip;
    if constexpr (!kIsFloat) return bits;
    const Vec<I> size = bits & kHighest;
    return size > nan_above ? Splat(kHighest) : WithSignOf(size, bits);
  }
};

// Each lane's highest key among the vectors added so far.
template <class I, bool kIsFloat>
struct Highest {
  using U = std::make_unsigned_t<I>;

  // A float's winner is one of three integer extremes of the raw bits, so keys are needed only for
  // those: the largest positive, the largest negative and the nearest to zero.
  Vec<I> most;
  Vec<U> negative, smallest;

  KL_INLINE void Start(Order<I, kIsFloat> order, Vec<I> bits) {
    most = kIsFloat ? bits : order.Keys(bits);
    negative = smallest = (Vec<U>)bits;
  }

  KL_INLINE void Add(Order<I, kIsFloat> order, Vec<I> bits) {
    most = Max(most, kIsFloat ? bits : order.Keys(bits));
    negative = Max(negative, (Vec<U>)bits);
    smallest = Min(smallest, (Vec<U>)bits);
  }

  KL_INLINE Vec<I> Keys(Order<I, kIsFloat> order) const {
    if constexpr (!kIsFloat) return most;
    return Max(order.Keys(most), Max(order.Keys((Vec<I>)negative), order.Keys((Vec<I>)smallest)));
  }
};

// A core reads several streams at once faster than it reads one.
constexpr int kStreams = 4;

// Reduces spans of `count` elements each, a vector or more. One pass finds each span's first block
// with the highest key, and only that block is read again.
template <class I, bool kIsFloat>
void ReduceSpans(Order<I, kIsFloat> order, const I* const* spans, int64_t count, Best* bests) {
  constexpr int64_t kBlock = 32 * kLanes<I>;
  for (int s = 0; s < kStreams; ++s) bests[s] = {order.kLowest, 0};
  for (int64_t start = 0; start < count; start += kBlock) {
    // The last vector may overlap the one before it.
    const int64_t last = std::min(start + kBlock, count) - kLanes<I>;
    Highest<I, kIsFloat> highest[kStreams];
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s) highest[s].Start(order, LoadBytes<Vec<I>>(spans[s] + last));
    for (int64_t i = start; i < last; i += kLanes<I>) {
#pragma GCC unroll 4
      for (int s = 0; s < kStreams; ++s) {
        PrefetchAhead(spans[s] + i);
        highest[s].Add(order, LoadBytes<Vec<I>>(spans[s] + i));
      }
    }
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s) {
      const Vec<I> keys = highest[s].Keys(order);
      if (Any(keys > I(bests[s].key))) bests[s] = {MaxLane<I>(keys), start};
    }
  }
  for (int s = 0; s < kStreams; ++s) {
    uint64_t matches = 0;
    for (int64_t i = bests[s].index; !matches && i < count; i += kLanes<I>) {
      const int64_t at = std::min(i, count - kLanes<I>);
      matches = LaneBits<I>(order.Keys(LoadBytes<Vec<I>>(spans[s] + at)) == I(bests[s].key));
      if (matches) bests[s].index = at + __builtin_ctzll(matches);
    }
  }
}

template <class I>
KL_INLINE void StoreIndices(int32_t* out, const I* found, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<int32_t> <= count; i += kLanes<int32_t>) {
    StoreBytes(out + i, LoadAsInt32(found + i));
  }
  for (; i < count; ++i) out[i] = found[i];
}

#include "kernellib/ops/argreduce/native_short_rows.h"

template <class I, bool kIsFloat>
void ReduceRows(const Threads& threads, Order<I, kIsFloat> order, const Reduction<I>& p) {
  const int64_t tasks = threads.TasksFor(p.outer * p.length * sizeof(I));
  if (p.length <= kLongestShortRow) {
    return threads.Run(tasks, [&](int64_t task) {
      ReduceShortRows(order, p, PartStart(p.outer, tasks, task),
                      PartStart(p.outer, tasks, task + 1));
    });
  }
  // With too few rows to go round, each is cut into pieces, of which the last may overlap.
  const int64_t pieces = std::min(CeilDiv(tasks * kStreams, p.outer), p.length / kLanes<I>);
  const int64_t size = CeilDiv(p.length, pieces);
  const auto start = [&](int64_t piece) { return std::min(piece * size, p.length - size); };
  const int64_t items = p.outer * pieces;
  std::vector<Best> bests(pieces > 1 ? items : 0);
  threads.Run(tasks, [&](int64_t task) {
    const int64_t first = PartStart(items, tasks, task), end = PartStart(items, tasks, task + 1);
    // Each stream takes a run of items, so that it stays sequential across short rows.
    const int64_t run = CeilDiv(end - first, kStreams);
    for (int64_t step = 0; step < run; ++step) {
      int64_t item[kStreams];
      const I* spans[kStreams];
      Best found[kStreams];
      for (int s = 0; s < kStreams; ++s) {
        item[s] = std::min(first + s * run + step, end - 1);
        spans[s] = p.x + (pieces == 1 ? item[s] * p.length
                                      : item[s] / pieces * p.length + start(item[s] % pieces));
      }
      ReduceSpans(order, spans, size, found);
      for (int s = 0; s < kStreams; ++s) {
        if (pieces == 1) p.out[item[s]] = found[s].index;
        if (pieces > 1) bests[item[s]] = {found[s].key, found[s].index + start(item[s] % pieces)};
      }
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
  // Pieces of rows are too short to be seen as streams: fetch the next tile, if the cache holds it.
  const int64_t ahead = (length * width * sizeof(I) <= 128 << 10 ? width : 2 * stride) * sizeof(I);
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
        FetchFromMemory(from + v * kLanes<I>, ahead);
        const Vec<I> key = order.Keys(LoadBytes<Vec<I>>(from + v * kLanes<I>));
        rows[v] = key > keys[v] ? this_row : rows[v];
        keys[v] = Max(key, keys[v]);
      }
    }
    const I* found = reinterpret_cast<const I*>(rows);
    if (first == 0) StoreIndices(out, found, width);
    for (int64_t column = 0; first > 0 && column < width; ++column) {
      if (found[column] >= 0) out[column] = first + found[column];
    }
  }
}

// So few columns that a vector holds several rows of them. Each lane follows its own rows, and
// those of one column are then compared.
template <class I, bool kIsFloat>
void ReduceFewColumns(Order<I, kIsFloat> order, const Reduction<I> p, int64_t outer) {
  const int64_t rows = kLanes<I> / p.inner, step = rows * p.inner;
  const int64_t vectors = CeilDiv(p.length, rows), run = order.kHighest >> 1;
  const I *x = p.x + outer * p.length * p.inner, *x_end = p.x + p.outer * p.length * p.inner;
  Best bests[kLanes<I>];
  for (int64_t first = 0; first < vectors; first += run) {
    // The last vector may overlap the one before it.
    const auto first_row = [&](int64_t v) { return std::min((first + v) * rows, p.length - rows); };
    Vec<I> keys = Splat(order.kLowest), found{};
    for (int64_t v = 0; v < std::min(run, vectors - first); ++v) {
      const I* from = x + first_row(v) * p.inner;
      Vec<I> bits{};
      if (__builtin_expect(x_end - from >= kLanes<I>, 1)) {
        bits = LoadBytes<Vec<I>>(from);
      } else {
        std::memcpy(&bits, from, step * sizeof(I));
      }
      PrefetchAhead(from);
      const Vec<I> key = order.Keys(bits);
      found = key > keys ? Splat<I>(v) : found;
      keys = Max(key, keys);
    }
    for (int64_t column = 0; column < p.inner; ++column) {
      I most = order.kLowest;
      int64_t index = p.length;
      for (int64_t lane = column; lane < step; lane += p.inner) most = Max<I>(most, keys[lane]);
      for (int64_t row = 0, lane = column; row < rows; ++row, lane += p.inner) {
        index = std::min(index, first_row(found[lane]) + row + (keys[lane] < most) * p.length);
      }
      first ? bests[column].Offer({most, index}) : void(bests[column] = {most, index});
    }
  }
  for (int64_t column = 0; column < p.inner; ++column) {
    p.out[outer * p.inner + column] = bests[column].index;
  }
}

template <class I, bool kIsFloat>
void ArgReduce(const Threads& threads, const Reduction<I>& p) {
  const Order<I, kIsFloat> order{p.flip, p.nan_above};
  if (p.inner == 1) return ReduceRows(threads, order, p);
  const int64_t count = p.outer * p.length * p.inner;
  const int64_t wanted = threads.TasksFor(count * sizeof(I));
  if (2 * p.inner <= kLanes<I> && p.length >= kLanes<I>) {
    const int64_t tasks = std::min(wanted, p.outer);
    return threads.Run(tasks, [&](int64_t task) {
      const int64_t end = PartStart(p.outer, tasks, task + 1);
      for (int64_t i = PartStart(p.outer, tasks, task); i < end; ++i) ReduceFewColumns(order, p, i);
    });
  }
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
