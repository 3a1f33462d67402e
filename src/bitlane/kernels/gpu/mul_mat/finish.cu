// out = scales * sums + residual, where those are given. A thread owns eight values of a token.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

// `sums` is float32, with rows padded to whole runs of eight.
__global__ void finish(const Rows out, const AlignedRows<f32> sums, const float* scales, const Rows residual,
                       int width) {
  wait_for_previous_kernel();
  release_next_kernel();
  const int token = blockIdx.x;
  const float scale = scales ? scales[token] : 1;
  for (int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x); column < width; column += 8 * gridDim.y * blockDim.x) {
    Floats values = residual ? residual.get_eight(token, column, width) : Floats{};
    const Floats mine = sums.get_eight(token, column, column + 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += scale * mine[i];
    out.set_eight(token, column, width, values);
  }
}

}  // namespace bitlane
