// Computes the cosines and sines of position * frequency, times the gain, a vector at a time. The
// lanes are either the pairs of one token or the tokens of one pair. Included once for each
// instruction set.
//
// A float32 product would lose the angle at a large position. So the phase is kept as an integer,
// reduced to within an eighth of a turn, and only then put through a series. float64 calls the
// standard library for each lane.

template <class W>
struct CosSin {
  Vec<W> cos, sin;
};

// The phase is in 2^-32 turns, so the product's overflow drops just the whole turns.
KL_INLINE CosSin<float> FromPhase(Words positions, Words whole, Vec<float> fraction, float gain) {
  using Ints = Vec<int32_t>;
  const Vec<float> rest = __builtin_convertvector((Ints)positions, Vec<float>) * fraction;
  const Words phase = positions * whole + (Words) __builtin_convertvector(rest, Ints);
  const Words quadrant = (phase + (1u << 29)) >> 30;
  const Vec<float> angle = __builtin_convertvector((Ints)(phase - (quadrant << 30)), Vec<float>) *
                           float(6.283185307179586 * 0x1p-32);
  // Within an eighth of a turn these Taylor series are good to 3e-8.
  const Vec<float> z = angle * angle;
  const Vec<float> sin =
      angle + angle * z * (-1.f / 6 + z * (1.f / 120 + z * (-1.f / 5040 + z * (1.f / 362880))));
  const Vec<float> cos =
      1.f + z * (-1.f / 2 + z * (1.f / 24 + z * (-1.f / 720 + z * (1.f / 40320))));
  const auto swapped = (quadrant & 1) != 0;
  const Words cos_bits = (Words)(swapped ? sin : cos) ^ (quadrant + 1) >> 1 << 31;
  const Words sin_bits = (Words)(swapped ? cos : sin) ^ quadrant >> 1 << 31;
  return {(Vec<float>)cos_bits * gain, (Vec<float>)sin_bits * gain};
}

KL_INLINE void SetLane(CosSin<double>& to, int lane, double angle, double gain) {
  to.cos[lane] = std::cos(angle) * gain;
  to.sin[lane] = std::sin(angle) * gain;
}

// One token, and a vector of pairs from `pair` on.
template <class W>
KL_INLINE CosSin<W> AcrossPairs(const Rotation& r, int64_t token, int64_t pair) {
  if constexpr (std::is_same_v<W, float>) {
    Words positions = Splat<uint32_t>(r.positions[0][token]);
    for (uint32_t stream = 1; !r.streams.empty() && stream < 3; ++stream) {
      const Words own = Splat<uint32_t>(r.positions[stream][token]);
      positions = LoadBytes<Words>(&r.streams[pair]) == stream ? own : positions;
    }
    return FromPhase(positions, LoadBytes<Words>(&r.whole_turns[pair]),
                     Load(&r.fraction_turns[pair]), r.gain);
  } else {
    CosSin<W> result{};
    for (int lane = 0; lane < std::min(kLanes<W>, r.pairs - pair); ++lane) {
      SetLane(result, lane, r.PositionsOf(pair + lane)[token] * r.frequencies[pair + lane], r.gain);
    }
    return result;
  }
}

// One pair, and a vector of the `count` tokens from `token` on.
template <class W>
KL_INLINE CosSin<W> AcrossPositions(const Rotation& r, int64_t token, int64_t count, int64_t pair) {
  const int32_t* positions = r.PositionsOf(pair) + token;
  if constexpr (std::is_same_v<W, float>) {
    const Words bits = (Words)LoadFirst(reinterpret_cast<const float*>(positions), count);
    return FromPhase(bits, Splat(r.whole_turns[pair]), Splat(r.fraction_turns[pair]), r.gain);
  } else {
    CosSin<W> result{};
    for (int lane = 0; lane < std::min(kLanes<W>, count); ++lane) {
      SetLane(result, lane, positions[lane] * r.frequencies[pair], r.gain);
    }
    return result;
  }
}
