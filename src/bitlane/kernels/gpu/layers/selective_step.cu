// selective_scan token by token, for decoding. A thread owns four state values of one span's channel.
#include "gpu/layers/selective_scan.h"

namespace bitlane {

template <int STATE, int THREADS>
__global__ void __launch_bounds__(THREADS, 1) selective_step(ScanOperands io) {
  constexpr int LANES = STATE / 4;
  const int thread = blockIdx.x * THREADS + threadIdx.x, first = threadIdx.x % LANES * 4;
  const bool exists = thread < io.channels * LANES;
  const int channel = exists ? thread / LANES : 0;
  release_next_kernel();
  const Span span = io.batch.span(blockIdx.y);
  const float* before = io.states[span.source][channel] + first;
  prefetch_to_l2(before), prefetch_to_l2(io.a[channel] + first);
  prefetch_to_l2(io.dt_bias + channel), prefetch_to_l2(io.d + channel);
  wait_for_previous_kernel();
  if (!span.length) return;

  auto state = exists ? load<4>(before) : Pack<float, 4>{};
  const auto rates = load<4>(io.a[channel] + first);
  const float bias = io.dt_bias[channel], skip = io.d[channel];
#pragma unroll 1
  for (int token = span.first; token < span.first + span.length; ++token) {
    const auto b = load_unaligned(io.b[token] + first), c = load_unaligned(io.c[token] + first);
    const float x = io.x[token][channel], step = softplus(io.dt[token][channel] + bias);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      state[i] = state[i] * fast_exp(step * rates[i]) + step * x * b[i];
      sum += state[i] * c[i];
    }
    sum = warp_sum<LANES>(sum);
    if (exists && first == 0) io.out[token][channel] = sum + skip * x;
    if (const int slot = io.batch.checkpoint(token); slot && exists) store(io.states[slot][channel] + first, state);
  }
  if (exists) store(io.states[span.target][channel] + first, state);
}

}  // namespace bitlane
