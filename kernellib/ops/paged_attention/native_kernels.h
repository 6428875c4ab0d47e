// Computes the sums of one Piece: for each row, its largest logit, the total of its weights and its
// weighted values. Included once for each instruction set.
//
// It is an online softmax over blocks of kBlockTokens tokens: when a block raises a row's largest
// logit, the earlier sums shrink by exp(old - new). A block stays in cache while every row of the
// piece uses it, so the query heads of a KV head share one read of it from memory.

#include "kernellib/backends/native/pairs.h"
#include "kernellib/ops/paged_attention/native_math.h"
#include "kernellib/ops/paged_attention/native_blocks.h"
#include "kernellib/ops/paged_attention/native_few_rows.h"
#include "kernellib/ops/paged_attention/native_many_rows.h"

// With fewer, too many of a band's lanes would be idle.
constexpr int64_t kManyRows = std::max<int64_t>(kBandRows * 5 / 8, 12);

inline int64_t WorkingFloats(const Attention& a, int64_t rows) {
  const int64_t lines =
      rows < kManyRows ? RoundUp(rows, kMostTileRows) : RoundUp(rows, kBandRows) + kBlockTokens;
  return lines * (RoundUp(a.key_dim, kPair) + RoundUp(a.value_dim, kPair));
}

template <class T>
void SumPiece(const Attention& a, const Piece& piece, float* working, uintptr_t* lines,
              float* sums) {
  if constexpr (kVectorBytes == 64 && std::is_same_v<T, BFloat16>) {
    if (piece.rows >= kManyRows && a.has_bfloat16_queries && CurrentIsa() == Isa::kAvx512Bf16)
      return SumManyRows<T, Paired::Lane>(a, piece, working, sums);
  }
  if (piece.rows >= kManyRows) return SumManyRows<T, float>(a, piece, working, sums);
  constexpr decltype(&SumFewRows<T, 0>) kByRest[] = {SumFewRows<T, 0>, SumFewRows<T, 1>,
                                                     SumFewRows<T, 2>, SumFewRows<T, 3>};
  kByRest[piece.rows % kMostTileRows](a, piece, working, lines, sums);
}
