// Implements runtime.h, and exports the C functions through which Python finds the handlers, sets
// the instruction set and the most threads, and reads the count of scratch bytes.
//
// A parallel call is a Job of numbered tasks. The calling thread and some threads of XLA's pool
// each take the next number when they are free, so the call ends even if the pool has no thread to
// spare.

#include "kernellib/backends/native/runtime.h"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#define KL_EXPORT extern "C" KL_SHARED

namespace kernellib {
namespace {

constexpr int64_t kSmallestTaskBytes = 256 << 10;
constexpr int64_t kSmallestParallelBytes = 1 << 20;
constexpr int64_t kTasksPerThread = 8;
constexpr int64_t kHugeOutputBytes = 4 << 20;
// Falling asleep and waking takes about this long, so a shorter wait is cheaper awake.
constexpr std::chrono::microseconds kSpinTime{100};

Isa BestIsa() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kPortable;
#if defined(KL_EMULATE_AVX512)
  return Isa::kAvx512Bf16;
#endif
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!has_avx512) return Isa::kAvx2;
  return __builtin_cpu_supports("avx512bf16") ? Isa::kAvx512Bf16 : Isa::kAvx512;
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  return Isa::kNeonDot;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? Isa::kNeonDot : Isa::kPortable;
#else
  return Isa::kPortable;
#endif
}

Isa DefaultIsa() {
#if defined(__x86_64__)
  // The bfloat16 dot product has been shown to pay only on AMD's cores.
  if (BestIsa() == Isa::kAvx512Bf16 && !__builtin_cpu_is("amd")) return Isa::kAvx512;
#endif
  return BestIsa();
}

std::atomic<Isa> current_isa{DefaultIsa()};
std::atomic<int64_t> scratch_bytes{0}, most_threads{std::numeric_limits<int64_t>::max()};

std::string& HandlerNames() {
  static std::string names;
  return names;
}

// Shared, because a helper may start only after the caller has done all the tasks and left.
class Job {
 public:
  Job(int64_t tasks, const std::function<void(int64_t)>* task)
      : tasks_(tasks), task_(task), unfinished_(tasks) {}

  bool has_tasks_to_take() const { return next_ < tasks_; }

  void Work() {
    for (int64_t index; (index = next_++) < tasks_;) {
      try {
        (*task_)(index);
      } catch (const std::bad_alloc&) {
        out_of_memory_ = true;
      }
      if (--unfinished_ == 0) {
        std::lock_guard<std::mutex> lock(mutex_);
        finished_.notify_one();
      }
    }
  }

  // Waits only for tasks that are running, so a pool with no free thread cannot deadlock.
  void Wait() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (unfinished_ > 0 && std::chrono::steady_clock::now() < deadline) continue;
    if (unfinished_ > 0) {
      std::unique_lock<std::mutex> lock(mutex_);
      finished_.wait(lock, [this] { return unfinished_ == 0; });
    }
    if (out_of_memory_) throw std::bad_alloc();
  }

 private:
  const int64_t tasks_;
  const std::function<void(int64_t)>* task_;
  std::atomic<int64_t> next_{0}, unfinished_;
  std::atomic<bool> out_of_memory_{false};
  std::mutex mutex_;
  std::condition_variable finished_;
};

#if defined(__linux__)
int CurrentCore() { return sched_getcpu(); }

