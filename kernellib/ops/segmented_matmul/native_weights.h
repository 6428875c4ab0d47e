// Reads rhs as lanes, for packing and streaming alike. Plain reads floats, Scaled multiplies
// quantised weights by their scales, and Unscaled leaves the scales for the caller to apply to
// sums. Places are rows and columns from the first element on, as they lie in memory. Included once
// for each instruction set.

template <class Lanes>
struct Plain {
  using Element = typename Lanes::Element;
  using Lane = typename Lanes::Lane;
  static constexpr int64_t kDepth = Lanes::kDepth;

  const Element* data;
  int64_t stride;

  static Plain Of(const Weights& rhs) {
    return {reinterpret_cast<const Element*>(rhs.data), rhs.layout.stride};
  }

  KL_INLINE Vec<Lane> Along(int64_t row, int64_t column, int64_t depth) const {
    return Lanes::Along(Advanced(data, row * stride + column), depth);
  }

  KL_INLINE TwoVectors<Lane> Across(int64_t row, int64_t column, int64_t depth,
                                    int64_t lines) const {
    return Lanes::Across(Advanced(data, row * stride + column), stride, depth, lines);
  }
};

// Reads quantised values as they are. Their scales cut the depth, and so can apply to sums.
template <class Q>
struct Unscaled : Plain<Widened<Q>> {
  Scales scales;  // From the first line on.

  static Unscaled Of(const Weights& rhs) {
    Scales own = rhs.scales;
    own.data += rhs.layout.lines_are_contiguous ? rhs.row : rhs.column;
    return {Plain<Widened<Q>>::Of(rhs), own};
  }
};

template <class Reader>
constexpr bool kIsUnscaled = std::is_same_v<Reader, Unscaled<typename Reader::Element>>;

// The scales of neighbouring columns that may lie in several blocks.
__attribute__((noinline)) inline Vec<float> GatherScales(const Scales scales, int64_t row,
                                                         int64_t column, int64_t count) {
  Vec<float> gathered{};
  for (int64_t lane = 0; lane < std::min(count, kLanes<float>); ++lane) {
    gathered[lane] = scales.data[scales.BlockOf(column + lane) * scales.stride + row];
  }
  return gathered;
}

// How the scales of one vector of weights lie.
enum class Spread { kContiguous, kOne, kScattered };

inline Spread SpreadOf(const Scales& scales) {
  if (scales.blocks_cut_rows) return Spread::kContiguous;
  const bool is_aligned = scales.blocks == 1 || scales.block_size % kLanes<float> == 0;
  return is_aligned ? Spread::kOne : Spread::kScattered;
}

// Dequantises in registers, to float32.
template <class Q, Spread kSpread>
struct Scaled {
  using Element = Q;
  using Lane = float;
  static constexpr int64_t kDepth = 1;

  const Q* data;
  int64_t stride, first_row, first_column;
  Scales scales;

  static Scaled Of(const Weights& rhs) {
    return {reinterpret_cast<const Q*>(rhs.data), rhs.layout.stride, rhs.row, rhs.column,
            rhs.scales};
  }

  KL_INLINE Vec<float> Along(int64_t row, int64_t column, int64_t count) const {
    const Vec<float> values = LoadFirst(Advanced(data, row * stride + column), count);
    row += first_row, column += first_column;
    if constexpr (kSpread == Spread::kContiguous) {
      return values * LoadFirst(scales.data + scales.BlockOf(row) * scales.stride + column, count);
    } else if constexpr (kSpread == Spread::kOne) {
      return values * scales.data[scales.BlockOf(column) * scales.stride + row];
    } else {
      return values * GatherScales(scales, row, column, count);
    }
  }

  KL_INLINE TwoVectors<float> Across(int64_t row, int64_t column, int64_t, int64_t lines) const {
    constexpr int64_t kHalf = kLanes<float>;
    return {Along(row, column, lines),
            lines > kHalf ? Along(row, column + kHalf, lines - kHalf) : Vec<float>{}};
  }
};
