// Memory that is needed next. Fetching it a few lines at a time hides the wait behind arithmetic.
#pragma once

#include "kernellib/backends/native/runtime.h"

namespace kernellib {

// `runs` stretches of `bytes` each, whose starts lie `stride` apart.
struct Upcoming {
  const char* run = nullptr;
  int64_t stride = 0, runs = 0, bytes = 0, offset = 0, lines_at_once = 0;

  int64_t Lines() const { return runs * CeilDiv(bytes, 64); }

  // The same, with `lines` spread over `turns` calls of FetchSome.
  KL_INLINE Upcoming Paced(uint32_t lines, uint32_t turns) const {
    return {run, stride, runs, bytes, offset, (lines + turns - 1) / turns};
  }

  KL_INLINE void FetchSome() {
    for (int64_t line = 0; line < lines_at_once && runs > 0; ++line) {
      FetchFromMemory(run, offset);
      if ((offset += 64) < bytes) continue;
      offset = 0;
      if (--runs > 0) run += stride;
    }
  }
};

}  // namespace kernellib
