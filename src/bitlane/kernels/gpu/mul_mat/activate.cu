// The activation in the type that a large product takes. A block owns a token, and a thread runs of eight values.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

// With `scales`, each token is divided by a scale of its own that keeps it within the range of f16.
// Zeros pad a row to `width`.
__global__ void __launch_bounds__(1024)
    activate(const Rows out, float* scales, const Activation<> activation, int width) {
  constexpr float SCALED_LARGEST = 1 << 14;
  activation.prefetch_norm();
  wait_for_previous_kernel();
  release_next_kernel();
  const int token = blockIdx.x, first = 8 * threadIdx.x, whole_warps = ceil_div<int>(activation.k, 8 * WARP) * 8 * WARP;

  float squares = 0, factor = 1;
  if (scales || activation.normalizes_rows()) {
    float largest = 1e-30f;
    for (int column = first; column < whole_warps; column += 8 * blockDim.x) {
      const Floats values = activation.eight(token, column, squares);
#pragma unroll
      for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[i]));
    }
    factor = activation.row_factor(block_sum(squares));
    if (scales) {
      const float scale = block_max(largest) / SCALED_LARGEST;
      if (threadIdx.x == 0) scales[token] = scale * factor;
      factor = 1 / scale;
    }
  }
  for (int column = first; column < whole_warps; column += 8 * blockDim.x) {
    Floats values = activation.eight(token, column, squares);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= factor;
    out.set_eight(token, column, width, values);
  }
}

}  // namespace bitlane
