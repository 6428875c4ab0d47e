// Computes out[rows, n] = sparse[rows, columns] @ dense[columns, n], for COO or CSR entries and
// row-major dense arrays. Included once for each instruction set.
//
// Each entry adds a multiple of a row of `dense` to a row of `out`. A task owns a band of the rows
// of `out`, so no sum is shared. With n = 1 such a row cannot fill a vector, so each format has a
// kernel of its own for that case: MultiplyCsrVector and MultiplyCooVector.

template <class T>
KL_INLINE void AddScaledRow(T* out, T scale, const T* row, int64_t n) {
  int64_t i = 0;
  for (; i + kLanes<T> <= n; i += kLanes<T>) {
    StoreBytes(out + i, LoadBytes<Vec<T>>(out + i) + scale * LoadBytes<Vec<T>>(row + i));
  }
  for (; i < n; ++i) out[i] += scale * row[i];
}

template <class T>
KL_INLINE std::pair<int64_t, int64_t> EntriesOfRow(const SparseProduct<T>& p, int64_t row) {
  const int64_t begin = std::clamp<int64_t>(p.indptr[row], 0, p.nse);
  return {begin, std::clamp<int64_t>(p.indptr[row + 1], begin, p.nse)};
}

// Each entry times its element of the vector, or 0 if its column does not exist.
template <class T>
KL_INLINE void MultiplyEntries(const SparseProduct<T>& p, int64_t begin, int64_t count, T* terms) {
  const int32_t* columns = p.indices + begin;
  const T* data = p.data + begin;
  const uint32_t limit = std::min<int64_t>(p.columns, INT32_MAX);
  int64_t i = 0;
  for (; i + kLanes<int32_t> <= count && !Any(LoadBytes<Words>(columns + i) >= limit);) {
    PrefetchAhead(columns + i), PrefetchAhead(data + i);
    for (size_t part = 0; part < sizeof(T) / sizeof *columns; ++part, i += kLanes<T>) {
      StoreBytes(terms + i, LoadBytes<Vec<T>>(data + i) * Gather(p.dense, columns + i));
    }
  }
  for (; i < count; ++i) {
    const int32_t column = Wrapped(columns[i], p.columns);
    terms[i] = Within(column, p.columns) ? data[i] * p.dense[column] : 0;
  }
}

// A loop over a row's own entries would end in a mispredicted branch. So the terms are made in
// batches, and each row sums a window of them that is long enough for nearly any row.
template <class T>
void MultiplyCsrVector(const SparseProduct<T> p, int64_t first, int64_t last) {
  constexpr int64_t kBatch = 1024, kLongestWindow = 128;
  const int64_t stop = EntriesOfRow(p, last - 1).second;
  const int64_t usual = std::max<int64_t>(stop - EntriesOfRow(p, first).first, 0) / (last - first);
  const int64_t window = std::min(RoundUp(usual + usual / 2 + 1, kLanes<T>), kLongestWindow);
  alignas(64) T terms[kBatch + kLongestWindow] = {};
  LaneNumbers<T> lanes;
  for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane;
  int64_t low = 0, high = 0;  // The entries whose terms are at hand.
  for (int64_t row = first; row < last; ++row) {
    auto [begin, end] = EntriesOfRow(p, row);
    Vec<T> sums{};
    do {
      const int32_t count = std::min(end - begin, window);
      if (__builtin_expect(begin < low || begin + count > high, 0)) {
        low = begin, high = std::min(begin + kBatch, std::max(end, stop));
        MultiplyEntries(p, low, high - low, terms);
      }
      LaneNumbers<T> left = count - lanes;
      for (int64_t i = 0; i < window; i += kLanes<T>, left -= int32_t{kLanes<T>}) {
        sums += left > 0 ? LoadBytes<Vec<T>>(terms + (begin - low) + i) : Vec<T>{};
      }
      begin += count;
    } while (__builtin_expect(begin < end, 0));
    p.out[row] = SumOfLanes<T>(sums);
  }
}

template <class T>
void MultiplyCsrRows(const SparseProduct<T> p, int64_t first, int64_t last) {
  if (p.n == 1 && first < last) return MultiplyCsrVector(p, first, last);
  for (int64_t row = first; row < last; ++row) {
    const auto [begin, end] = EntriesOfRow(p, row);
    std::memset(p.out + row * p.n, 0, p.n * sizeof(T));
    for (int64_t entry = begin; entry < end; ++entry) {
      const int32_t column = Wrapped(p.indices[entry], p.columns);
      if (!Within(column, p.columns)) continue;
      AddScaledRow(p.out + row * p.n, p.data[entry], p.dense + column * p.n, p.n);
    }
  }
}

