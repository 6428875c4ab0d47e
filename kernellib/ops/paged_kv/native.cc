#include "kernellib/backends/handler.h"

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

// The first two inputs are the memory of the two outputs. `indices` is a page table if vectors
// follow it, and slots otherwise. The C library's memcpy picks its own vector instructions.
ffi::Error PagedWrite(ffi::ThreadPool pool, Input, Input, Input keys, Input values, Indices indices,
                      ffi::RemainingArgs vectors, bool heads_first, Output key_pages,
                      Output value_pages) {
  const int64_t heads = keys.dimensions()[1], seq = keys.dimensions()[2];
  // Whatever axes lead those of a page count as more pages.
  const auto shape = key_pages->dimensions();
  const int64_t page_size = shape[shape.size() - (heads_first ? 2 : 3)];
  const int64_t pages = key_pages->element_count() / (heads * page_size * shape.back());
  const int64_t row_bytes = keys.dimensions()[3] * ffi::ByteWidth(keys.element_type());
  const int64_t head_stride = (heads_first ? pages * page_size : 1) * row_bytes;
  const int64_t slot_stride = (heads_first ? 1 : heads) * row_bytes;

  return WithThreads(pool, [&](const Threads& threads) {
    const std::vector<Run> runs = vectors.empty()
                                      ? RunsOfSlots(indices, pages * page_size)
                                      : RunsOfTable(indices, vectors, seq, pages, page_size);
    // A task takes whole heads of a pool, in token order, so the last write to a slot stays.
    const int64_t tasks = std::min(threads.TasksFor(4 * keys.size_bytes()), 2 * heads);
    threads.Run(tasks, [&](int64_t task) {
      const int64_t end = PartStart(2 * heads, tasks, task + 1);
      for (int64_t item = PartStart(2 * heads, tasks, task); item < end; ++item) {
        const int64_t head = item % heads;
        const char* source = Data<char>(item < heads ? keys : values);
        char* target = Data<char>(item < heads ? *key_pages : *value_pages) + head * head_stride;
        for (size_t i = 0; i < runs.size(); ++i) {
          // Scattered rows miss the cache, so the misses of later ones are started early.
          const char* later = target + runs[std::min(i + 4, runs.size() - 1)].slot * slot_stride;
          for (int64_t byte = 0; byte < row_bytes; byte += 64) __builtin_prefetch(later + byte, 1);
          const Run& run = runs[i];
          const char* from = source + ((run.sequence * heads + head) * seq + run.token) * row_bytes;
          char* to = target + run.slot * slot_stride;
          const int64_t rows = slot_stride == row_bytes ? run.count : 1;
          for (int64_t row = 0; row < run.count; row += rows) {
            std::memcpy(to + row * slot_stride, from + row * row_bytes, rows * row_bytes);
          }
        }
      }
    });
    return ffi::Error::Success();
  });
}

}  // namespace

KL_HANDLER(paged_write, PagedWrite,
           .Arg<Input>()
               .Arg<Input>()
               .Arg<Input>()
               .Arg<Input>()
               .Arg<Indices>()
               .RemainingArgs()
               .Attr<bool>("heads_first")
               .Ret<Input>()
               .Ret<Input>());

}  // namespace kernellib
