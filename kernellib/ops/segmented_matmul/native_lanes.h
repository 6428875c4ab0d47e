// Turns the operands' elements into the lanes that are multiplied. A line is a row of lhs or a
// column of rhs, and depth is the contracted axis. `Along` loads consecutive depths of one line,
// and `Across` loads neighbouring lines at one depth. Whatever lies past `depth` or `lines` loads
// as zeros, and is never read. Included once for each instruction set.

#include "kernellib/backends/native/pairs.h"

// A lane holds one element, in the type of the sums.
template <class T>
struct Widened {
  using Element = T;
  using Lane = Wide<T>;
  static constexpr int64_t kDepth = 1;

  static KL_INLINE Vec<Lane> Along(const T* from, int64_t depth) { return LoadFirst(from, depth); }

  static KL_INLINE TwoVectors<Lane> Across(const T* from, int64_t, int64_t, int64_t lines) {
    constexpr int64_t kHalf = kLanes<Lane>;
    return {LoadFirst(from, lines),
            lines > kHalf ? LoadFirst(from + kHalf, lines - kHalf) : Vec<Lane>{}};
  }
};

// Reads rhs as lanes, for packing and streaming alike. Places are rows and columns from the first
// element on, as they lie in memory.
template <class Lanes>
struct Plain {
  using Element = typename Lanes::Element;
  using Lane = typename Lanes::Lane;
  static constexpr int64_t kDepth = Lanes::kDepth;

  const Element* data;
  int64_t stride;

  template <class Weights>
  static Plain Of(const Weights& rhs) {
    return {reinterpret_cast<const Element*>(rhs.data), rhs.layout.stride};
  }

  KL_INLINE Vec<Lane> Along(int64_t row, int64_t column, int64_t depth) const {
    return Lanes::Along(data + row * stride + column, depth);
  }

  KL_INLINE TwoVectors<Lane> Across(int64_t row, int64_t column, int64_t depth,
                                    int64_t lines) const {
    return Lanes::Across(data + row * stride + column, stride, depth, lines);
  }
};

template <class Lane, class Out>
KL_INLINE void StoreSums(Out* to, Vec<Wide<Out>> left, Vec<Wide<Out>> right) {
#if KL_X86_BITS == 512
  if constexpr (std::is_same_v<Lane, Paired::Lane> && std::is_same_v<Out, BFloat16>) {
    Words both;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(left), "v"(right));
    return StoreBytes(to, both);
  }
#endif
  Store(to, left);
  Store(to + kLanes<Wide<Out>>, right);
}

// Lays contiguous lines out as rows of lanes, padded with zeros to whole vectors.
template <class Lanes>
void PackLines(const typename Lanes::Element* from, int64_t stride, int64_t lines, int64_t depth,
               typename Lanes::Lane* to, int64_t to_stride) {
  constexpr int64_t kStep = kLanes<typename Lanes::Lane> * Lanes::kDepth;
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t k = 0; k < depth; k += kStep) {
      StoreBytes(to + line * to_stride + k / Lanes::kDepth,
                 Lanes::Along(from + line * stride + k, depth - k));
    }
  }
}
