#include "kernellib/backends/handler.h"

namespace kernellib {

// x is [batch, outer, seq, middle, features], or [batch, outer, features, middle, seq] when
// `seq_minor`. Positions are [batch, seq].
struct Rotation {
  const int32_t* positions;
  const double* frequencies;
  // Each frequency in 2^-32 turns, padded with zeros to a whole vector.
  std::vector<uint32_t> whole_turns;
  std::vector<float> fraction_turns;
  double gain;
  bool interleaved, seq_minor;
  int64_t batch, outer, seq, middle, features, pairs;
};

}  // namespace kernellib

#define KL_KERNELS "kernellib/ops/rope/native_kernels.h"
#include "kernellib/backends/for_each_isa.h"

namespace kernellib {

static ffi::Error Rope(ffi::ThreadPool pool, Input x, Indices positions,
                       ffi::Span<const double> frequencies, ffi::Span<const int32_t> whole_turns,
                       ffi::Span<const float> fraction_turns, double gain, bool interleaved,
                       bool seq_minor, int64_t middle, int64_t features, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t seq = positions.dimensions().back(), pairs = frequencies.size();
    const int64_t batch = positions.element_count() / seq;
    const int64_t outer = x.element_count() / (batch * seq * middle * features);
    Rotation rotation{positions.typed_data(),
                      frequencies.begin(),
                      {whole_turns.begin(), whole_turns.end()},
                      {fraction_turns.begin(), fraction_turns.end()},
                      gain,
                      interleaved,
                      seq_minor,
                      batch,
                      outer,
                      seq,
                      middle,
                      features,
                      pairs};
    rotation.whole_turns.resize(RoundUp(pairs, 16));
    rotation.fraction_turns.resize(RoundUp(pairs, 16));
    PrepareOutput(out->untyped_data(), out->size_bytes());
    return WithFloatType(x.element_type(), [&](auto element) {
      using T = decltype(element);
      KL_DISPATCH(Rotate(threads, rotation, Data<const T>(x), Data<T>(*out)));
    });
  });
}

KL_HANDLER(rope, Rope,
           .Arg<Input>()
               .Arg<Indices>()
               .Attr<ffi::Span<const double>>("frequencies")
               .Attr<ffi::Span<const int32_t>>("whole_turns")
               .Attr<ffi::Span<const float>>("fraction_turns")
               .Attr<double>("gain")
               .Attr<bool>("interleaved")
               .Attr<bool>("seq_minor")
               .Attr<int64_t>("middle")
               .Attr<int64_t>("features")
               .Ret<Input>());

}  // namespace kernellib
