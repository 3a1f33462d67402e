// What BLAS cannot do: out = scales * sums + residual, where those are given. A thread owns eight values of a token.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

__global__ void finish(const Rows out, const Rows sums, const float* scales, const Rows residual, int width) {
  wait_for_previous_kernel();
  release_next_kernel();
  const int token = blockIdx.x;
  const float scale = scales ? scales[token] : 1;
  for (int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x); column < width; column += 8 * gridDim.y * blockDim.x) {
    Floats values = sums.get_eight(token, column, width);
    const Floats added = residual ? residual.get_eight(token, column, width) : Floats{};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = scale * values[i] + added[i];
    out.set_eight(token, column, width, values);
  }
}

}  // namespace bitlane
