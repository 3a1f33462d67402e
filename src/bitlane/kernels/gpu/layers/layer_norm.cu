// layer_norm. A block owns one row, which it reads three times, the later ones from L1.
#include "gpu/layers/operands.h"

namespace bitlane {

__global__ void layer_norm(Rows<float> out, Rows<const float> x, const float* weight, const float* bias, int width,
                           float eps) {
  release_next_kernel();
  for (int column = threadIdx.x; column < width && blockIdx.x == 0; column += blockDim.x)
    prefetch_to_l2(weight + column), prefetch_to_l2(bias + column);
  wait_for_previous_kernel();
  const float* row = x[blockIdx.x];
  const auto mean_of = [&](auto term) {
    float sum = 0;
    for (int column = threadIdx.x; column < width; column += blockDim.x) sum += term(row[column]);
    return block_sum(sum) / width;
  };
  const float mean = mean_of([](float value) { return value; });
  const float scale = fast_rsqrt(mean_of([&](float value) { return (value - mean) * (value - mean); }) + eps);
  for (int column = threadIdx.x; column < width; column += blockDim.x)
    out[blockIdx.x][column] = (row[column] - mean) * scale * weight[column] + bias[column];
}

}  // namespace bitlane
