// Rotates x, which lies as Rotation describes. An angle depends only on the position and the pair.
// So a task computes a table of angles that fits the L1 cache, and applies it to every head that
// shares those positions. Included once for each instruction set.
//
// The contiguous axis decides what a vector's lanes hold:
//
//   RotateFeatureMinor  features of one row
//   RotateShortRows     several whole rows, where all features turn and a row divides half a vector
//   RotateSeqMinor      positions of one feature
//   RotateInnerRuns     elements of `inner`, which share one angle and so need no table

#include "kernellib/ops/rope/native_angles.h"

constexpr int64_t kTableBytes = 16 << 10;
// With fewer rows to each row of the table, computing the table would show.
constexpr int64_t kTableReuse = 16;

struct SwapNeighbours {
  static constexpr int Of(int lane, int) { return lane ^ 1; }
};

// For runs of `length` that begin `stride` apart: the bytes to the next one, or 0 if they are long
// enough for the hardware to see a stream.
template <class T>
int64_t NextRun(int64_t length, int64_t stride) {
  return length < stride && length * sizeof(T) <= kTableBytes ? stride * sizeof(T) : 0;
}

KL_INLINE void Fetch(const void* address, int64_t next_run) {
  next_run ? FetchFromMemory(address, next_run) : PrefetchAhead(address, 2048);
}

#include "kernellib/ops/rope/native_bfloat16.h"

// Rotates `count` pairs whose members lie in two runs.
template <class T, class W>
KL_INLINE void RotateRuns(const T* x, T* out, int64_t apart, const W* cos, const W* sin,
                          int64_t count, int64_t next_run) {
  int64_t i = 0;
  for (; i + kLanes<W> <= count; i += kLanes<W>) {
    Fetch(x + i, next_run), Fetch(x + apart + i, next_run);
    const Vec<W> a = Load(x + i), b = Load(x + apart + i), c = Load(cos + i), s = Load(sin + i);
    Store(out + i, a * c - b * s);
    Store(out + apart + i, b * c + a * s);
  }
  if (const int64_t left = count - i) {
    const Vec<W> a = LoadFirst(x + i, left), b = LoadFirst(x + apart + i, left);
    const Vec<W> c = Load(cos + i), s = Load(sin + i);
    StoreFirst(out + i, a * c - b * s, left);
    StoreFirst(out + apart + i, b * c + a * s, left);
  }
}

// Rotates `count` features whose pairs are neighbours. The tables are (c, c) and (-s, s).
template <class T, class W>
KL_INLINE void RotateNeighbours(const T* x, T* out, const W* cos, const W* sin, int64_t count,
                                int64_t next_run) {
  int64_t i = 0;
  for (; i + kLanes<W> <= count; i += kLanes<W>) {
    Fetch(x + i, next_run);
    const Vec<W> v = Load(x + i);
    Store(out + i, v * Load(cos + i) + Shuffle<SwapNeighbours>(v, v) * Load(sin + i));
  }
  if (const int64_t left = count - i) {
    const Vec<W> v = LoadFirst(x + i, left);
    StoreFirst(out + i, v * Load(cos + i) + Shuffle<SwapNeighbours>(v, v) * Load(sin + i), left);
  }
}

template <class W>
void FillTableRow(const Rotation& r, int64_t token, W* cos, W* sin) {
  for (int64_t pair = 0; pair < r.pairs; pair += kLanes<W>) {
    const auto [c, s] = AcrossPairs<W>(r, token, pair);
    if (r.interleaved) {
      Store(cos + 2 * pair, Shuffle<Zipped<0>>(c, c));
      Store(cos + 2 * pair + kLanes<W>, Shuffle<Zipped<1>>(c, c));
      Store(sin + 2 * pair, Shuffle<Zipped<0>>(-s, s));
      Store(sin + 2 * pair + kLanes<W>, Shuffle<Zipped<1>>(-s, s));
    } else {
      Store(cos + pair, c);
      Store(sin + pair, s);
    }
  }
}

// A part of one batch entry, whose first token is `token`: `outers` blocks from x on, and
// positions from `begin` to `end`.
template <class T>
struct Part {
  const T* x;
  T* out;
  int64_t token, outers, begin, end;
};

// For the features that do not turn.
template <class T>
KL_INLINE void PassThrough(const T* x, T* out, int64_t begin, int64_t end) {
  if (end > begin && x != out) std::copy(x + begin, x + end, out + begin);
}

