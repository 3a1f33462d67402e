// take. A thread owns one result.
#include "gpu/layers/operands.h"

namespace bitlane {

template <int THREADS>
__global__ void take(i32* out, const i32* values, const i32* places, const i32* others, int count) {
  release_next_kernel();
  wait_for_previous_kernel();
  if (const int i = blockIdx.x * THREADS + threadIdx.x; i < count)
    out[i] = places[i] < 0 ? others[i] : values[places[i]];
}

}  // namespace bitlane
