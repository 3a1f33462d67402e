// What the two kernels of the selective scan share.
#pragma once

#include "gpu/layers/operands.h"

namespace bitlane {

struct ScanOperands {
  Rows<float> out;
  Heads<float> states;
  Rows<const float> x, dt, a, b, c;
  const float *dt_bias, *d;
  Batch batch;
  alignas(8) int channels;
};

// b and c are slices of a projection, at any column.
BL_INLINE Pack<float, 4> load_unaligned(const float* from) { return {from[0], from[1], from[2], from[3]}; }

}  // namespace bitlane
