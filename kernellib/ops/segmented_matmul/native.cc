#include "kernellib/backends/handler.h"

namespace kernellib {

// out[m, n] = lhs[m, k] @ rhs[k, n], at these element offsets into the three arrays.
struct Block {
  int64_t lhs, rhs, out, m, k, n;

  // Even an empty product has an output to fill.
  double Work() const { return double(m) * n * (k + 16); }
};

// Row strides: rhs and the output have the same.
struct Strides {
  int64_t lhs, rhs;
};

}  // namespace kernellib

#define KL_KERNELS "kernellib/ops/segmented_matmul/native_kernels.h"
#include "kernellib/backends/for_each_isa.h"

namespace kernellib {
namespace {

constexpr int64_t kLongestSide = 1056;  // Bounds a task's scratch memory.
constexpr int64_t kSideStep = 96;       // A whole number of micro-tiles, on every path.
constexpr double kSmallestTaskWork = 1 << 21;

// Cuts the products into tasks, largest first. Each piece packs its operands again, so pieces are
// as large as they can be while the threads still finish together.
std::vector<Block> Plan(std::vector<Block> products, Strides strides, int64_t threads) {
  const auto lighter = [](const Block& a, const Block& b) { return a.Work() < b.Work(); };
  double left = 0;
  for (const Block& product : products) left += product.Work();
  const double finest = std::max(kSmallestTaskWork, left / (32 * threads));
  std::vector<Block> tasks;
  std::make_heap(products.begin(), products.end(), lighter);
  while (!products.empty()) {
    std::pop_heap(products.begin(), products.end(), lighter);
    Block first = products.back(), second = first;
    products.pop_back();
    const int64_t side = std::max(first.m, first.n);
    const bool unbalanced = threads > 1 && first.Work() > std::max(finest, left / (2 * threads));
    if (side <= kLongestSide && !(unbalanced && side > kSideStep)) {
      if (first.m > 0) tasks.push_back(first);
      left -= first.Work();
      continue;
    }
    const int64_t cut = RoundUp(side / 2, kSideStep);
    if (first.m >= first.n) {
      first.m = cut, second.m -= cut;
      second.lhs += cut * strides.lhs, second.out += cut * strides.rhs;
    } else {
      first.n = cut, second.n -= cut;
      second.rhs += cut, second.out += cut;
    }
    for (const Block& half : {first, second}) {
      products.push_back(half);
      std::push_heap(products.begin(), products.end(), lighter);
    }
  }
  return tasks;
}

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
                    std::vector<Block> products) {
  const Strides strides{lhs.dimensions().back(), rhs.dimensions().back()};
  double work = 0;
  for (const Block& product : products) work += product.Work();
  const int64_t workers = std::clamp<double>(work / kSmallestTaskWork, 1, threads.count());
  const std::vector<Block> tasks = Plan(std::move(products), strides, workers);
  PrepareOutput(out.untyped_data(), out.size_bytes());
  return WithFloatType(lhs.element_type(), [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto* to) {
      KL_DISPATCH(Multiply(threads, workers, tasks, strides, Data<T>(lhs), Data<T>(rhs), to));
    };
    out.element_type() == lhs.element_type() ? run(Data<T>(out)) : run(Data<Wide<T>>(out));
  });
}

ffi::Error SegmentedMatmul(ffi::ThreadPool pool, Input lhs, Input rhs, Indices bounds, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t m = lhs.dimensions()[0], k = lhs.dimensions()[1], n = rhs.dimensions()[1];
    std::vector<Block> products;
    ForEachSegment(bounds, k, [&](int64_t segment, int64_t begin, int64_t end) {
      products.push_back({begin, begin * n, segment * m * n, m, end - begin, n});
    });
    return Multiply(threads, lhs, rhs, *out, std::move(products));
  });
}

ffi::Error GroupedMatmul(ffi::ThreadPool pool, Input lhs, Input rhs, Indices bounds, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t m = lhs.dimensions()[0], k = lhs.dimensions()[1], n = rhs.dimensions()[2];
    std::vector<Block> products;
    const int64_t used = ForEachSegment(bounds, m, [&](int64_t group, int64_t begin, int64_t end) {
      if (end > begin) products.push_back({begin * k, group * k * n, begin * n, end - begin, k, n});
    });
    if (used < m) products.push_back({0, 0, used * n, m - used, 0, n});
    return Multiply(threads, lhs, rhs, *out, std::move(products));
  });
}

}  // namespace

KL_HANDLER(segmented_matmul, SegmentedMatmul,
           .Arg<Input>().Arg<Input>().Arg<Indices>().Ret<Input>());
KL_HANDLER(grouped_matmul, GroupedMatmul, .Arg<Input>().Arg<Input>().Arg<Indices>().Ret<Input>());

}  // namespace kernellib
