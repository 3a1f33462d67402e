// A sliding window: a token sees itself and the `size` - 1 before it.
//
// The pages that no token of a row's page can see may belong to another sequence by now. Kernels drop them from the
// span, and count keys from the first page that is left. All else is then as without a window, but for the mask.
#pragma once

#include "common/batch.h"

namespace bitlane {

struct Window {
  alignas(8) int size;  // larger than any context, for none

  BL_INLINE int dropped_pages(int position) const { return greater(0, position / PAGE - ceil_div(size - 1, PAGE)); }

  // The position among the keys that are left. That of padding stays -1.
  BL_INLINE int local(int position) const { return position - dropped_pages(position) * PAGE; }

  // The span as its rows from `position` on need it.
  BL_INLINE Span narrowed(Span span, int position) const {
    span.position -= dropped_pages(position) * PAGE, span.table += dropped_pages(position);
    return span;
  }

  // Whether a token sees the key so far before it.
  BL_INLINE bool reaches(int distance) const { return u32(distance) < u32(size); }
};

}  // namespace bitlane
