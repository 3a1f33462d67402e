// What the kernels of the selective scan share.
#pragma once

#include "gpu/layers/operands.h"

namespace bitlane {

struct ScanOperands {
  Rows<float> out;
  Heads<float> states;
  Rows<const float> x, dt, a, gate;
  Heads<const float> b, c;
  const float *dt_bias, *d;
  Batch batch;
  alignas(8) int channels;
  alignas(8) int head_size;
  alignas(8) int group_size;
};

// b and c are slices of a projection, at any column.
BL_INLINE Pack<float, 4> load_unaligned(const float* from) { return {from[0], from[1], from[2], from[3]}; }

// Of COUNT lanes that lie SPACING apart, the n-th gets the sum of their `terms[n]`. Each exchange halves what a lane
// holds.
template <int SPACING, int COUNT>
BL_INLINE float sum_across_lanes(const float (&terms)[COUNT]) {
  if constexpr (COUNT == 1) {
    return terms[0];
  } else {
    constexpr int HALF = COUNT / 2;
    const bool keeps_upper = lane_index() & SPACING * HALF;
    float kept[HALF];
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      const float lower = terms[i], upper = terms[i + HALF];
      kept[i] = (keeps_upper ? upper : lower) + shuffle_xor(keeps_upper ? lower : upper, SPACING * HALF);
    }
    return sum_across_lanes<SPACING>(kept);
  }
}

}  // namespace bitlane
