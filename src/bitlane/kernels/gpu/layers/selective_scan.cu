// selective_scan. A block owns CHANNELS channels for all tokens, and a thread two state values of one of them.
//
// All that links one token to the next is one multiply-add, so walking the tokens in order leaves plenty to overlap.
// The LANES threads of a channel also share out its tokens: in each round of LANES tokens, thread n loads the inputs of
// token n, and ends up with its output. A tile of ROUNDS rounds is loaded while the one before is scanned.
#include "gpu/layers/operands.h"

namespace bitlane {

// Of each aligned run of COUNT lanes, lane n gets the sum of their `terms[n]`. Each exchange halves what a lane holds.
template <int COUNT>
BL_INLINE float sum_across_lanes(float (&terms)[COUNT]) {
#pragma unroll
  for (int half = COUNT / 2; half; half /= 2) {
    const bool keeps_upper = lane_index() & half;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float lower = terms[i], upper = terms[i + half];
      terms[i] = (keeps_upper ? upper : lower) + shuffle_xor(keeps_upper ? lower : upper, half);
    }
  }
  return terms[0];
}

template <int STATE, int CHANNELS, int ROUNDS>
__global__ void __launch_bounds__(CHANNELS* STATE / 2)
    selective_scan(Rows<float> out, Rows<float> state, Rows<const float> x, Rows<const float> dt, const float* dt_bias,
                   Rows<const float> a, Rows<const float> b, Rows<const float> c, const float* d, int tokens,
                   int channels) {
  constexpr int LANES = STATE / 2, THREADS = CHANNELS * LANES, TILE = ROUNDS * LANES;
  constexpr int SHARED_LOADS = ceil_div(TILE * STATE, THREADS);
  struct alignas(8) Step {
    float length, input;
  };
  struct alignas(8) Coupling {
    float b, c;
  };
  // Two tiles, so that one barrier a tile is enough. The padding puts a warp's channels in different banks.
  alignas(16) __shared__ Step steps[2][CHANNELS][TILE + 2];
  alignas(16) __shared__ Coupling couplings[2][TILE * STATE];

  const int part = threadIdx.x % LANES, row = threadIdx.x / LANES;
  const bool exists = blockIdx.x * CHANNELS + row < channels;
  const int channel = exists ? blockIdx.x * CHANNELS + row : 0;
  release_next_kernel();
  prefetch_to_l2(state[channel]), prefetch_to_l2(a[channel]);
  prefetch_to_l2(dt_bias + channel), prefetch_to_l2(d + channel);
  wait_for_previous_kernel();

  float next_x[ROUNDS], next_dt[ROUNDS];
  Coupling next_couplings[SHARED_LOADS];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int token = lesser(first + round * LANES + part, tokens - 1);
      next_x[round] = x[token][channel], next_dt[round] = dt[token][channel];
    }
#pragma unroll
    for (int i = 0; i < SHARED_LOADS; ++i) {
      const int index = i * THREADS + threadIdx.x, token = lesser(first + index / STATE, tokens - 1);
      next_couplings[i] = {b[token][index % STATE], c[token][index % STATE]};
    }
  };
  fetch(0);
  auto values = load<2>(state[channel] + 2 * part);
  const auto rates = load<2>(a[channel] + 2 * part);
  const float log2_rates[2] = {rates[0] * LOG2_E, rates[1] * LOG2_E}, bias = dt_bias[channel], skip = d[channel];

  for (int first = 0, side = 0; first < tokens; first += TILE, side ^= 1) {
    float skipped[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      // A step of no length, past the last token, leaves the state as it is.
      const float length = first + round * LANES + part < tokens ? softplus(next_dt[round] + bias) : 0;
      steps[side][row][round * LANES + part] = {length, length * next_x[round]};
      skipped[round] = skip * next_x[round];
    }
#pragma unroll
    for (int i = 0; i < SHARED_LOADS; ++i)
      if (i * THREADS + threadIdx.x < TILE * STATE) couplings[side][i * THREADS + threadIdx.x] = next_couplings[i];
    __syncthreads();
    if (first + TILE < tokens) fetch(first + TILE);

#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      float terms[LANES] = {};
#pragma unroll
      for (int n = 0; n < LANES; ++n) {
        const int token = round * LANES + n;
        const Step step = load<2>(&steps[side][row][token & ~1])[token & 1];
        const auto coupling = load<2>(&couplings[side][token * STATE + 2 * part]);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          values[i] = fmaf(values[i], fast_exp2(step.length * log2_rates[i]), step.input * coupling[i].b);
          terms[n] += values[i] * coupling[i].c;
        }
      }
      const float sum = sum_across_lanes(terms) + skipped[round];
      if (const int token = first + round * LANES + part; exists && token < tokens) out[token][channel] = sum;
    }
  }
  if (exists) store(state[channel] + 2 * part, values);
}

}  // namespace bitlane
