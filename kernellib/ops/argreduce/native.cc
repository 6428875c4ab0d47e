// argmax and argmin: the index of the first largest or smallest element along one axis. A NaN wins.
//
// x lies as [outer][length][inner], and the result as [outer][inner]. Elements are read as integers
// of their own width. Python passes `flip`, which is XORed into each so that the wanted one is the
// largest, and so one kernel serves both ops and all dtypes of a width. native_kernels.h cuts up
// the work.

#include "kernellib/backends/native/handler.h"

namespace kernellib {

// Reduces the middle axis of x, seen as [outer, length, inner].
template <class I>
struct Reduction {
  const I* x;
  int32_t* out;
  int64_t outer, length, inner;
  I flip, nan_above;
};

struct Best {
  int64_t key, index;

  // Candidates come in order, so of equal ones the first stays.
  void Offer(Best later) {
    if (later.key > key) *this = later;
  }
};

}  // namespace kernellib

#define KL_KERNELS "kernellib/ops/argreduce/native_kernels.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {

// `nan_above` is the largest magnitude that is not a NaN, or 0 for integers.
static ffi::Error ArgReduce(ffi::ThreadPool pool, Input x, int64_t length, int64_t inner,
                            int64_t flip, int64_t nan_above, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    return WithBitsType(x.element_type(), [&](auto bits) {
      using I = decltype(bits);
      const int64_t outer = out->element_count() / inner;
      const Reduction<I> problem{Data<I>(x), Data<int32_t>(*out), outer, length, inner,
                                 I(flip),    I(nan_above)};
      PrepareOutput(problem.out, out->size_bytes());
      if (nan_above) return KL_DISPATCH(ArgReduce<I, true>(threads, problem));
      return KL_DISPATCH(ArgReduce<I, false>(threads, problem));
    });
  });
}

KL_HANDLER(argreduce, ArgReduce,
           .Arg<Input>()
               .Attr<int64_t>("length")
               .Attr<int64_t>("inner")
               .Attr<int64_t>("flip")
               .Attr<int64_t>("nan_above")
               .Ret<Input>());

}  // namespace kernellib
