// The grouped product of quantised or prepared weights: what its planner and its kernels share.
//
// The kernels read weights in panels. A panel is kPanelColumns columns of the result, and lies as
// [word of depth][column]. A word is 32 bits of one column's consecutive depths. So a lane is a
// column: no sum crosses lanes, and a scale applies with no shuffle. Prepared weights are stored in
// that way. Others are staged, which rearranges one cache-sized tile at a time.
//
// A run is a stretch of depth, a power of two, within one block of scales. A kernel sums a run's
// products in registers, and then adds them, times the scale, to the sums in memory.
#pragma once

#include "kernellib/ops/segmented_matmul/native_upcoming.h"

namespace kernellib {

constexpr int64_t kPanelColumns = 32;
// The rows of lhs are cut into strips, each of which lies as [chunk of depth][row][kChunk].
constexpr int64_t kChunk = 16, kMostStripRows = 12;
constexpr int64_t kRoundedDepth = 32;  // Of lhs, with one step. All depth is padded to this.
constexpr int64_t kLongestRun = 128;
constexpr int64_t kTileBytes = 16 << 10;   // A staged tile stays in the L1 cache.
constexpr int64_t kWideTileColumns = 128;  // Of [k, n] weights: a cache line of 4-bit ones.

// kPairs is bfloat16 that meets a bfloat16 lhs in a dot product instruction.
enum class Format {
  kInt4,
  kUint4,
  kFloat4,
  kInt8,
  kUint8,
  kE4M3,
  kE5M2,
  kBFloat16,
  kPairs,
  kFloat32
};

constexpr int BitsOf(Format format) {
  return format <= Format::kFloat4  ? 4
         : format <= Format::kE5M2  ? 8
         : format <= Format::kPairs ? 16
                                    : 32;
}
constexpr bool IsQuantised(Format format) { return BitsOf(format) <= 8; }

// Calls `body` with the format as a constant, if it is one of kFormats.
template <Format... kFormats, class Body>
void WithFormat(Format format, Body body) {
  ((format == kFormats ? body(std::integral_constant<Format, kFormats>{}) : void()), ...);
}

// How rhs lies. The numbers are those of native.py.
enum class Arrangement { kDepthFirst = 0, kColumnsFirst = 1, kPanels = 2 };

// The dtype of lhs, the result, the scales or the offsets.
enum class Real { kFloat32, kBFloat16, kFloat16, kPowerOfTwo };

// Scales or offsets. The strides count elements.
struct Factors {
  const void* data = nullptr;
  Real type = Real::kFloat32;
  int64_t group_stride = 0, panel_stride = 0, block_stride = 0;
};

// What a kernel needs to know of one run of one row. They lie as [run][row] in each strip.
struct Term {
  float step;          // A rounded element stands for itself times this.
  int32_t correction;  // Cancels what is added to the weights to make them unsigned.
  float sum;           // Of its elements, for the offsets. It too is in steps.
  float largest;       // Its block's largest magnitude, which survives where the step is flushed.
};

struct Product {
  const void *lhs, *rhs;
  void* out;
  Real lhs_type, out_type;
  Format format;
  Arrangement arrangement;
  Factors scales, offsets;
  int64_t k, n, block_size, run;
  bool is_rounded;
  bool is_backward;  // As in a gradient: the blocks cut n, and the scales' last axis is k.

  int64_t padded_k() const { return RoundUp(k, kRoundedDepth); }
  int64_t runs() const { return CeilDiv(padded_k(), run); }
};

// Rows of lhs from `first` on, as the kernels read them.
struct Strip {
  int64_t first, rows;
  char* values;
  Term* terms;
  bool is_extreme = false;  // Whether a product with one of its steps could leave float32's range.
};

// Some columns, for some rows of one group.
struct Task {
  const Strip* strips;
  int64_t strip_count, group, rows;
  int64_t begin, end;  // Of its columns.
};

// For [k, n] weights: the most columns of a task, and the most rows for which they are streamed.
constexpr int64_t kMostWideColumns = 2048, kMostStreamedRows = 16;

inline int64_t StreamedFloats(const Task& task) {
  return task.rows * RoundUp(task.end - task.begin, kWideTileColumns);
}

// Part of one group's weights, from `column` and `first_depth` on.
struct Tile {
  int64_t group, column, first_depth, depth;
};

// One strip times one panel of a tile. Scales and offsets lie as [run][column], and the sums as
// [row][column].
struct Pass {
  const uint32_t* words;
  const float *scales, *offsets;
  const char* values;
  const Term* terms;
  float* sums;
  int64_t rows, depth, run;
  int64_t lines_to_fetch;
};

struct Movers;
using Kernel = void (*)(const Pass&, Upcoming&);

// By a strip's number of rows. Null where there is no kernel of that height.
struct KernelsByRows {
  Kernel of[kMostStripRows + 1] = {};
};

// The functions for one product's dtypes, on the current instruction set.
struct Kernels {
  int64_t value_bytes;  // Of an element of a strip.
  void (*fill_strip)(const Product&, Strip&);
  KernelsByRows on_words;
  Kernel on_extreme_rows = nullptr;
  // From this many rows on, it pays to dequantise a tile first, into words of float32.
  int64_t many_rows = INT64_MAX;
  void (*dequantise)(const Pass&, uint32_t*) = nullptr;
  KernelsByRows on_dequantised;
  // Leaves a task's sums as [panel][row][column]. It needs room for twice StreamedFloats.
  void (*stream)(const Product&, const Movers&, const Task&, float* sums) = nullptr;
};

struct Movers {
  void (*stage_words)(const Product&, const Tile&, uint32_t*, Upcoming&, int64_t lines_to_fetch);
  void (*stage_scales)(const Product&, const Factors&, const Tile&, float*);
  void (*stage_offsets)(const Product&, const Factors&, const Tile&, float*);
  // One block's, for all of a task's columns.
  void (*widen_scales)(const Factors&, const Task&, int64_t block, float*);
  void (*widen_offsets)(const Factors&, const Task&, int64_t block, float*);
  // Returns whether all the results are finite.
  bool (*store)(const Product&, const float* sums, int64_t first_row, int64_t rows, int64_t column);
};

// Each is slow to compile, and so has a source of its own.
Kernels FloatKernels(const Product&);
Kernels IntegerKernels(const Product&);
Movers MoversFor(const Product&);

// Calls `body` with a value of the type of lhs or of the result.
template <class Body>
auto WithReal(Real type, Body body) {
  if (type == Real::kFloat32) return body(float{});
  return type == Real::kBFloat16 ? body(BFloat16{}) : body(Float16{});
}

}  // namespace kernellib
