// Walks a product's segments, of which segment i runs from bounds[i] up to bounds[i + 1]. The
// bounds are clamped as they are read, so that no values can lead a kernel outside its arrays.
#pragma once

#include "kernellib/backends/native/handler.h"

namespace kernellib {

inline int64_t FirstBound(const Indices& bounds, int64_t length) {
  return std::clamp<int64_t>(bounds.typed_data()[0], 0, length);
}

// Calls visit(segment, begin, end) with bounds that never fall and never pass `length`.
template <class Visit>
int64_t ForEachSegment(const Indices& bounds, int64_t length, Visit visit) {
  int64_t begin = FirstBound(bounds, length);
  for (size_t segment = 0; segment + 1 < bounds.element_count(); ++segment) {
    const int64_t end = std::clamp<int64_t>(bounds.typed_data()[segment + 1], begin, length);
    visit(int64_t(segment), begin, end);
    begin = end;
  }
  return begin;
}

}  // namespace kernellib
