// conv_update, and causal_conv, whose window is a state followed by its tokens.
//
// A thread owns RUN tokens of one channel, and keeps their window in registers. Only the first run reaches back into
// the state, so the same thread can replace it without a race.
#include "gpu/layers/operands.h"

namespace bitlane {

struct ConvInput {
  Rows<const float> state;  // (channels, WIDTH - 1)
  const float* x;           // (tokens, channels)
  i64 token_stride, channel_stride;
  Rows<const float> gate;

  // Tokens before the first are the end of the state.
  template <int HISTORY>
  BL_INLINE float at(int token, int channel) const {
    if (token < 0) return state[channel][HISTORY + token];
    return x[token * token_stride + channel * channel_stride] * (gate ? gate[token][channel] : 1);
  }
};

template <int WIDTH, int RUN, bool SILU>
__global__ void conv(Rows<float> out, Rows<float> new_state, ConvInput input, Rows<const float> taps, const float* bias,
                     Rows<const float> output_gate, int tokens, int channels) {
  constexpr int HISTORY = WIDTH - 1;
  const int channel = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y * RUN;
  release_next_kernel();
  if (first == 0 && channel < channels) {
    prefetch_to_l2(taps[channel]);
    prefetch_to_l2(input.state[channel]);
    if (bias) prefetch_to_l2(bias + channel);
  }
  wait_for_previous_kernel();
  if (channel >= channels) return;

  // Every load comes before the first store, which the compiler would not move them past.
  float weights[WIDTH], window[HISTORY + RUN], gates[RUN], latest[HISTORY];
  const float offset = bias ? bias[channel] : 0;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) weights[i] = taps[channel][i];
#pragma unroll
  for (int i = 0; i < HISTORY + RUN; ++i)
    window[i] = input.at<HISTORY>(lesser(first + i - HISTORY, tokens - 1), channel);
#pragma unroll
  for (int i = 0; i < RUN; ++i) gates[i] = output_gate ? output_gate[lesser(first + i, tokens - 1)][channel] : 1;

  if (first == 0 && new_state) {
#pragma unroll
    for (int i = 0; i < HISTORY; ++i)
      latest[i] = RUN == 1 ? window[i + 1] : input.at<HISTORY>(tokens - HISTORY + i, channel);
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) new_state[channel][i] = latest[i];
  }
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    float sum = offset;
#pragma unroll
    for (int tap = 0; tap < WIDTH; ++tap) sum += weights[tap] * window[i + tap];
    if (first + i < tokens) out[first + i][channel] = (SILU ? silu(sum) : sum) * gates[i];
  }
}

}  // namespace bitlane