template <class T, bool kAsWords = false>
void RotateFeatureMinor(const Rotation& r, const Part<T>& part) {
  using W = Wide<T>;
  if constexpr (std::is_same_v<T, BFloat16> && !kAsWords) {
    if (r.pairs % PairsOfWords(r) == 0) return RotateFeatureMinor<T, true>(r, part);
  }
  const int64_t pairs = r.pairs, features = r.features, middle = r.middle;
  const int64_t width = RoundUp(pairs, kLanes<W>) * (r.interleaved && !kAsWords ? 2 : 1);
  const int64_t tile = std::max<int64_t>(kTableBytes / (2 * width * sizeof(W)), 1);
  const Scratch<W> table(2 * tile * width);
  for (int64_t first = part.begin; first < part.end; first += tile) {
    const int64_t count = std::min(tile, part.end - first);
    for (int64_t i = 0; i < count; ++i) {
      W* cos = table.data() + 2 * i * width;
      if constexpr (kAsWords) {
        FillTableOfWords(r, part.token + first + i, cos, cos + width);
      } else {
        FillTableRow(r, part.token + first + i, cos, cos + width);
      }
    }
    const int64_t next_run = NextRun<T>(count * middle * features, r.seq * middle * features);
    for (int64_t outer = 0; outer < part.outers; ++outer) {
      const int64_t start = (outer * r.seq + first) * middle * features;
      const T* x = part.x + start;
      T* out = part.out + start;
      for (int64_t i = 0; i < count; ++i) {
        const W* cos = table.data() + 2 * i * width;
        for (int64_t row = 0; row < middle; ++row, x += features, out += features) {
          if constexpr (kAsWords) {
            RotateWords(x, out, cos, cos + width, pairs, r.interleaved, next_run);
          } else if (r.interleaved) {
            RotateNeighbours(x, out, cos, cos + width, 2 * pairs, next_run);
          } else {
            RotateRuns(x, out, pairs, cos, cos + width, pairs, next_run);
          }
          PassThrough(x, out, 2 * pairs, features);
        }
      }
    }
  }
}

// Several rows fill a vector, so the table has an entry for every element of a run of rows.
template <class T>
void RotateShortRows(const Rotation& r, const Part<T>& part) {
  using W = Wide<T>;
  const int64_t width = r.middle * r.features, apart = r.interleaved ? 1 : r.pairs;
  const int64_t tile = std::max<int64_t>(kTableBytes / (2 * width * sizeof(W)), 1);
  const int64_t size = tile * width + kLanes<W>;
  const Scratch<W> table(2 * size);
  W *cos = table.data(), *sin = cos + size;
  LaneNumbers<W> pair, partner;
  Vec<W> sign;
  for (int lane = 0; lane < kLanes<W>; ++lane) {
    pair[lane] = (r.interleaved ? lane / 2 : lane) % r.pairs;
    partner[lane] = lane ^ apart, sign[lane] = lane & apart ? 1 : -1;
  }
  for (int64_t first = part.begin; first < part.end; first += tile) {
    const int64_t tokens = std::min(tile, part.end - first), count = tokens * width;
    for (int64_t token = 0; token < tokens; ++token) {
      const CosSin<W> angles = AcrossPairs<W>(r, part.token + first + token, 0);
      const Vec<W> c = Permute(angles.cos, pair), s = Permute(angles.sin, pair) * sign;
      for (int64_t i = token * width; i < (token + 1) * width; i += kLanes<W>) {
        Store(cos + i, c), Store(sin + i, s);
      }
    }
    for (int64_t outer = 0; outer < part.outers; ++outer) {
      const int64_t start = (outer * r.seq + first) * width;
      for (int64_t i = 0; i < count; i += kLanes<W>) {
        const int64_t left = count - i;
        const Vec<W> v = LoadFirst(part.x + start + i, left);
        StoreFirst(part.out + start + i,
                   v * LoadFirst(cos + i, left) + Permute(v, partner) * LoadFirst(sin + i, left),
                   left);
      }
    }
  }
}

template <class T>
void RotateSeqMinor(const Rotation& r, const Part<T>& part) {
  using W = Wide<T>;
  constexpr int64_t kTile = kTableBytes / (2 * sizeof(W));
  alignas(64) W cos[kTile], sin[kTile];
  const int64_t feature = r.middle * r.seq, block = r.features * feature;
  const int64_t apart = (r.interleaved ? 1 : r.pairs) * feature;
  for (int64_t pair = 0; pair < r.pairs; ++pair) {
    for (int64_t first = part.begin; first < part.end; first += kTile) {
      const int64_t count = std::min(kTile, part.end - first);
      for (int64_t i = 0; i < count; i += kLanes<W>) {
        const auto [c, s] = AcrossPositions<W>(r, part.token + first + i, count - i, pair);
        Store(cos + i, c);
        Store(sin + i, s);
      }
      const int64_t next_run = NextRun<T>(r.middle > 1 ? block : count, block);
      for (int64_t outer = 0; outer < part.outers; ++outer) {
        int64_t at = outer * block + (r.interleaved ? 2 : 1) * pair * feature + first;
        for (int64_t row = 0; row < r.middle; ++row, at += r.seq) {
          RotateRuns(part.x + at, part.out + at, apart, cos, sin, count, next_run);
        }
      }
    }
  }
  for (int64_t outer = 0; outer < part.outers; ++outer) {
    for (int64_t at = 2 * r.pairs * feature; at < block; at += r.seq) {
      const int64_t start = outer * block + at;
      PassThrough(part.x, part.out, start + part.begin, start + part.end);
    }
  }
}

