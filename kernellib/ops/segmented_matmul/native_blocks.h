// Describes a product as a Block of offsets into lhs, rhs and the output, with a Layout for each
// operand, so that no segment or transpose is copied out first.
//
// Segments may differ greatly in size, so Plan halves the largest until the threads can finish
// together. It cuts m or n and never k, so no two tasks add to the same output.
#pragma once

#include "kernellib/ops/segmented_matmul/native_upcoming.h"

namespace kernellib {

// An operand as lines that each run along the contracted axis: rows of lhs, or columns of rhs.
struct Layout {
  int64_t stride;
  bool lines_are_contiguous;

  int64_t At(int64_t line, int64_t k) const {
    return lines_are_contiguous ? line * stride + k : k * stride + line;
  }
};

enum class Stored { kAsLhs, kBFloat16, kFloat16 };

// rhs from some element on.
struct Weights {
  const char* data;
  int64_t element_bytes;
  Layout layout;
  Stored stored = Stored::kAsLhs;

  Weights AtOffset(int64_t offset) const {
    return {data + offset * element_bytes, element_bytes, layout, stored};
  }

  Weights From(int64_t line, int64_t k) const { return AtOffset(layout.At(line, k)); }
};

struct Layouts {
  Layout lhs, rhs;
  int64_t out_stride;
};

// out[m, n] = lhs[m, k] @ rhs[k, n], at these element offsets into the three arrays.
struct Block {
  int64_t lhs, rhs, out, m, k, n;

  // Even one row has all of rhs to read, and even an empty product has an output to fill.
  double Work() const { return (double(m + 6) * k + 16.0 * m) * n; }

  // Whether packing rhs would cost more than it saves. The limits are from a Zen 4 and a Zen 3.
  bool IsStreamed(const Layouts& layouts, int vector_bytes) const {
    // Streaming pays at the end of every sum, and needs all of lhs in the L2 cache.
    const bool suits = k >= 256 && m * k <= 1 << 18;
    const int64_t along = vector_bytes == 64 ? 48 : 20, across = vector_bytes == 64 ? 24 : 14;
    const int64_t most_rows = !suits ? 6 : layouts.rhs.lines_are_contiguous ? along : across;
    return m <= most_rows && layouts.lhs.lines_are_contiguous;
  }

  // Whether it waits for memory, and cutting n would shorten the runs in which it reads rhs.
  bool StreamsLongRuns(const Layouts& layouts) const {
    return m <= 4 && m * n <= 1 << 14 && layouts.lhs.lines_are_contiguous &&
           !layouts.rhs.lines_are_contiguous;
  }
};

constexpr int64_t kLongestSide = 1056;  // Bounds a task's scratch memory.
constexpr int64_t kSideStep = 96;       // A whole number of micro-tiles, on every path.
constexpr double kSmallestTaskWork = 1 << 19;

// Cuts the products into tasks, largest first. Each piece packs its operands again, so pieces are
// as large as they can be while the threads still finish together.
inline std::vector<Block> Plan(std::vector<Block> products, const Layouts& layouts,
                               int64_t threads) {
  const auto lighter = [](const Block& a, const Block& b) { return a.Work() < b.Work(); };
  double left = 0;
  for (const Block& product : products) left += product.Work();
  const double finest = std::max(kSmallestTaskWork, left / (32 * threads));
  const double share = std::max(kSmallestTaskWork, left / threads);
  std::vector<Block> tasks;
  std::make_heap(products.begin(), products.end(), lighter);
  while (!products.empty()) {
    std::pop_heap(products.begin(), products.end(), lighter);
    Block first = products.back(), second = first;
    products.pop_back();
    left -= first.Work();
    const int64_t side = std::max(first.m, first.n);
    const bool stays_long = first.StreamsLongRuns(layouts);
    const double most = stays_long ? share : std::max(finest, left / (2 * threads - 1));
    const bool unbalanced = threads > 1 && first.Work() > most;
    if ((side <= kLongestSide || stays_long) && !(unbalanced && side > kSideStep)) {
      if (first.m > 0) tasks.push_back(first);
      continue;
    }
    const int64_t cut = RoundUp(side / 2, kSideStep);
    if (first.m >= first.n) {
      first.m = cut, second.m -= cut;
      second.lhs += layouts.lhs.At(cut, 0), second.out += cut * layouts.out_stride;
    } else {
      first.n = cut, second.n -= cut;
      second.rhs += layouts.rhs.At(cut, 0), second.out += cut;
    }
    for (const Block& half : {first, second}) {
      left += half.Work();
      products.push_back(half);
      std::push_heap(products.begin(), products.end(), lighter);
    }
  }
  return tasks;
}

}  // namespace kernellib
