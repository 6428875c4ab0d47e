// The grouped product of rounded rows with int8 or int4 weights, in integers. lhs lies as [m][k],
// the weights as [group][n][k], their scales as [group][block of k][n], and the result as [m][n].
//
// First, each kRoundedDepth elements of a row of lhs are rounded to int8 with a step of their own.
// Then a result is the sum, over those blocks, of an integer dot product times the step and the
// weights' scale. A task takes some columns for up to kMostRoundedRows rows of one group, so that
// those rows share one read of the weights.

#include "kernellib/ops/segmented_matmul/native_segments.h"

namespace kernellib {

constexpr int64_t kRoundedDepth = 32;
constexpr int64_t kMostRoundedRows = 48;  // Together they stay in the L2 cache.
constexpr int64_t kWeightBytesAhead = 512, kScaleRowsAhead = 4;  // How far ahead they are fetched.

// Part of a row of lhs, which stands for `values * step`.
struct RoundedBlock {
  int8_t values[kRoundedDepth];
  float step;
  int32_t correction;  // Cancels what is added to the weights to make them unsigned.
};

// A block's sum of products is an integer below 2^20. If its largest element is within these
// bounds, that sum times the step is a normal float32, so only the weights' scale can take it out
// of range.
constexpr float kLeastUsual = 0x1p-110f, kMostUsual = 0x1p110f;
constexpr float kLeastNormal = std::numeric_limits<float>::min();  // Less counts as zeros.

inline bool IsExtreme(float largest) {
  return largest > kMostUsual || (largest < kLeastUsual && largest >= kLeastNormal);
}

// Rows of one group. Their blocks lie as [block][row].
struct Rows {
  int64_t group, first, count;
  bool are_extreme = false;  // Whether any of their blocks is.
};

struct RoundedProduct {
  const void *lhs, *rhs, *scales;
  void* out;
  RoundedBlock* rounded;
  float* largests;  // Each block's largest magnitude, which survives where its step is flushed.
  int64_t k, n, scale_rows, blocks_of_a_scale;

  int64_t blocks() const { return CeilDiv(k, kRoundedDepth); }
};

// `strips * lanes` columns from `begin` on.
struct Span {
  Rows rows;
  int64_t begin, strips, lanes;
};

// All that depends on a float dtype, so that the rest is compiled once.
struct Edges {
  void (*gather_scales)(RoundedProduct, Span, float*);
  void (*store_strips)(const RoundedProduct&, const Span&, int64_t, const float*);
};

}  // namespace kernellib

#define KL_KERNELS "kernellib/ops/segmented_matmul/native_rounded.h"
#include "kernellib/backends/native/for_each_isa.h"

// Without VNNI, the 64-byte path would have no dot product of bytes.
#if defined(__x86_64__)
#define KL_DISPATCH_BYTES(...)                        \
  (UsesVnni()                   ? avx512::__VA_ARGS__ \
   : CurrentIsa() >= Isa::kAvx2 ? avx2::__VA_ARGS__   \
                                : portable::__VA_ARGS__)
#else
#define KL_DISPATCH_BYTES KL_DISPATCH
#endif

