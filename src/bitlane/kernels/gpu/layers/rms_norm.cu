// rms_norm. A block owns one row, which it reads twice, the second time from L1. A thread takes VECTOR neighbours.
#include "gpu/layers/operands.h"

namespace bitlane {

template <int VECTOR>
__global__ void rms_norm(Heads<float> out, Heads<const float> x, const float* weight, int width, float eps) {
  const int first = threadIdx.x * VECTOR, step = blockDim.x * VECTOR;
  release_next_kernel();
  if (blockIdx.x == 0)
    for (int column = first; column < width; column += step) prefetch_to_l2(weight + column);
  wait_for_previous_kernel();

  const float* row = x[blockIdx.x][blockIdx.y];
  float squares = 0;
#pragma unroll 4
  for (int column = first; column < width; column += step) {
    const auto values = load<VECTOR>(row + column);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) squares += values[i] * values[i];
  }
  const float scale = fast_rsqrt(block_sum(squares) / width + eps);
  for (int column = first; column < width; column += step) {
    auto values = load<VECTOR>(row + column);
    const auto weights = load<VECTOR>(weight + column);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] *= scale * weights[i];
    store(out[blockIdx.x][blockIdx.y] + column, values);
  }
}

}  // namespace bitlane
