// rms_norm. A block owns one row, and a thread OWNED runs of VECTOR neighbours, which it reads once, all at a time.
#include "gpu/layers/operands.h"

namespace bitlane {

template <int VECTOR, int OWNED, int MOST_THREADS>
__global__ void __launch_bounds__(MOST_THREADS)
    rms_norm(Heads<float> out, Heads<const float> x, Rows<const float> weight, Heads<const float> residual,
             const float* factor, int width, float eps) {
  const int token = blockIdx.x, head = blockIdx.y;
  const auto for_own_runs = [&](auto visit) {
#pragma unroll
    for (int run = 0; run < OWNED; ++run)
      if (const int column = (run * blockDim.x + threadIdx.x) * VECTOR; column < width) visit(run, column);
  };
  release_next_kernel();
  if (token == 0) for_own_runs([&](int, int column) { prefetch_to_l2(weight[head] + column); });
  if (token == 0 && factor) prefetch_to_l2(factor);
  wait_for_previous_kernel();

  Pack<float, VECTOR> values[OWNED] = {}, weights[OWNED], added[OWNED] = {};
  for_own_runs([&](int run, int column) {
    values[run] = load<VECTOR>(x[token][head] + column), weights[run] = load<VECTOR>(weight[head] + column);
    if (residual) added[run] = load<VECTOR>(residual[token][head] + column);
  });
  const float last = factor ? *factor : 1;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < OWNED * VECTOR; ++i) squares += values[i / VECTOR][i % VECTOR] * values[i / VECTOR][i % VECTOR];
  const float scale = fast_rsqrt(block_sum(squares) / width + eps);
  for_own_runs([&](int run, int column) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[run][i] = (values[run][i] * scale * weights[run][i] + added[run][i]) * last;
    store(out[token][head] + column, values[run]);
  });
}

}  // namespace bitlane
