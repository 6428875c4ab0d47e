// Computes one task: some columns, for some rows of one group.
//
// The loops, outermost first, take a slab of depth, a unit of columns, a tile and a strip. So a
// slab of the strips stays in the L2 cache, and a tile in L1. While one unit is multiplied, the
// next is fetched. A unit is what lies together in memory: one panel, or for [k, n] weights all the
// task's columns.
#pragma once

#include "kernellib/ops/segmented_matmul/panels/product.h"

namespace kernellib {

constexpr int64_t kMostSlabBytes = 160 << 10, kMostUnitBytes = 64 << 10;

struct Workspace {
  alignas(64) uint32_t staged[kTileBytes / 4], dequantised[kLongestRun * kPanelColumns];
  alignas(64) float scales[kLongestRun * kPanelColumns], offsets[kLongestRun * kPanelColumns];
};

class Walk {
 public:
  Walk(const Product& p, const Kernels& kernels, const Movers& movers, const Task& task,
       bool dequantises)
      : p_(p), kernels_(kernels), movers_(movers), task_(task), dequantises_(dequantises) {
    const int64_t panel_bytes = kPanelColumns * bits_ / 8;  // At one depth.
    tile_depth_ = dequantises || is_wide_ ? kLongestRun : kTileBytes / panel_bytes;
    const int64_t fitting =
        std::min(kMostSlabBytes / (task.rows * kernels.value_bytes), kMostUnitBytes / panel_bytes);
    slab_depth_ =
        is_wide_ ? tile_depth_ : std::max<int64_t>(fitting / tile_depth_, 1) * tile_depth_;
    unit_columns_ = is_wide_ ? task.end - task.begin : kPanelColumns;
  }

  // With one slab, a panel is done before the next begins, and so they share their sums.
  int64_t SumsNeeded() const {
    const int64_t columns = slab_depth_ < depth_ ? task_.end - task_.begin : 1;
    return task_.rows * RoundUp(columns, kPanelColumns);
  }

  // Returns whether all the results are finite.
  bool Run(Workspace& space, float* sums) {
    upcoming_ = Unit(0, task_.begin);
    upcoming_.lines_at_once = upcoming_.Lines();
    upcoming_.FetchSome();
    for (int64_t slab = 0; slab < depth_; slab += slab_depth_) {
      for (int64_t column = task_.begin; column < task_.end; column += unit_columns_) {
        const int64_t end = std::min(column + unit_columns_, task_.end);
        upcoming_ = end < task_.end ? Unit(slab, end) : Unit(slab + slab_depth_, task_.begin);
        MultiplyUnit(slab, column, end, space, sums);
      }
    }
    return is_finite_;
  }

 private:
  const char* Address(int64_t column, int64_t k) const {
    const int64_t element =
        p_.arrangement == Arrangement::kPanels
            ? (task_.group * p_.n + column) * depth_ + k * kPanelColumns
            : task_.group * p_.k * p_.n + (is_wide_ ? k * p_.n + column : column * p_.k + k);
    return static_cast<const char*>(p_.rhs) + element * bits_ / 8;
  }

  Upcoming Unit(int64_t slab, int64_t column) const {
    if (slab >= p_.k) return {};
    const int64_t columns = std::min(unit_columns_, task_.end - column);
    const int64_t depth = std::min(slab_depth_, p_.k - slab);
    const char* start = Address(column, slab);
    if (is_wide_) return {start, p_.n * bits_ / 8, depth, columns * bits_ / 8};
    if (p_.arrangement == Arrangement::kPanels || depth == p_.k)
      return {start, 0, 1, columns * depth * bits_ / 8};
    return {start, p_.k * bits_ / 8, columns, depth * bits_ / 8};
  }

