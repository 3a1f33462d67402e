// conv_update, and causal_conv, whose window is a state followed by its tokens.
//
// A thread owns RUN tokens of one channel, and keeps their window in registers. Only the first run reaches back into
// the state, so the same thread can replace it without a race.
#include "gpu/layers/operands.h"

namespace bitlane {

template <int WIDTH, int RUN, bool SILU, bool INPUT_GATE, bool OUTPUT_GATE>
__global__ void conv(Rows<float> out, Rows<float> new_state, Rows<const float> state, Rows<const float> x,
                     int channel_stride, Rows<const float> taps, const float* bias, Rows<const float> input_gate,
                     Rows<const float> output_gate, int tokens, int channels) {
  constexpr int HISTORY = WIDTH - 1;
  if constexpr (RUN == 1) tokens = 1;  // the plan's promise, which folds the indices below away
  const int channel = lesser<int>(blockIdx.x * blockDim.x + threadIdx.x, channels - 1);
  const int first = RUN == 1 ? 0 : blockIdx.y * RUN;
  x.data += i64(channel) * channel_stride, out.data += channel;
  release_next_kernel();
  if (first == 0) {
    prefetch_to_l2(taps[channel]), prefetch_to_l2(state[channel]);
    if (bias) prefetch_to_l2(bias + channel);
  }
  wait_for_previous_kernel();
  if (blockIdx.x * blockDim.x + threadIdx.x >= channels) return;

  const auto input = [&](int token) { return *x[token] * (INPUT_GATE ? input_gate[token][channel] : 1); };
  const auto input_or_state = [&](int token) { return token < 0 ? state[channel][HISTORY + token] : input(token); };

  // Every load comes before the first store, which the compiler would not move them past.
  float weights[WIDTH], window[HISTORY + RUN], gates[RUN], latest[HISTORY];
  const float offset = bias ? bias[channel] : 0;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) weights[i] = taps[channel][i];
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    const int token = lesser(first + i, tokens - 1);
    window[HISTORY + i] = input(token), gates[i] = OUTPUT_GATE ? output_gate[token][channel] : 1;
  }
#pragma unroll
  for (int i = 0; i < HISTORY; ++i) window[i] = input_or_state(first - HISTORY + i);

  if (first == 0 && new_state) {
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) latest[i] = input_or_state(tokens - HISTORY + i);
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) new_state[channel][i] = latest[i];
  }
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    float sum = offset;
#pragma unroll
    for (int tap = 0; tap < WIDTH; ++tap) sum += weights[tap] * window[i + tap];
    if (first + i < tokens) *out[first + i] = (SILU ? silu(sum) : sum) * gates[i];
  }
}

}  // namespace bitlane
