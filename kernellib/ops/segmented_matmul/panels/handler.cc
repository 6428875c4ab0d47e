// The grouped product of quantised or prepared weights. It cuts each group's rows into batches and
// strips, fills the strips from lhs, and then shares the batches' columns among the threads.
//
// lhs is [m, k] and the result [m, n]. Scales and offsets are [group][block of k][n], or for
// prepared weights [group][panel][block of k][column].

#include "kernellib/ops/segmented_matmul/native_segments.h"
#include "kernellib/ops/segmented_matmul/panels/walk.h"

namespace kernellib {
namespace {

constexpr int64_t kMostBatchRows = 192;
constexpr int64_t kMostSumsBytes = 256 << 10;   // Of a task. They stay in the L2 cache.
constexpr int64_t kMostStripsBytes = 16 << 20;  // More rows are taken in several waves.
// Costs are about the bytes that could be read in the same time.
constexpr int64_t kLeastWorkerCost = 64 << 10, kLeastBalancedCost = 1 << 20;
constexpr int64_t kTasksPerWorker = 8;

// Rows of one group, which share each read of the weights.
struct Batch {
  int64_t group, first, rows;
};

// One thread's memory, and its choice of a method for each task.
class Worker {
 public:
  Worker(const Product& p, const Kernels& kernels, const Movers& movers)
      : p_(p), kernels_(kernels), movers_(movers) {}

  void Run(const Task& task) {
    if (task.rows < kernels_.many_rows) {
      const bool streams = kernels_.stream && task.rows <= kMostStreamedRows;
      const bool is_finite = streams ? Stream(task) : InTiles(task, false);
      // A sum of unscaled weights can overflow though the product does not.
      if (is_finite || !kernels_.dequantise) return;
    }
    InTiles(task, true);
  }

 private:
  float* Sums(int64_t count) {
    if (count > room_) sums_.emplace(room_ = count);
    return sums_->data();
  }

  // These two return whether all the results are finite.
  bool InTiles(const Task& task, bool dequantises) {
    Walk walk(p_, kernels_, movers_, task, dequantises);
    return walk.Run(space_, Sums(walk.SumsNeeded()));
  }

  bool Stream(const Task& task) {
    float* sums = Sums(2 * StreamedFloats(task));
    kernels_.stream(p_, movers_, task, sums);
    bool is_finite = true;
    for (int64_t column = task.begin; column < task.end; column += kPanelColumns) {
      is_finite &= movers_.store(p_, sums, task.strips->first, task.rows, column);
      sums += task.rows * kPanelColumns;
    }
    return is_finite;
  }

  const Product& p_;
  const Kernels& kernels_;
  const Movers& movers_;
  Workspace space_;
  std::optional<Scratch<float>> sums_;
  int64_t room_ = 0;
};

class Multiplication {
 public:
  Multiplication(const Threads& threads, const Product& p)
      : threads_(threads),
        p_(p),
        kernels_(p.is_rounded ? IntegerKernels(p) : FloatKernels(p)),
        movers_(MoversFor(p)) {}

  void Run(const std::vector<Batch>& batches) const {
    const int64_t row_bytes = ValueBytes() + Terms() * sizeof(Term);
    for (auto begin = batches.begin(), end = begin; begin != batches.end(); begin = end) {
      int64_t rows = 0;
      while (end != batches.end() && rows * row_bytes < kMostStripsBytes) rows += end++->rows;
      RunWave(&*begin, end - begin, rows);
    }
  }

 private:
  // Of one row.
  int64_t ValueBytes() const { return p_.padded_k() * kernels_.value_bytes; }
  int64_t Terms() const {
    return p_.is_rounded || (p_.offsets.data && p_.run >= kChunk) ? p_.runs() : 0;
  }

  int64_t Cost(const Task& task) const {
    const int64_t eighths = BitsOf(p_.format) + task.rows * (p_.is_rounded ? 1 : 3);
    return p_.padded_k() * (task.end - task.begin) * eighths / 8;
  }

  void RunWave(const Batch* batches, int64_t count, int64_t rows) const {
    const Scratch<char> values(rows * ValueBytes());
    const Scratch<Term> terms(rows * Terms());
    std::vector<Strip> strips;
    strips.reserve(rows);  // So that the tasks can point into it.
    std::vector<Task> whole;
    int64_t placed = 0;
    for (const Batch* batch = batches; batch < batches + count; ++batch) {
      Task task{strips.data() + strips.size(), 0, batch->group, batch->rows, 0, p_.n};
      for (int64_t row = 0, height; row < batch->rows; row += height, placed += height) {
        height = std::min(batch->rows - row, kMostStripRows);
        while (!kernels_.on_words.of[height]) --height;
        strips.push_back({batch->first + row, height, values.data() + placed * ValueBytes(),
                          Terms() ? terms.data() + placed * Terms() : nullptr});
        ++task.strip_count;
      }
      whole.push_back(task);
    }
    const int64_t parts = std::min<int64_t>(threads_.TasksFor(32 * rows * p_.k), strips.size());
    threads_.Run(parts, [&](int64_t part) {
      const int64_t end = PartStart(strips.size(), parts, part + 1);
      for (int64_t i = PartStart(strips.size(), parts, part); i < end; ++i)
        kernels_.fill_strip(p_, strips[i]);
    });
    RunTasks(std::move(whole));
  }

