// selective_scan token by token, for decoding. LANES lanes share one span's channel, and each owns four state values.
#include "gpu/layers/selective_scan.h"

namespace bitlane {

template <int STATE, int LANES, int THREADS, bool BY_HEADS>
__global__ void __launch_bounds__(THREADS, 1) selective_step(ScanOperands io) {
  static_assert(STATE % 4 == 0 && STATE <= 4 * LANES && LANES <= WARP);
  const int thread = blockIdx.x * THREADS + threadIdx.x, lane = threadIdx.x % LANES,
            first = lesser(4 * lane, STATE - 4);
  const bool exists = thread < io.channels * LANES && 4 * lane < STATE;
  const int channel = lesser(thread / LANES, io.channels - 1);
  const int head = BY_HEADS ? channel / io.head_size : channel, group = channel / io.group_size;
  release_next_kernel();
  const Span span = io.batch.span(blockIdx.y);
  // No other kernel of a program writes this state, so it need not wait.
  auto state = exists && span.length ? load<4>(io.states[span.source][channel] + first) : Pack<float, 4>{};
  const auto rates = load<BY_HEADS ? 1 : 4>(io.a[head] + (BY_HEADS ? 0 : first));
  const float bias = io.dt_bias[head], skip = io.d[head];
  wait_for_previous_kernel();
  if (!span.length) return;

#pragma unroll 1
  for (int token = span.first; token < span.first + span.length; ++token) {
    const auto b = load_unaligned(io.b[token][group] + first), c = load_unaligned(io.c[token][group] + first);
    const float x = io.x[token][channel], gate = io.gate ? io.gate[token][channel] : 0;
    const float step = softplus(io.dt[token][head] + bias);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      state[i] = state[i] * fast_exp(step * rates[BY_HEADS ? 0 : i]) + step * x * b[i];
      sum += state[i] * c[i];
    }
    sum = warp_sum<LANES>(exists ? sum : 0);
    if (exists && lane == 0) io.out[token][channel] = (sum + skip * x) * (io.gate ? silu(gate) : 1);
    if (const int slot = io.batch.checkpoint(token); slot && exists) store(io.states[slot][channel] + first, state);
  }
  if (exists) store(io.states[span.target][channel] + first, state);
}

}  // namespace bitlane
