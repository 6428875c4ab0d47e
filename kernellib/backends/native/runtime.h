// What the kernels need from the process: threads, memory and the instruction set.
#pragma once

// Every standard header comes before the per-ISA regions, so that no shared inline function is
// compiled with instructions that the CPU may lack.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <new>
#include <numeric>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define KL_INLINE inline __attribute__((always_inline))
// The runtime is a library of its own. This marks what the ops' libraries take from it.
#define KL_SHARED __attribute__((visibility("default")))

namespace kernellib {

// Each has all that the ones before it have. Arm's only step is NEON's dot product of bytes.
enum class Isa { kPortable, kAvx2, kAvx512, kAvx512Bf16, kNeonDot = kAvx2 };
KL_SHARED Isa CurrentIsa();
// Whether the 64-byte path is taken, and has VNNI's dot products of bytes.
KL_SHARED bool UsesVnni();

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Float8E4M3 {  // The kind with no infinity.
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};
struct Float8E8M0 {  // A power of two.
  uint8_t bits;
};

// Into the L2 cache, which can wait for far more lines at once than L1. The address is never read,
// so it may lie past the array.
KL_INLINE void FetchFromMemory(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0,
                     2);
}

// The type in which sums of T are kept.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// Where part `part` of `parts` nearly equal ones begins, for `length` items.
constexpr int64_t PartStart(int64_t length, int64_t parts, int64_t part) {
  return length / parts * part + std::min(part, length % parts);
}

// XLA's thread pool.
class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  // It uses fewer than `count` where a CPU quota would not keep them all running.
  KL_SHARED Threads(int64_t count, Schedule schedule);

  int64_t count() const { return count_; }

  // How many tasks to cut a pass over `bytes` into: one where waking a thread costs more than it
  // saves, and several for each thread otherwise, so that a slow core does not hold up the rest.
  KL_SHARED int64_t TasksFor(int64_t bytes) const;

  // Runs task(0) .. task(tasks - 1) and returns when all have. Throws std::bad_alloc if one did.
  KL_SHARED void Run(int64_t tasks, const std::function<void(int64_t)>& task) const;

 private:
  int64_t count_;
  Schedule schedule_;
};

// Asks for huge pages under a large output: faulting in small ones costs more than filling them.
KL_SHARED void PrepareOutput(void* data, int64_t bytes);

// Zeroes a buffer, on several threads if it is large.
KL_SHARED void Zero(const Threads& threads, void* data, int64_t bytes);

// XLA's figures of memory cannot see scratch, so its bytes are added up here.
KL_SHARED void CountScratch(int64_t bytes);

// Uninitialised memory, aligned to a cache line. malloc's own alignment would cost a microsecond.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : bytes_(new char[count * sizeof(T) + kLine - 1]) {
    PrepareOutput(data(), count * sizeof(T));
    CountScratch(count * sizeof(T));
  }
  T* data() const {
    return reinterpret_cast<T*>(bytes_.get() + -reinterpret_cast<uintptr_t>(bytes_.get()) % kLine);
  }

 private:
  static constexpr uintptr_t kLine = 64;
  std::unique_ptr<char[]> bytes_;
};

}  // namespace kernellib

// Calls the function of that name in the namespace of the current instruction set.
#if defined(__x86_64__)
#define KL_DISPATCH(...)                                                        \
  (::kernellib::CurrentIsa() >= ::kernellib::Isa::kAvx512 ? avx512::__VA_ARGS__ \
   : ::kernellib::CurrentIsa() == ::kernellib::Isa::kAvx2 ? avx2::__VA_ARGS__   \
                                                          : portable::__VA_ARGS__)
#else
#define KL_DISPATCH(...) portable::__VA_ARGS__
#endif
