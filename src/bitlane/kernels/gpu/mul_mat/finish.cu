// out = scales * sums + residual, where those are given. A thread owns eight values of a token.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

// `sums` is float32, with rows padded to whole runs of eight. It has `parts` to add up, one above the other.
__global__ void finish(const Rows out, const AlignedRows<f32> sums, int parts, const float* scales, const Rows residual,
                       int width) {
  wait_for_previous_kernel();
  release_next_kernel();
  const int token = blockIdx.x;
  const float scale = scales ? scales[token] : 1;
  for (int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x); column < width; column += 8 * gridDim.y * blockDim.x) {
    Floats values = residual ? residual.get_eight(token, column, width) : Floats{};
#pragma unroll 8
    for (int part = 0; part < parts; ++part) {
      const Floats share = sums.get_eight(part * gridDim.x + token, column, column + 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += scale * share[i];
    }
    out.set_eight(token, column, width, values);
  }
}

}  // namespace bitlane
