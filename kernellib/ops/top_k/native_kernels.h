// Scans a contiguous row for the few elements that can still be among the best. Four vectors share
// one comparison and one branch, since most hold no such element. Included once for each
// instruction set.

template <class I, class V>
KL_INLINE V KeyOf(const Selection<I>& s, V bits) {
  return bits ^ s.flip ^ ((bits >> (8 * sizeof(I) - 1)) & s.flip_if_negative);
}

// From `at` on, adds each element whose key is `least` or more to the `count` in `best`. It stops
// once there are `room`, moves `at` past what it has read, and returns the new count.
template <class I, class Rank>
int64_t Collect(const Selection<I> s, const I* x, int64_t& at, I least, Rank* best, int64_t count,
                int64_t room) {
  constexpr int kVectors = 4;
  int64_t i = at;
  for (; i + kVectors * kLanes<I> <= s.length && count < room; i += kVectors * kLanes<I>) {
    Vec<I> keys[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      if (v * kVectorBytes % 64 == 0) PrefetchAhead(x + i + v * kLanes<I>);
      keys[v] = KeyOf(s, LoadBytes<Vec<I>>(x + i + v * kLanes<I>));
    }
    if (__builtin_expect(!Any(Max(Max(keys[0], keys[1]), Max(keys[2], keys[3])) >= least), 1))
      continue;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      for (uint64_t lanes = LaneBits<I>(keys[v] >= least); lanes; lanes &= lanes - 1) {
        const int64_t index = i + v * kLanes<I> + __builtin_ctzll(lanes);
        best[count++] = Ranks<I>::Of(KeyOf(s, x[index]), index);
      }
    }
  }
  for (; i < s.length && count < room; ++i) {
    if (const I key = KeyOf(s, x[i]); key >= least) best[count++] = Ranks<I>::Of(key, i);
  }
  at = i;
  return count;
}
