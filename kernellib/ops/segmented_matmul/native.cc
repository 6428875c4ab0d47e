#include "kernellib/backends/handler.h"
#include "kernellib/ops/segmented_matmul/native_blocks.h"

#define KL_KERNELS "kernellib/ops/segmented_matmul/native_kernels.h"
#include "kernellib/backends/for_each_isa.h"

namespace kernellib {
namespace {

// Calls visit(segment, begin, end) with bounds that never fall and never pass `length`.
template <class Visit>
int64_t ForEachSegment(const Indices& bounds, int64_t length, Visit visit) {
  int64_t begin = 0;
  for (size_t segment = 0; segment + 1 < bounds.element_count(); ++segment) {
    const int64_t end = std::clamp<int64_t>(bounds.typed_data()[segment + 1], begin, length);
    visit(int64_t(segment), begin, end);
    begin = end;
  }
  return begin;
}

ffi::Error Multiply(const Threads& threads, const Input& lhs, const Input& rhs, const Input& out,
                    const Layouts& layouts, std::vector<Block> products) {
  double work = 0;
  for (const Block& product : products) work += product.Work();
  const int64_t workers = std::clamp<double>(work / kSmallestTaskWork, 1, threads.count());
  const std::vector<Block> tasks = Plan(std::move(products), layouts, workers);
  PrepareOutput(out.untyped_data(), out.size_bytes());
  return WithFloatType(lhs.element_type(), [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto* to) {
      KL_DISPATCH(Multiply(threads, workers, tasks, layouts, Data<T>(lhs), Data<T>(rhs), to));
    };
    out.element_type() == lhs.element_type() ? run(Data<T>(out)) : run(Data<Wide<T>>(out));
  });
}

ffi::Error SegmentedMatmul(ffi::ThreadPool pool, Input lhs, Input rhs, Indices bounds,
                           bool transposed, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t m = out->dimensions()[1], k = rhs.dimensions()[0], n = rhs.dimensions()[1];
    const Layouts layouts{{lhs.dimensions()[1], !transposed}, {n, false}, n};
    std::vector<Block> products;
    ForEachSegment(bounds, k, [&](int64_t segment, int64_t begin, int64_t end) {
      products.push_back({layouts.lhs.At(0, begin), begin * n, segment * m * n, m, end - begin, n});
    });
    return Multiply(threads, lhs, rhs, *out, layouts, std::move(products));
  });
}

ffi::Error GroupedMatmul(ffi::ThreadPool pool, Input lhs, Input rhs, Indices bounds,
                         bool transposed, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t m = lhs.dimensions()[0], k = lhs.dimensions()[1], n = out->dimensions()[1];
    const Layouts layouts{{k, true}, {rhs.dimensions()[2], transposed}, n};
    std::vector<Block> products;
    const int64_t used = ForEachSegment(bounds, m, [&](int64_t group, int64_t begin, int64_t end) {
      if (end > begin) products.push_back({begin * k, group * k * n, begin * n, end - begin, k, n});
    });
    if (used < m) products.push_back({0, 0, used * n, m - used, 0, n});
    return Multiply(threads, lhs, rhs, *out, layouts, std::move(products));
  });
}

}  // namespace

KL_HANDLER(segmented_matmul, SegmentedMatmul,
           .Arg<Input>().Arg<Input>().Arg<Indices>().Attr<bool>("transposed").Ret<Input>());
KL_HANDLER(grouped_matmul, GroupedMatmul,
           .Arg<Input>().Arg<Input>().Arg<Indices>().Attr<bool>("transposed").Ret<Input>());

}  // namespace kernellib
