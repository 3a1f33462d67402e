// mix_experts. A thread owns VECTOR neighbouring columns of one token, and has all its experts' loads in flight at
// once.
#include "gpu/layers/operands.h"

namespace bitlane {

template <int USED, int VECTOR, int MOST_THREADS>
__global__ void __launch_bounds__(MOST_THREADS, 1)
    mix_experts(Rows<float> out, Heads<const float> routed, Rows<const float> shares, Rows<const float> shared,
                Rows<const float> shared_gate, Rows<const float> residual, int width) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int token = blockIdx.x, column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
  if (column >= width) return;

  auto sums = residual ? load<VECTOR>(residual[token] + column) : Pack<float, VECTOR>{};
  const auto add = [&](float share, const float* expert) {
    const auto values = load<VECTOR>(expert + column);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sums[i] += share * values[i];
  };
#pragma unroll
  for (int expert = 0; expert < USED; ++expert) add(shares[token][expert], routed[token][expert]);
  add(sigmoid(*shared_gate[token]), shared[token]);
  store(out[token] + column, sums);
}

}  // namespace bitlane