  void MultiplyUnit(int64_t slab, int64_t begin, int64_t end, Workspace& space, float* all_sums) {
    const int64_t slab_end = std::min(slab + slab_depth_, depth_),
                  floats = task_.rows * kPanelColumns;
    const int64_t each = task_.strip_count + PassesOfStaging();
    const int64_t passes = CeilDiv(end - begin, kPanelColumns) * each;
    // For each kChunk of a pass, with 8 bits after the point.
    pace_ = CeilDiv(upcoming_.Lines() << 8, passes * (slab_end - slab) / kChunk);
    for (int64_t column = begin; column < end; column += kPanelColumns) {
      const int64_t panel = (column - task_.begin) / kPanelColumns;
      float* sums = all_sums + (slab_depth_ < depth_ ? panel * floats : 0);
      for (int64_t k = slab; k < slab_end; k += tile_depth_) {
        MultiplyTile({task_.group, column, k, std::min(tile_depth_, slab_end - k)}, space, sums);
      }
    }
  }

  // Staging takes about as long as this many passes, and so fetches as much.
  int64_t PassesOfStaging() const {
    if (p_.arrangement == Arrangement::kPanels) return 0;
    return p_.is_rounded && !is_wide_ && task_.rows == 1 ? 3 : 1;
  }

  int64_t LinesOfAPass(const Tile& tile) const {
    return CeilDiv(pace_ * (tile.depth / kChunk), 1 << 8);
  }

  const uint32_t* WordsOf(const Tile& tile, Workspace& space) {
    if (p_.arrangement == Arrangement::kPanels)
      return reinterpret_cast<const uint32_t*>(Address(tile.column, tile.first_depth));
    // A wide tile is staged with its first panel.
    const int64_t staged_before = is_wide_ ? tile.column % kWideTileColumns : 0;
    if (staged_before == 0) {
      const int64_t panels = is_wide_ ? kWideTileColumns / kPanelColumns : 1;
      const int64_t lines = panels * PassesOfStaging() * LinesOfAPass(tile);
      movers_.stage_words(p_, tile, space.staged, upcoming_, lines);
    }
    return space.staged + staged_before * tile.depth * bits_ / 32;
  }

  void MultiplyTile(const Tile& tile, Workspace& space, float* sums) {
    Pass pass{WordsOf(tile, space), space.scales, p_.offsets.data ? space.offsets : nullptr};
    pass.sums = sums, pass.depth = tile.depth, pass.run = p_.run;
    pass.lines_to_fetch = LinesOfAPass(tile);
    if (p_.scales.data) movers_.stage_scales(p_, p_.scales, tile, space.scales);
    if (p_.offsets.data) movers_.stage_offsets(p_, p_.offsets, tile, space.offsets);
    if (dequantises_) {
      kernels_.dequantise(pass, space.dequantised);
      pass.words = space.dequantised;
    }
    const KernelsByRows& usual = dequantises_ ? kernels_.on_dequantised : kernels_.on_words;
    const int64_t first_run = tile.first_depth >> __builtin_ctzll(p_.run);
    for (const Strip* strip = task_.strips; strip < task_.strips + task_.strip_count; ++strip) {
      pass.rows = strip->rows;
      pass.values = strip->values + tile.first_depth * strip->rows * kernels_.value_bytes;
      pass.terms = strip->terms ? strip->terms + first_run * strip->rows : nullptr;
      if (tile.first_depth == 0) std::fill_n(pass.sums, strip->rows * kPanelColumns, 0.f);
      (strip->is_extreme ? kernels_.on_extreme_rows : usual.of[strip->rows])(pass, upcoming_);
      // A strip's stores are few enough to drain behind the next one's arithmetic.
      if (tile.first_depth + tile.depth == depth_)
        is_finite_ &= movers_.store(p_, pass.sums, strip->first, strip->rows, tile.column);
      pass.sums += strip->rows * kPanelColumns;
    }
  }

  const Product& p_;
  const Kernels& kernels_;
  const Movers& movers_;
  const Task& task_;
  const bool dequantises_, is_wide_ = p_.arrangement == Arrangement::kDepthFirst;
  const int64_t bits_ = BitsOf(p_.format), depth_ = p_.padded_k();
  int64_t tile_depth_, slab_depth_, unit_columns_, pace_ = 0;
  Upcoming upcoming_;
  bool is_finite_ = true;
};

}  // namespace kernellib