// Each thread owns a band of rows, and passes over the entries of the others.
template <class T>
void MultiplyCooBand(const SparseProduct<T> p, int64_t first, int64_t last) {
  std::memset(p.out + first * p.n, 0, (last - first) * p.n * sizeof(T));
  for (int64_t entry = 0; entry < p.nse; ++entry) {
    const int32_t row = Wrapped(p.indices[2 * entry], p.rows);
    if (row < first || row >= last) continue;
    const int32_t column = Wrapped(p.indices[2 * entry + 1], p.columns);
    if (!Within(column, p.columns)) continue;
    AddScaledRow(p.out + row * p.n, p.data[entry], p.dense + column * p.n, p.n);
  }
}

template <class T>
void MultiplyCooEntries(const SparseProduct<T> p, int64_t first, int64_t last, T* sums) {
  std::memset(sums, 0, p.rows * sizeof(T));
  const auto add = [&](int64_t entry) __attribute__((always_inline)) {
    int32_t row = p.indices[2 * entry], column = p.indices[2 * entry + 1];
    if (__builtin_expect(!Within(row, p.rows) || !Within(column, p.columns), 0)) {
      row = Wrapped(row, p.rows), column = Wrapped(column, p.columns);
      if (!Within(row, p.rows) || !Within(column, p.columns)) return;
    }
    sums[row] += p.data[entry] * p.dense[column];
  };
  // Sorted neighbours wait on the same sum, so four distant runs advance together.
  const int64_t run = (last - first) / 4;
  for (int64_t entry = first; entry < first + run; ++entry) {
    add(entry), add(entry + run), add(entry + 2 * run), add(entry + 3 * run);
  }
  for (int64_t entry = first + 4 * run; entry < last; ++entry) add(entry);
}

// Each thread takes a share of the entries into sums of its own, which are then added in order.
template <class T>
void MultiplyCooVector(const Threads& threads, const SparseProduct<T>& p, int64_t shares) {
  const Scratch<T> others((shares - 1) * p.rows);
  threads.Run(shares, [&](int64_t share) {
    MultiplyCooEntries(p, PartStart(p.nse, shares, share), PartStart(p.nse, shares, share + 1),
                       share ? others.data() + (share - 1) * p.rows : p.out);
  });
  const int64_t tasks = threads.TasksFor((shares - 1) * p.rows * sizeof(T));
  threads.Run(tasks, [&](int64_t task) {
    const int64_t first = PartStart(p.rows, tasks, task), last = PartStart(p.rows, tasks, task + 1);
    for (int64_t share = 1; share < shares; ++share) {
      AddScaledRow(p.out + first, T{1}, others.data() + (share - 1) * p.rows + first, last - first);
    }
  });
}

inline bool NeverFalls(const int32_t* values, int64_t count) {
  using Lanes = Vec<int32_t>;
  Lanes fell{};
  int64_t i = 0;
  for (; i + kLanes<int32_t> < count; i += kLanes<int32_t>) {
    fell |= LoadBytes<Lanes>(values + i) > LoadBytes<Lanes>(values + i + 1);
  }
  return !Any(fell) && std::is_sorted(values + i, values + count);
}

template <class T>
void Multiply(const Threads& threads, SparseProduct<T> p) {
  // A traced indptr may fall. It then counts as sorted, as it does in every other kernel.
  std::vector<int32_t> sorted;
  if (p.indptr && !NeverFalls(p.indptr, p.rows + 1)) {
    sorted.assign(p.indptr, p.indptr + p.rows + 1);
    std::sort(sorted.begin(), sorted.end());
    p.indptr = sorted.data();
  }
  int64_t tasks = threads.TasksFor((p.nse * (p.n + 2) + p.rows * p.n) * sizeof(T));
  if (!p.indptr) tasks = std::min(tasks, threads.count());
  if (!p.indptr && p.n == 1) {
    // More shares than entries in a row would spend their time on zeros.
    return MultiplyCooVector(threads, p, std::clamp<int64_t>(p.nse / p.rows, 1, tasks));
  }
  threads.Run(tasks, [&](int64_t task) {
    const int64_t first = PartStart(p.rows, tasks, task), last = PartStart(p.rows, tasks, task + 1);
    p.indptr ? MultiplyCsrRows(p, first, last) : MultiplyCooBand(p, first, last);
  });
}