// Neither axis is contiguous, so each run of `inner` elements has one angle.
template <class T>
void RotateInnerRuns(const Rotation& r, const Part<T>& part) {
  using W = Wide<T>;
  const int64_t block = r.seq * r.middle * r.features * r.inner;
  const int64_t row = (r.seq_minor ? r.seq : r.features) * r.inner;
  const int64_t feature = r.seq_minor ? r.middle * row : r.inner;
  const int64_t position = r.seq_minor ? r.inner : r.middle * row;
  const int64_t apart = (r.interleaved ? 1 : r.pairs) * feature;
  for (int64_t i = part.begin; i < part.end; ++i) {
    const auto each_row = [&](auto visit) {
      for (int64_t outer = 0; outer < part.outers; ++outer) {
        for (int64_t j = 0; j < r.middle; ++j) visit(outer * block + i * position + j * row);
      }
    };
    for (int64_t first = 0; first < r.pairs; first += kLanes<W>) {
      const CosSin<W> angles = AcrossPairs<W>(r, part.token + i, first);
      each_row([&](int64_t start) {
        for (int64_t lane = 0; lane < std::min(kLanes<W>, r.pairs - first); ++lane) {
          const W c = angles.cos[lane], s = angles.sin[lane];
          int64_t at = start + (r.interleaved ? 2 : 1) * (first + lane) * feature;
          for (int64_t left = r.inner; left > 0; left -= kLanes<W>, at += kLanes<W>) {
            const Vec<W> a = LoadFirst(part.x + at, left), b = LoadFirst(part.x + at + apart, left);
            StoreFirst(part.out + at, a * c - b * s, left);
            StoreFirst(part.out + at + apart, b * c + a * s, left);
          }
        }
      });
    }
    each_row([&](int64_t start) {
      for (int64_t at = 2 * r.pairs * feature; at < r.features * feature; at += feature) {
        PassThrough(part.x, part.out, start + at, start + at + r.inner);
      }
    });
  }
}

template <class T>
void Rotate(const Threads& threads, const Rotation& r, const T* x, T* out) {
  const int64_t block = r.seq * r.middle * r.features * r.inner;
  const int64_t wanted = threads.TasksFor(2 * r.batch * r.outer * block * sizeof(T));
  // Cutting between blocks comes first, since it keeps each task's memory in one piece.
  const int64_t outer_parts = std::clamp(r.outer * r.middle / kTableReuse, int64_t{1},
                                         std::min(r.outer, CeilDiv(wanted, r.batch)));
  const int64_t seq_parts = std::min(r.seq, CeilDiv(wanted, r.batch * outer_parts));
  const int64_t items = r.batch * outer_parts * seq_parts, tasks = std::min(wanted, items);
  threads.Run(tasks, [&](int64_t task) {
    const int64_t end = PartStart(items, tasks, task + 1);
    for (int64_t item = PartStart(items, tasks, task); item < end; ++item) {
      const int64_t s = item % seq_parts, o = item / seq_parts % outer_parts;
      const int64_t batch = item / seq_parts / outer_parts;
      const int64_t first = PartStart(r.outer, outer_parts, o);
      const int64_t start = (batch * r.outer + first) * block;
      const Part<T> part{x + start,
                         out + start,
                         batch * r.seq,
                         PartStart(r.outer, outer_parts, o + 1) - first,
                         PartStart(r.seq, seq_parts, s),
                         PartStart(r.seq, seq_parts, s + 1)};
      if (r.inner > 1) {
        RotateInnerRuns(r, part);
      } else if (r.seq_minor) {
        RotateSeqMinor(r, part);
      } else if (r.features == 2 * r.pairs && kLanes<Wide<T>> / 2 % r.features == 0) {
        RotateShortRows(r, part);
      } else {
        RotateFeatureMinor(r, part);
      }
    }
  });
}
