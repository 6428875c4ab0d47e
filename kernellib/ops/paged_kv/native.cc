// Writes new keys and values into their paged pools in place, quantising them if there are scales.
//
// Tokens lie as [sequence][head][token][feature], and may lack the token axis if it has length 1. A
// pool lies as [head][slot][feature] if `heads_first`, and otherwise as [slot][head][feature]. A
// slot is page * page_size + row.
//
// The page table or the slots are first turned into runs of tokens that go to consecutive slots,
// leaving out any that are out of range. Under `heads_first`, one head's run is a single copy.
// Tasks divide the heads and never the tokens, so no two threads write the same row.

#include "kernellib/backends/native/handler.h"

#define KL_KERNELS "kernellib/ops/paged_kv/native_kernels.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {
namespace {

// `count` tokens of one sequence, from `token` on, that go to consecutive slots.
struct Run {
  int64_t sequence, token, slot, count;
};

std::vector<Run> RunsOfSlots(const Indices& slots, int64_t slot_count) {
  std::vector<Run> runs;
  const int64_t seq = slots.dimensions()[1];
  runs.reserve(slots.element_count());
  for (int64_t i = 0; i < int64_t(slots.element_count()); ++i) {
    const int64_t slot = slots.typed_data()[i];
    if (slot >= 0 && slot < slot_count) runs.push_back({i / seq, i % seq, slot, 1});
  }
  return runs;
}

// `vectors` holds offsets and perhaps lengths, each with one entry or one for each sequence.
std::vector<Run> RunsOfTable(const Indices& table, const ffi::RemainingArgs& vectors, int64_t seq,
                             int64_t pages, int64_t page_size) {
  const int64_t batch = table.dimensions()[0], width = table.dimensions()[1];
  const Indices offsets = *vectors.get<Indices>(0),
                last = *vectors.get<Indices>(vectors.size() - 1);
  const auto entry = [](const Indices& vector, int64_t sequence) -> int64_t {
    return vector.typed_data()[vector.dimensions()[0] == 1 ? 0 : sequence];
  };
  std::vector<Run> runs;
  runs.reserve(batch * (seq / page_size + 2));
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t offset = entry(offsets, b);
    const int64_t length = vectors.size() > 1 ? std::min(seq, entry(last, b)) : seq;
    for (int64_t token = 0, count; offset >= 0 && token < length; token += count) {
      const int64_t column = (offset + token) / page_size, row = (offset + token) % page_size;
      if (column >= width) break;
      const int64_t page = table.typed_data()[b * width + column];
      count = std::min(length - token, page_size - row);
      if (page >= 0 && page < pages) runs.push_back({b, token, page * page_size + row, count});
    }
  }
  return runs;
}

// Keys or values, and their pool.
struct Side {
  const Input &tokens, &pool;
  void (*quantise)(const char* from, char* to, int64_t count, float scale) = nullptr;
  const float* scales = nullptr;
};

int64_t TokensOfASequence(const Side& side) {
  return side.tokens.dimensions().size() == 4 ? side.tokens.dimensions()[2] : 1;
}

template <size_t kPiece>
KL_INLINE void CopyBothEnds(char* to, const char* from, int64_t bytes) {
  std::memcpy(to, from, kPiece);
  std::memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
}

// The C library's memcpy picks its own vector instructions, but a short row costs less than a call.
KL_INLINE void Copy(char* to, const char* from, int64_t bytes) {
  if (bytes > 32 || bytes < 2) return void(std::memcpy(to, from, bytes));
  if (bytes >= 16) return CopyBothEnds<16>(to, from, bytes);
  if (bytes >= 8) return CopyBothEnds<8>(to, from, bytes);
  bytes >= 4 ? CopyBothEnds<4>(to, from, bytes) : CopyBothEnds<2>(to, from, bytes);
}

// Heads from `first` to `end`.
void WriteHeads(const Side& side, int64_t first, int64_t end, const std::vector<Run>& runs,
                bool heads_first) {
  const auto shape = side.tokens.dimensions();
  const int64_t heads = shape[1], seq = TokensOfASequence(side), features = shape.back();
  const int64_t token_bytes = features * ffi::ByteWidth(side.tokens.element_type());
  const int64_t row_bytes = features * ffi::ByteWidth(side.pool.element_type());
  const int64_t head_stride = heads_first ? side.pool.size_bytes() / heads : row_bytes;
  const int64_t slot_stride = (heads_first ? 1 : heads) * row_bytes;
  const char* source = Data<char>(side.tokens);
  char* target = Data<char>(side.pool);
  // Heads that lie side by side are written together.
  const int64_t together = heads_first ? 1 : end - first;
  for (; first < end; first += together) {
    for (size_t i = 0; i < runs.size(); ++i) {
      const Run run = runs[i];
      const int64_t rows = slot_stride == row_bytes ? run.count : 1;
      const int64_t later = runs[std::min(i + 4, runs.size() - 1)].slot * slot_stride;
      // Scattered rows miss the cache, so the misses of later ones are started early.
      for (int64_t byte = 0; byte < together * row_bytes; byte += 64) {
        __builtin_prefetch(target + first * head_stride + later + byte, 1);
      }
      for (int64_t head = first; head < first + together; ++head) {
        const char* from = source + ((run.sequence * heads + head) * seq + run.token) * token_bytes;
        char* to = target + head * head_stride + run.slot * slot_stride;
        for (int64_t row = 0; row < run.count;
             row += rows, from += token_bytes, to += slot_stride) {
          if (side.quantise) {
            side.quantise(from, to, rows * features, side.scales[head]);
          } else {
            Copy(to, from, rows * row_bytes);
          }
        }
      }
    }
  }
}

