// Lets the blocks of one launch hand partial results to whichever of them finishes last.
#pragma once

#include "gpu/intrinsics.h"

namespace bitlane {

// True in the last of `blocks` to get here, which then sees all that the others wrote. It leaves the counter at zero
// for the next launch. Results stay repeatable so long as that block combines the parts in a fixed order.
BL_INLINE bool is_last_to_arrive(int* counter, int blocks) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    is_last = atomic_add_ordered(counter, 1) == blocks - 1;
    if (is_last) *counter = 0;
  }
  __syncthreads();
  return is_last;
}

}  // namespace bitlane
