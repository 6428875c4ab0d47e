// Matrix products of which one axis is cut into segments at `bounds`. With s for a segment's range:
//
//   segmented_matmul  out[i] = lhs[:, s] @ rhs[s, :]   lhs [m, k], rhs [k, n], out [segments, m, n]
//   grouped_matmul    out[s, :] = lhs[s, :] @ rhs[i]   lhs [m, k], rhs [groups, k, n], out [m, n]
//
// For these two, `transposed` swaps the last two axes of lhs and of rhs respectively.
// grouped_columns is the grouped product with either lhs or the result transposed. Rows in no group
// give zeros. Quantised and prepared weights have kernels of their own, in panels/.
//
// Each handler only lists its segments as plain products at offsets into the arrays, so all share
// one planner (native_blocks.h) and one set of kernels (native_kernels.h).

#include "kernellib/ops/segmented_matmul/native_blocks.h"
#include "kernellib/ops/segmented_matmul/native_segments.h"

#define KL_KERNELS "kernellib/ops/segmented_matmul/native_kernels.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {
namespace {

Stored HowStored(ffi::DataType rhs, ffi::DataType lhs) {
  if (rhs == lhs) return Stored::kAsLhs;
  return rhs == ffi::F16 ? Stored::kFloat16 : Stored::kBFloat16;
}

Weights AsWeights(const Input& rhs, bool transposed, const Input& lhs) {
  const ffi::DataType type = rhs.element_type();
  return {Data<char>(rhs), int64_t(ffi::ByteWidth(type)),
          Layout{rhs.dimensions().back(), transposed}, HowStored(type, lhs.element_type())};
}

ffi::Error Multiply(const Threads& threads, const Input& lhs, const Weights& rhs, const Input& out,
                    const Layouts& layouts, std::vector<Block> products) {
  double work = 0;
  for (const Block& product : products) work += product.Work();
  const int64_t workers = std::clamp<double>(work / kSmallestTaskWork, 1, threads.count());
  const std::vector<Block> tasks = Plan(std::move(products), layouts, workers);
  PrepareOutput(out.untyped_data(), out.size_bytes());
  return WithFloatType(lhs.element_type(), [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto* to) {
      KL_DISPATCH(Multiply(threads, workers, tasks, layouts, Data<T>(lhs), rhs, to));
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
    if (n == 1) {  // One column is also one row, past which lhs can be streamed.
      ForEachSegment(bounds, k, [&](int64_t segment, int64_t begin, int64_t end) {
        products.push_back({begin, layouts.lhs.At(0, begin), segment * m, 1, end - begin, m});
      });
      return Multiply(threads, rhs, AsWeights(lhs, !transposed, rhs), *out,
                      {{k, true}, layouts.lhs, m}, std::move(products));
    }
    ForEachSegment(bounds, k, [&](int64_t segment, int64_t begin, int64_t end) {
      products.push_back({layouts.lhs.At(0, begin), begin * n, segment * m * n, m, end - begin, n});
    });
    return Multiply(threads, lhs, AsWeights(rhs, false, lhs), *out, layouts, std::move(products));
  });
}

ffi::Error MultiplyGroups(ffi::ThreadPool& pool, const Input& lhs, const Weights& rhs,
                          const Indices& bounds, const Input& out, bool lhs_is_transposed = false) {
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t m = out.dimensions()[0], n = out.dimensions()[1];
    const int64_t k = lhs.dimensions()[!lhs_is_transposed];
    const Layouts layouts{{lhs.dimensions()[1], !lhs_is_transposed}, rhs.layout, n};
    std::vector<Block> products;
    const int64_t used = ForEachSegment(bounds, m, [&](int64_t group, int64_t begin, int64_t end) {
      if (end == begin) return;
      products.push_back({layouts.lhs.At(begin, 0), group * k * n, begin * n, end - begin, k, n});
    });
    // The rows of no group are products of no depth.
    if (const int64_t before = FirstBound(bounds, m)) products.push_back({0, 0, 0, before, 0, n});
    if (used < m) products.push_back({0, 0, used * n, m - used, 0, n});
    return Multiply(threads, lhs, rhs, out, layouts, std::move(products));
  });
}

// Each of the `m` rows of the result holds what a column of the plain product would: a group's part
// is its matrix times its rows of lhs, so the operands change places.
ffi::Error MultiplyIntoColumns(ffi::ThreadPool& pool, const Input& lhs, const Input& rhs,
                               const Indices& bounds, const Input& out, int64_t m) {
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t n = lhs.dimensions()[0], k = lhs.dimensions()[1];
    std::vector<Block> products;
    const int64_t used = ForEachSegment(bounds, n, [&](int64_t group, int64_t begin, int64_t end) {
      if (end > begin) products.push_back({group * m * k, begin * k, begin, m, k, end - begin});
    });
    if (const int64_t before = FirstBound(bounds, n)) products.push_back({0, 0, 0, m, 0, before});
    if (used < n) products.push_back({0, 0, used, m, 0, n - used});
    const Layouts layouts{{k, true}, {k, true}, n};
    return Multiply(threads, rhs, AsWeights(lhs, true, rhs), out, layouts, std::move(products));
  });
}

ffi::Error GroupedMatmul(ffi::ThreadPool pool, Input lhs, Input rhs, Indices bounds,
                         bool transposed, Output out) {
  if (out->dimensions()[1] == 1 && lhs.element_type() == rhs.element_type()) {
    return MultiplyIntoColumns(pool, lhs, rhs, bounds, *out, 1);
  }
  return MultiplyGroups(pool, lhs, AsWeights(rhs, transposed, lhs), bounds, *out);
}

ffi::Error GroupedColumns(ffi::ThreadPool pool, Input lhs, Input rhs, Indices bounds,
                          bool transposed, Output out) {
  if (transposed) return MultiplyIntoColumns(pool, lhs, rhs, bounds, *out, out->dimensions()[0]);
  return MultiplyGroups(pool, lhs, AsWeights(rhs, false, lhs), bounds, *out, true);
}

}  // namespace

KL_HANDLER(segmented_matmul, SegmentedMatmul,
           .Arg<Input>().Arg<Input>().Arg<Indices>().Attr<bool>("transposed").Ret<Input>());
KL_HANDLER(grouped_matmul, GroupedMatmul,
           .Arg<Input>().Arg<Input>().Arg<Indices>().Attr<bool>("transposed").Ret<Input>());
KL_HANDLER(grouped_columns, GroupedColumns,
           .Arg<Input>().Arg<Input>().Arg<Indices>().Attr<bool>("transposed").Ret<Input>());

}  // namespace kernellib