// `indices` is a page table if vectors follow it, and slots otherwise.
ffi::Error Write(ffi::ThreadPool& pool, const Side& keys, const Side& values,
                 const Indices& indices, const ffi::RemainingArgs& vectors, bool heads_first) {
  const int64_t heads = keys.tokens.dimensions()[1], seq = TokensOfASequence(keys);
  // Whatever axes lead those of a page count as more pages.
  const auto shape = keys.pool.dimensions();
  const int64_t page_size = shape[shape.size() - (heads_first ? 2 : 3)];
  const int64_t pages = keys.pool.element_count() / (heads * page_size * shape.back());

  return WithThreads(pool, [&](const Threads& threads) {
    const std::vector<Run> runs = vectors.empty()
                                      ? RunsOfSlots(indices, pages * page_size)
                                      : RunsOfTable(indices, vectors, seq, pages, page_size);
    // A task takes whole heads of a pool, in token order, so the last write to a slot stays.
    const int64_t bytes = 2 * (keys.tokens.size_bytes() + values.tokens.size_bytes());
    const int64_t tasks = std::min(threads.TasksFor(bytes),
                                   heads_first ? 2 * heads : std::min(2 * heads, threads.count()));
    threads.Run(tasks, [&](int64_t task) {
      const int64_t end = PartStart(2 * heads, tasks, task + 1);
      const int64_t first = PartStart(2 * heads, tasks, task);
      WriteHeads(keys, first, std::min(end, heads), runs, heads_first);
      WriteHeads(values, std::max(first, heads) - heads, end - heads, runs, heads_first);
    });
    return ffi::Error::Success();
  });
}

// The first two inputs are the memory of the two outputs.
ffi::Error PagedWrite(ffi::ThreadPool pool, Input, Input, Input keys, Input values, Indices indices,
                      ffi::RemainingArgs vectors, bool heads_first, Output key_pages,
                      Output value_pages) {
  return Write(pool, {keys, *key_pages}, {values, *value_pages}, indices, vectors, heads_first);
}

using HeadScales = ffi::Buffer<ffi::F32>;

template <class T>
Side ScaledSideOf(const Input& tokens, const Input& pool, const HeadScales& scales) {
  const auto quantise = pool.element_type() == ffi::S8 ? KL_DISPATCH(Quantise<T, int8_t>)
                        : pool.element_type() == ffi::F8E4M3FN
                            ? KL_DISPATCH(Quantise<T, Float8E4M3>)
                            : KL_DISPATCH(Quantise<T, Float8E5M2>);
  return {tokens, pool, quantise, scales.typed_data()};
}

Side ScaledSide(const Input& tokens, const Input& pool, const HeadScales& scales) {
  if (tokens.element_type() == ffi::BF16) return ScaledSideOf<BFloat16>(tokens, pool, scales);
  if (tokens.element_type() == ffi::F16) return ScaledSideOf<Float16>(tokens, pool, scales);
  return ScaledSideOf<float>(tokens, pool, scales);
}

ffi::Error ScaledWrite(ffi::ThreadPool pool, Input, Input, Input keys, Input values,
                       HeadScales key_scales, HeadScales value_scales, Indices indices,
                       ffi::RemainingArgs vectors, bool heads_first, Output key_pages,
                       Output value_pages) {
  return Write(pool, ScaledSide(keys, *key_pages, key_scales),
               ScaledSide(values, *value_pages, value_scales), indices, vectors, heads_first);
}

}  // namespace

#define KL_POOLS_AND_TOKENS .Arg<Input>().Arg<Input>().Arg<Input>().Arg<Input>()
#define KL_INDICES_AND_POOLS \
  .Arg<Indices>().RemainingArgs().Attr<bool>("heads_first").Ret<Input>().Ret<Input>()

KL_HANDLER(paged_write, PagedWrite, KL_POOLS_AND_TOKENS KL_INDICES_AND_POOLS);
KL_HANDLER(scaled_write, ScaledWrite,
           KL_POOLS_AND_TOKENS.Arg<HeadScales>().Arg<HeadScales>() KL_INDICES_AND_POOLS);

}  // namespace kernellib
