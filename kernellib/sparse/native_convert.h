// Converts between a row-major dense array and coordinate form, whose indices lie as [entry][axis].
// Included once for each instruction set.
//
// FromDense keeps the entries in row-major order, so where a task writes depends on how many the
// earlier tasks find. It therefore makes two passes: the first counts and notes the nonzeros of
// each task's range, and the second writes them. ToDense zeroes the array and adds each entry to
// it.

// Counts the nonzero elements in [begin, end), and calls visit(number, place) for the first `most`.
template <class I, class Visit>
int64_t FindNonzeros(const I* x, I mask, int64_t begin, int64_t end, int64_t most, Visit visit) {
  int64_t count = 0, at = begin;
  // A batch of lane masks is gathered without a branch, since where nonzeros lie is unpredictable.
  constexpr int64_t kBatch = 64;
  struct {
    int64_t at;
    uint64_t lanes;
  } groups[kBatch];
  while (at + 64 <= end) {
    int64_t found = 0;
    for (const int64_t stop = std::min(at + 64 * kBatch, end - 63); at < stop; at += 64) {
      uint64_t zeros = 0;
#pragma GCC unroll 16
      for (int64_t lane = 0; lane < 64; lane += kLanes<I>) {
        if (lane * sizeof(I) % 64 == 0) PrefetchAhead(x + at + lane);
        zeros |= LaneBits<I>((LoadBytes<Vec<I>>(x + at + lane) & mask) == 0) << lane;
      }
      groups[found] = {at, ~zeros};
      found += ~zeros != 0;
    }
    for (int64_t group = 0; group < found; ++group) {
      uint64_t lanes = groups[group].lanes;
      for (; lanes && count < most; lanes &= lanes - 1, ++count) {
        visit(count, groups[group].at + __builtin_ctzll(lanes));
      }
      count += __builtin_popcountll(lanes);
    }
  }
  for (; at < end; ++at) {
    if ((x[at] & mask) && count++ < most) visit(count - 1, at);
  }
  return count;
}

// Returns the number of nonzero elements, of which the first `nse` are stored.
template <class I>
int64_t FromDense(const Threads& threads, const I* x, I mask, Shape shape, int64_t nse, I* data,
                  int32_t* indices) {
  const int64_t rank = shape.size();
  int64_t size = 1;
  for (const int64_t extent : shape) size *= extent;
  const int64_t tasks =
      std::max(threads.TasksFor(size * sizeof(I)), CeilDiv(size, int64_t{1} << 32));
  // Each task notes where its nonzeros lie, up to twice its share. One with more searches again.
  const int64_t noted = std::min(CeilDiv(size, tasks), 2 * nse / tasks + 32);
  const Scratch<uint32_t> offsets(tasks * noted);
  std::vector<int64_t> starts(tasks + 1);
  threads.Run(tasks, [&](int64_t task) {
    const int64_t begin = PartStart(size, tasks, task);
    uint32_t* mine = offsets.data() + task * noted;
    starts[task + 1] =
        FindNonzeros(x, mask, begin, PartStart(size, tasks, task + 1), noted,
                     [=](int64_t number, int64_t place) { mine[number] = place - begin; });
  });
  for (int64_t task = 0; task < tasks; ++task) starts[task + 1] += starts[task];
  const int64_t stored = std::min(starts[tasks], nse);

  const int64_t writers = std::min(tasks, threads.TasksFor(stored * 32));
  threads.Run(writers, [&](int64_t writer) {
    const int64_t last = PartStart(tasks, writers, writer + 1), width = shape.back();
    for (int64_t task = PartStart(tasks, writers, writer); task < last; ++task) {
      const int64_t first = starts[task], count = std::min(starts[task + 1], stored) - first;
      const int64_t begin = PartStart(size, tasks, task);
      int64_t row_start = -width;
      const auto write = [&](int64_t number, int64_t place) {
        int32_t* index = indices + (first + number) * rank;
        if (place < row_start + width) {
          for (int64_t axis = 0; axis < rank - 1; ++axis) index[axis] = index[axis - rank];
        } else {
          int64_t row = place / width;
          row_start = row * width;
          for (int64_t axis = rank - 2; axis >= 0; row /= shape[axis--])
            index[axis] = row % shape[axis];
        }
        index[rank - 1] = place - row_start;
        data[first + number] = x[place];
      };
      if (count > noted) {
        FindNonzeros(x, mask, begin, PartStart(size, tasks, task + 1), count, write);
        continue;
      }
      for (int64_t number = 0; number < count; ++number) {
        write(number, begin + offsets.data()[task * noted + number]);
      }
    }
  });
  for (int64_t entry = stored; entry < nse; ++entry) {
    data[entry] = 0;
    std::copy(shape.begin(), shape.end(), indices + entry * rank);
  }
  return starts[tasks];
}

template <class T>
KL_INLINE void Accumulate(T* total, const T* term) {
  if constexpr (std::is_arithmetic_v<T>) {
    *total += *term;
  } else {
    StoreFirst(total, LoadFirst(total, 1) + LoadFirst(term, 1), 1);
  }
}

// Each thread owns a band of leading rows, so entries may come in any order and no sum is shared.
template <class T>
void ToDense(const Threads& threads, const T* data, const int32_t* indices, int64_t nse,
             Shape shape, T* out) {
  const int64_t rank = shape.size();
  int64_t row_size = 1;
  for (int64_t axis = 1; axis < rank; ++axis) row_size *= shape[axis];
  Zero(threads, out, shape[0] * row_size * sizeof(T));
  const int64_t bands = std::min(threads.count(), threads.TasksFor(nse * 64));
  threads.Run(bands, [&](int64_t band) {
    const int64_t begin = PartStart(shape[0], bands, band),
                  end = PartStart(shape[0], bands, band + 1);
    for (int64_t entry = 0; entry < nse; ++entry) {
      const int32_t* index = indices + entry * rank;
      int64_t place = Wrapped(index[0], shape[0]), axis = 1;
      if (place < begin || place >= end) continue;
      for (; axis < rank; ++axis) {
        const int32_t own = Wrapped(index[axis], shape[axis]);
        if (!Within(own, shape[axis])) break;
        place = place * shape[axis] + own;
      }
      if (axis == rank) Accumulate(out + place, data + entry);
    }
  });
}
