// top_k: the k elements with the highest keys in each row, best first, and their indices. Of equal
// elements the earlier comes first. x lies as [row][length], and both results as [row][k].
//
// A task takes whole rows, and reads each once. It collects candidates until it has 2k, keeps the
// best k, and from then on admits only what beats the last of those. So most of a long row is
// usually passed over a vector at a time, and only k elements are ever sorted.

#include "kernellib/backends/native/handler.h"

namespace kernellib {

// XORing the two flips into an element's bits gives a key that is ordered as a signed integer.
template <class I>
struct Selection {
  const I* x;
  I* values;
  int32_t* indices;
  int64_t length, k;
  I flip, flip_if_negative;
};

// The most candidates that one step of a scan can add: four of the widest vectors, of bytes.
constexpr int64_t kMostAtOnce = 256;

// An element as one integer, which is smaller the earlier it comes in the result.
template <class I>
struct Ranks {
  using Rank = std::conditional_t<sizeof(I) == 8, __int128, int64_t>;
  static Rank Of(I key, int64_t index) { return Rank(I(~key)) * (int64_t{1} << 32) + index; }
  static I Key(Rank rank) { return ~I(rank >> 32); }
  static int32_t Index(Rank rank) { return int32_t(rank & 0x7fffffff); }
};

}  // namespace kernellib

#define KL_KERNELS "kernellib/ops/top_k/native_kernels.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {

template <class I>
static void Select(const Threads& threads, const Selection<I>& s, int64_t rows) {
  using Rank = typename Ranks<I>::Rank;
  const int64_t tasks = std::min(rows, threads.TasksFor(rows * (s.length * sizeof(I) + 64 * s.k)));
  // Pruning costs about as much as the candidates are many, so it waits until they have doubled.
  const int64_t room = std::min(s.length, 2 * s.k);
  threads.Run(tasks, [&](int64_t task) {
    const Scratch<Rank> scratch(room + kMostAtOnce);
    Rank* const best = scratch.data();
    for (int64_t row = PartStart(rows, tasks, task); row < PartStart(rows, tasks, task + 1);
         ++row) {
      const I* const x = s.x + row * s.length;
      I least = std::numeric_limits<I>::min();
      int64_t count = 0;
      for (int64_t at = 0; at < s.length; count = s.k) {
        count = KL_DISPATCH(Collect(s, x, at, least, best, count, room));
        std::nth_element(best, best + s.k - 1, best + count);
        // A later element that only ties the last of the best loses to it.
        if ((least = Ranks<I>::Key(best[s.k - 1])) == std::numeric_limits<I>::max()) break;
        ++least;
      }
      std::sort(best, best + s.k);
      for (int64_t i = 0; i < s.k; ++i) {
        s.values[row * s.k + i] = x[s.indices[row * s.k + i] = Ranks<I>::Index(best[i])];
      }
    }
  });
}

static ffi::Error TopK(ffi::ThreadPool pool, Input x, int64_t flip, int64_t flip_if_negative,
                       Output values, Output indices) {
  return WithThreads(pool, [&](const Threads& threads) {
    return WithBitsType(x.element_type(), [&](auto bits) {
      using I = decltype(bits);
      const int64_t length = x.dimensions().back(), k = values->dimensions().back();
      const Selection<I> problem{Data<I>(x), Data<I>(*values), Data<int32_t>(*indices), length,
                                 k,          I(flip),          I(flip_if_negative)};
      Select(threads, problem, x.element_count() / length);
    });
  });
}

KL_HANDLER(top_k, TopK,
           .Arg<Input>()
               .Attr<int64_t>("flip")
               .Attr<int64_t>("flip_if_negative")
               .Ret<Input>()
               .Ret<Input>());

}  // namespace kernellib