// Has Linux move a thread off a core, and leaves it free to run wherever it could before.
void MoveOff(pthread_t thread, int core) {
  cpu_set_t allowed;
  if (pthread_getaffinity_np(thread, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (pthread_setaffinity_np(thread, sizeof others, &others) == 0)
    pthread_setaffinity_np(thread, sizeof allowed, &allowed);
}
#else
int CurrentCore() { return -1; }
void MoveOff(pthread_t, int) {}
#endif

// Where a thread that has helped was last seen. A helper that wakes while every core is busy waits
// behind its caller, and Linux leaves it there for call after call, while another core falls idle.
class Seat {
 public:
  static void NoteThisThread() {
    thread_local Seat own;
    own.core_.store(CurrentCore(), std::memory_order_relaxed);
  }

  static void ClearThisCore() {
    const int core = CurrentCore();
    if (core < 0) return;
    std::lock_guard<std::mutex> lock(all_.mutex);
    for (Seat* seat : all_.seats) {
      if (seat->core_ != core || pthread_equal(seat->thread_, pthread_self())) continue;
      seat->core_ = -1;
      MoveOff(seat->thread_, core);
    }
  }

 private:
  Seat() {
    std::lock_guard<std::mutex> lock(all_.mutex);
    all_.seats.push_back(this);
  }
  ~Seat() {
    std::lock_guard<std::mutex> lock(all_.mutex);
    all_.seats.erase(std::find(all_.seats.begin(), all_.seats.end(), this));
  }

  struct All {
    std::mutex mutex;
    std::vector<Seat*> seats;
  };
  static inline All& all_ = *new All;  // A thread may end after the process has begun to exit.

  const pthread_t thread_ = pthread_self();
  std::atomic<int> core_{-1};
};

// A model makes many short calls in a row, and waking a thread for each would take as long as the
// call. So a helper stays for kSpinTime after its job, and joins any that is posted by then.
class Helpers {
 public:
  static Helpers& Get() {
    static Helpers& helpers = *new Helpers;  // One may still be waiting as the process exits.
    return helpers;
  }

  // The job has work for `wanted` helpers. All jobs together get at most `most`.
  void Post(std::shared_ptr<Job> job, int64_t wanted, int64_t most,
            const Threads::Schedule& schedule) {
    int64_t lacking;
    {
      std::lock_guard<std::mutex> lock(mutex_);
      const auto is_taken = [](const Posted& other) { return !other.job->has_tasks_to_take(); };
      jobs_.erase(std::remove_if(jobs_.begin(), jobs_.end(), is_taken), jobs_.end());
      jobs_.push_back({std::move(job), wanted, 0}), ++posted_;
      int64_t wanted_by_all = 0;
      for (const Posted& posted : jobs_) wanted_by_all += posted.wanted;
      lacking = std::max<int64_t>(std::min(wanted_by_all, most) - present_, 0);
      present_ += lacking;
    }
    while (lacking--) schedule([this] { Help(); });
    Seat::ClearThisCore();
  }

 private:
  struct Posted {
    std::shared_ptr<Job> job;
    int64_t wanted, helpers;
  };

  // Calls from several threads of a program run at once, and divide the helpers.
  std::shared_ptr<Job> JoinTheLeastHelped() {
    Posted* least = nullptr;
    for (Posted& posted : jobs_) {
      if (posted.job->has_tasks_to_take() && (!least || posted.helpers < least->helpers))
        least = &posted;
    }
    if (!least) return nullptr;
    ++least->helpers;
    return least->job;
  }

  void Help() {
    for (uint64_t seen = 0;;) {
      Seat::NoteThisThread();
      std::unique_lock<std::mutex> lock(mutex_, std::defer_lock);
      while (!lock.try_lock()) std::this_thread::yield();  // To block would be to fall asleep.
      const std::shared_ptr<Job> job = JoinTheLeastHelped();
      if (!job && posted_ == seen) return void(--present_);
      const bool has_company = job && jobs_.size() > 1;
      seen = has_company ? 0 : posted_.load();  // Then the others are looked at without a wait.
      lock.unlock();
      if (job) job->Work();
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (posted_ == seen && std::chrono::steady_clock::now() < deadline) {
        Seat::NoteThisThread();
        std::this_thread::yield();
      }
    }
  }

  std::mutex mutex_;
  std::vector<Posted> jobs_;
  std::atomic<uint64_t> posted_{0};
  int64_t present_ = 0;  // Scheduled, working or waiting.
};

}  // namespace

Isa CurrentIsa() { return current_isa.load(std::memory_order_relaxed); }

bool UsesVnni() {
#if defined(__x86_64__) && !defined(KL_EMULATE_AVX512)
  if (!__builtin_cpu_supports("avx512vnni")) return false;
#endif
  return CurrentIsa() >= Isa::kAvx512;
}

KL_SHARED bool AnnounceHandler(const char* name) {
  HandlerNames().append(name).append(" ");
  return true;
}

Threads::Threads(int64_t count, Schedule schedule)
    : count_(std::clamp<int64_t>(count, 1, most_threads)), schedule_(std::move(schedule)) {}

int64_t Threads::TasksFor(int64_t bytes) const {
  if (count_ == 1 || bytes < kSmallestParallelBytes) return 1;
  return std::min(bytes / kSmallestTaskBytes, count_ * kTasksPerThread);
}

void Threads::Run(int64_t tasks, const std::function<void(int64_t)>& task) const {
  if (tasks <= 1 || count_ == 1) {
    for (int64_t index = 0; index < tasks; ++index) task(index);
    return;
  }
  auto job = std::make_shared<Job>(tasks, &task);
  Helpers::Get().Post(job, std::min(tasks, count_) - 1, count_ - 1, schedule_);
  job->Work();
  job->Wait();
}

void PrepareOutput([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < kHugeOutputBytes) return;
  static const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t skipped = -reinterpret_cast<uintptr_t>(data) % page;
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

void CountScratch(int64_t bytes) { scratch_bytes.fetch_add(bytes, std::memory_order_relaxed); }

void Zero(const Threads& threads, void* data, int64_t bytes) {
  const int64_t tasks = threads.TasksFor(bytes);
  threads.Run(tasks, [&](int64_t task) {
    const int64_t start = PartStart(bytes, tasks, task);
    std::memset(static_cast<char*>(data) + start, 0, PartStart(bytes, tasks, task + 1) - start);
  });
}

KL_EXPORT const char* kernellib_jaxlib_version() { return KL_JAXLIB_VERSION; }
KL_EXPORT const char* kernellib_handler_names() { return HandlerNames().c_str(); }
KL_EXPORT int64_t kernellib_scratch_bytes() { return scratch_bytes; }
KL_EXPORT void kernellib_limit_threads(int count) { most_threads = count; }
KL_EXPORT int kernellib_best_isa() { return static_cast<int>(BestIsa()); }
KL_EXPORT int kernellib_current_isa() { return static_cast<int>(CurrentIsa()); }
KL_EXPORT int kernellib_exchange_isa(int isa) {
  return static_cast<int>(current_isa.exchange(std::min(static_cast<Isa>(isa), BestIsa())));
}

}  // namespace kernellib