  // Cuts the tasks' columns, largest first, so that the workers can finish together.
  std::vector<Task> Cut(std::vector<Task> whole, int64_t cost, int64_t workers) const {
    const bool is_wide = p_.arrangement == Arrangement::kDepthFirst;
    const int64_t step = is_wide ? kWideTileColumns : kPanelColumns, steps = CeilDiv(p_.n, step);
    const int64_t each =
        std::clamp<int64_t>(cost / workers / kLeastBalancedCost, 1, kTasksPerWorker);
    const int64_t share = workers > 1 ? CeilDiv(cost, workers * each) : cost;
    std::sort(whole.begin(), whole.end(), [](auto& a, auto& b) { return a.rows > b.rows; });
    std::vector<Task> tasks;
    for (Task task : whole) {
      int64_t parts =
          std::max({CeilDiv(Cost(task), share), CeilDiv(task.rows * p_.n * 4, kMostSumsBytes),
                    is_wide ? CeilDiv(p_.n, kMostWideColumns) : 1});
      parts = std::min(whole.size() == 1 ? RoundUp(parts, workers) : parts, steps);
      for (int64_t part = 0; part < parts; ++part) {
        task.begin = PartStart(steps, parts, part) * step;
        task.end = std::min(PartStart(steps, parts, part + 1) * step, p_.n);
        tasks.push_back(task);
      }
    }
    return tasks;
  }

  void RunTasks(std::vector<Task> whole) const {
    int64_t cost = 1;
    for (const Task& task : whole) cost += Cost(task);
    const int64_t workers = std::clamp<int64_t>(cost / kLeastWorkerCost, 1, threads_.count());
    const std::vector<Task> tasks = Cut(std::move(whole), cost, workers);
    std::atomic<size_t> next{0};
    threads_.Run(workers, [&](int64_t) {
      Worker worker(p_, kernels_, movers_);
      for (size_t i; (i = next++) < tasks.size();) worker.Run(tasks[i]);
    });
  }

  const Threads& threads_;
  const Product& p_;
  const Kernels kernels_;
  const Movers movers_;
};

Real RealOf(const Input& array) {
  const ffi::DataType type = array.element_type();
  if (type == ffi::F32 || type == ffi::BF16)
    return type == ffi::F32 ? Real::kFloat32 : Real::kBFloat16;
  return type == ffi::F16 ? Real::kFloat16 : Real::kPowerOfTwo;
}

Format FormatOf(const Input& rhs, const Input& lhs) {
  switch (rhs.element_type()) {
    case ffi::S4:
      return Format::kInt4;
    case ffi::U4:
      return Format::kUint4;
    case ffi::F4E2M1FN:
      return Format::kFloat4;
    case ffi::S8:
      return Format::kInt8;
    case ffi::U8:
      return Format::kUint8;
    case ffi::F8E4M3FN:
      return Format::kE4M3;
    case ffi::F8E5M2:
      return Format::kE5M2;
    default:
      const bool is_paired = lhs.element_type() == ffi::BF16 && CurrentIsa() == Isa::kAvx512Bf16;
      return is_paired ? Format::kPairs : Format::kBFloat16;
  }
}

Factors FactorsOf(const std::optional<Input>& array, Arrangement arrangement) {
  if (!array) return {};
  const auto shape = array->dimensions();
  const int64_t group_stride = array->element_count() / shape[0];
  if (arrangement == Arrangement::kPanels)
    return {array->untyped_data(), RealOf(*array), group_stride, shape[2] * shape[3], shape[3]};
  return {array->untyped_data(), RealOf(*array), group_stride, kPanelColumns, shape[2]};
}

ffi::Error PanelMatmul(ffi::ThreadPool pool, Input lhs, Input rhs, Indices bounds,
                       std::optional<Input> scales, std::optional<Input> offsets, int64_t layout,
                       int64_t block_size, bool is_rounded, bool is_backward, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t m = lhs.dimensions()[0], k = lhs.dimensions()[1], n = out->element_count() / m;
    const auto arrangement = static_cast<Arrangement>(layout);
    if (!is_backward && block_size >= k) block_size = RoundUp(k, kLongestRun);
    const int64_t run =
        is_backward ? 1 : std::gcd(block_size, is_rounded ? kRoundedDepth : kLongestRun);
    const Product p{lhs.untyped_data(),
                    rhs.untyped_data(),
                    out->untyped_data(),
                    RealOf(lhs),
                    RealOf(*out),
                    FormatOf(rhs, lhs),
                    arrangement,
                    FactorsOf(scales, arrangement),
                    FactorsOf(offsets, arrangement),
                    k,
                    n,
                    block_size,
                    run,
                    is_rounded,
                    is_backward};
    std::vector<Batch> batches;
    const int64_t used = ForEachSegment(bounds, m, [&](int64_t group, int64_t begin, int64_t end) {
      if (end == begin) return;
      const int64_t parts = CeilDiv(end - begin, kMostBatchRows);
      const int64_t rows = RoundUp(CeilDiv(end - begin, parts), 2 * kMostStripRows);
      for (int64_t first = begin; first < end; first += rows)
        batches.push_back({group, first, std::min(rows, end - first)});
    });
    const int64_t row_bytes = out->size_bytes() / m;
    PrepareOutput(p.out, out->size_bytes());
    Zero(threads, p.out, FirstBound(bounds, m) * row_bytes);
    Zero(threads, Data<char>(*out) + used * row_bytes, (m - used) * row_bytes);
    Multiplication(threads, p).Run(batches);
    return ffi::Error::Success();
  });
}

}  // namespace

KL_HANDLER(panel_matmul, PanelMatmul,
           .Arg<Input>()
               .Arg<Input>()
               .Arg<Indices>()
               .OptionalArg<Input>()
               .OptionalArg<Input>()
               .Attr<int64_t>("layout")
               .Attr<int64_t>("block_size")
               .Attr<bool>("is_rounded")
               .Attr<bool>("is_backward")
               .Ret<Input>());

}  // namespace kernellib
