// Rotary position embedding. Each pair of features (a, b) is turned by an angle t, to become
// gain * (a cos t - b sin t, b cos t + a sin t), where t is the token's position times the pair's
// frequency. Pair i is features 2i and 2i + 1 if `interleaved`, and otherwise i and i + pairs.
// Later features pass through.
//
// Rotation describes how x lies, with the axes around those of the sequence and the features
// merged, so that no layout needs a transpose. native_kernels.h cuts up the work.

#include "kernellib/backends/native/handler.h"

namespace kernellib {

// x is [batch, outer, seq, middle, features, inner], with seq and features swapped when
// `seq_minor`. Each stream of positions is [batch, seq]. The output may be x itself.
struct Rotation {
  const int32_t* positions[3];
  const double* frequencies;
  // Each frequency in 2^-32 turns, padded with zeros to a whole vector.
  std::vector<uint32_t> whole_turns;
  std::vector<float> fraction_turns;
  std::vector<int32_t> streams;  // Of each pair, padded alike. Empty where there is one stream.
  double gain;
  bool interleaved, seq_minor;
  int64_t batch, outer, seq, middle, inner, features, pairs;

  const int32_t* PositionsOf(int64_t pair) const {
    return positions[streams.empty() ? 0 : streams[pair]];
  }
};

}  // namespace kernellib

#define KL_KERNELS "kernellib/ops/rope/native_kernels.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {

static ffi::Error Rope(ffi::ThreadPool pool, Input x, Indices positions, ffi::RemainingArgs more,
                       ffi::Span<const double> frequencies, ffi::Span<const int32_t> whole_turns,
                       ffi::Span<const float> fraction_turns, ffi::Span<const int32_t> streams,
                       double gain, bool interleaved, bool seq_minor, int64_t middle, int64_t inner,
                       int64_t features, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t seq = positions.dimensions().back(), pairs = frequencies.size();
    const int64_t batch = positions.element_count() / seq;
    const int64_t outer = x.element_count() / (batch * seq * middle * inner * features);
    Rotation rotation{{positions.typed_data()},
                      frequencies.begin(),
                      {whole_turns.begin(), whole_turns.end()},
                      {fraction_turns.begin(), fraction_turns.end()},
                      {},
                      gain,
                      interleaved,
                      seq_minor,
                      batch,
                      outer,
                      seq,
                      middle,
                      inner,
                      features,
                      pairs};
    rotation.whole_turns.resize(RoundUp(pairs, 16));
    rotation.fraction_turns.resize(RoundUp(pairs, 16));
    if (more.size() == 2) {
      for (size_t i = 0; i < 2; ++i) rotation.positions[i + 1] = more.get<Indices>(i)->typed_data();
      rotation.streams.assign(streams.begin(), streams.end());
      rotation.streams.resize(RoundUp(pairs, 16));
    }
    if (out->untyped_data() != x.untyped_data()) {
      PrepareOutput(out->untyped_data(), out->size_bytes());
    }
    return WithFloatType(x.element_type(), [&](auto element) {
      using T = decltype(element);
      KL_DISPATCH(Rotate(threads, rotation, Data<const T>(x), Data<T>(*out)));
    });
  });
}

KL_HANDLER(rope, Rope,
           .Arg<Input>()
               .Arg<Indices>()
               .RemainingArgs()
               .Attr<ffi::Span<const double>>("frequencies")
               .Attr<ffi::Span<const int32_t>>("whole_turns")
               .Attr<ffi::Span<const float>>("fraction_turns")
               .Attr<ffi::Span<const int32_t>>("streams")
               .Attr<double>("gain")
               .Attr<bool>("interleaved")
               .Attr<bool>("seq_minor")
               .Attr<int64_t>("middle")
               .Attr<int64_t>("inner")
               .Attr<int64_t>("features")
               .Ret<Input>());

}  // namespace kernellib
