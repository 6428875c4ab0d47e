// Divides `count` contiguous elements of type T by one scale, and stores them as int8 or float8,
// rounded to nearest and saturated. Included once for each instruction set.

template <class T, class Q>
void Quantise(const char* from, char* to, int64_t count, float scale) {
  const T* x = reinterpret_cast<const T*>(from);
  for (int64_t i = 0; i < count; i += kLanes<float>) {
    StoreFirst(reinterpret_cast<Q*>(to) + i, LoadFirst(x + i, count - i) / scale, count - i);
  }
}