namespace kernellib {
namespace {

constexpr int64_t kColumnStep = 32;  // Whole strips, on every path.
// A task's scales must stay in the cache, and its streams should be long.
constexpr int64_t kMostTaskWeights = 1 << 20;
constexpr int64_t kLeastWorkerCost = 64 << 10;

struct Task {
  Rows rows;
  int64_t begin, end;  // Of its columns.
};

// About the bytes that could be read in the same time.
int64_t Cost(const RoundedProduct& p, const Rows& rows) { return p.k * p.n * (rows.count + 3) / 5; }

std::vector<Task> Plan(const Threads& threads, const RoundedProduct& p,
                       const std::vector<Rows>& all) {
  int64_t cost = 1;
  for (const Rows& rows : all) cost += Cost(p, rows);
  const int64_t workers = std::clamp<int64_t>(cost / kLeastWorkerCost, 1, threads.count());
  const int64_t share = CeilDiv(cost, workers), steps = CeilDiv(p.n, kColumnStep);
  const int64_t least = RoundUp(CeilDiv(p.k * p.n, kMostTaskWeights), all.size() > 1 ? 1 : workers);
  std::vector<Task> tasks;
  for (const Rows& rows : all) {
    const int64_t parts =
        std::clamp<int64_t>(std::max(least, CeilDiv(Cost(p, rows), share)), 1, steps);
    for (int64_t part = 0; part < parts; ++part) {
      tasks.push_back({rows, PartStart(steps, parts, part) * kColumnStep,
                       std::min(PartStart(steps, parts, part + 1) * kColumnStep, p.n)});
    }
  }
  return tasks;
}

// As WithFloatType, for the types whose sums are float32.
template <class Body>
auto OfNarrowType(const Input& array, Body body) {
  if (array.element_type() == ffi::F32) return body(float{});
  return array.element_type() == ffi::BF16 ? body(BFloat16{}) : body(Float16{});
}

template <class W>
void Multiply(const Threads& threads, const RoundedProduct& p, std::vector<Rows>& all,
              const Input& lhs, const Input& scales, const Input& out) {
  const auto round =
      OfNarrowType(lhs, [](auto x) { return KL_DISPATCH_BYTES(RoundRows<W, decltype(x)>); });
  const Edges edges{
      OfNarrowType(scales, [](auto x) { return KL_DISPATCH_BYTES(GatherScales<decltype(x)>); }),
      OfNarrowType(out, [](auto x) { return KL_DISPATCH_BYTES(StoreStrips<decltype(x)>); })};
  const int64_t parts = std::min<int64_t>(threads.TasksFor(4 * lhs.size_bytes()), all.size());
  threads.Run(parts, [&](int64_t part) {
    for (size_t i = part; i < all.size(); i += parts) all[i].are_extreme = round(p, all[i]);
  });
  const std::vector<Task> tasks = Plan(threads, p, all);
  const auto run = [&](int64_t i) {
    KL_DISPATCH_BYTES(MultiplyColumns<W>(p, tasks[i].rows, tasks[i].begin, tasks[i].end, edges));
  };
  threads.Run(tasks.size(), run);
}

ffi::Error RoundedMatmul(ffi::ThreadPool pool, Input lhs, Input rhs, Indices bounds, Input scales,
                         int64_t block_size, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t m = lhs.dimensions()[0], k = lhs.dimensions()[1], n = rhs.dimensions()[1];
    std::vector<Rows> all;
    const int64_t used = ForEachSegment(bounds, m, [&](int64_t group, int64_t begin, int64_t end) {
      const int64_t parts = CeilDiv(end - begin, kMostRoundedRows);
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t first = PartStart(end - begin, parts, part);
        all.push_back({group, begin + first, PartStart(end - begin, parts, part + 1) - first});
      }
    });
    const int64_t row_bytes = out->size_bytes() / m;
    PrepareOutput(out->untyped_data(), out->size_bytes());
    Zero(threads, out->untyped_data(), FirstBound(bounds, m) * row_bytes);
    Zero(threads, Data<char>(*out) + used * row_bytes, (m - used) * row_bytes);
    const Scratch<RoundedBlock> rounded(used * CeilDiv(k, kRoundedDepth));
    const Scratch<float> largests(used * CeilDiv(k, kRoundedDepth));
    const RoundedProduct p{lhs.untyped_data(),
                           rhs.untyped_data(),
                           scales.untyped_data(),
                           out->untyped_data(),
                           rounded.data(),
                           largests.data(),
                           k,
                           n,
                           scales.dimensions()[1],
                           CeilDiv(block_size, kRoundedDepth)};
    (rhs.element_type() == ffi::S4 ? Multiply<Int4Pair> : Multiply<int8_t>)(threads, p, all, lhs,
                                                                            scales, *out);
    return ffi::Error::Success();
  });
}

}  // namespace

KL_HANDLER(rounded_matmul, RoundedMatmul,
           .Arg<Input>()
               .Arg<Input>()
               .Arg<Indices>()
               .Arg<Input>()
               .Attr<int64_t>("block_size")
               .Ret<Input>());

}  // namespace kernellib
