#include "kernellib/backends/handler.h"

namespace kernellib {

// The first two inputs are the memory of the two outputs. The C library's memcpy picks its own
// vector instructions at run time.
static ffi::Error PagedWrite(ffi::ThreadPool pool, Input, Input, Input keys, Input values,
                             Indices slots, bool heads_first, Output key_pages,
                             Output value_pages) {
  const auto shape = keys.dimensions();
  const int64_t batch = shape[0], heads = shape[1], seq = shape[2];
  const int64_t row_bytes = shape[3] * ffi::ByteWidth(keys.element_type());
  const int64_t slot_count = key_pages->size_bytes() / (heads * row_bytes);
  const int64_t head_stride = (heads_first ? slot_count : 1) * row_bytes;
  const int64_t slot_stride = (heads_first ? 1 : heads) * row_bytes;

  // A task takes whole heads of a pool, in token order, so the last write to a slot stays.
  const auto write_heads = [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t head = item % heads;
      const char* tokens = Data<char>(item < heads ? keys : values);
      char* pages = Data<char>(item < heads ? *key_pages : *value_pages) + head * head_stride;
      for (int64_t b = 0; b < batch; ++b) {
        const int32_t* row_slots = slots.typed_data() + b * seq;
        for (int64_t t = 0, run; t < seq; t += run) {
          const int64_t slot = row_slots[t];
          run = 1;
          if (slot < 0 || slot >= slot_count) continue;
          const int64_t longest =
              slot_stride == row_bytes ? std::min(seq - t, slot_count - slot) : 1;
          while (run < longest && row_slots[t + run] == slot + run) ++run;
          std::memcpy(pages + slot * slot_stride,
                      tokens + ((b * heads + head) * seq + t) * row_bytes, run * row_bytes);
        }
      }
    }
  };
  return WithThreads(pool, [&](const Threads& threads) {
    const int64_t tasks = std::min(threads.TasksFor(2 * keys.size_bytes()), 2 * heads);
    threads.Run(tasks, [&](int64_t task) {
      write_heads(PartStart(2 * heads, tasks, task), PartStart(2 * heads, tasks, task + 1));
    });
    return ffi::Error::Success();
  });
}

KL_HANDLER(paged_write, PagedWrite,
           .Arg<Input>()
               .Arg<Input>()
               .Arg<Input>()
               .Arg<Input>()
               .Arg<Indices>()
               .Attr<bool>("heads_first")
               .Ret<Input>()
               .Ret<Input>());

}  // namespace kernellib
