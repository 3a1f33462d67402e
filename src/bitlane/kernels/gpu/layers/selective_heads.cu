// selective_scan for prompts, where a head's channels share one decay (Mamba-2). That leaves three multiply-adds for
// each state value and token, so the plain recurrence costs less than the projections around it.
//
// A block owns 32 channels of one span and group, whose b and c come in tiles of tokens through shared memory. LANES
// lanes share a quad of channels, and each holds four state values of all four. In a round they take LANES / 4 tokens
// in order, and then add up all their terms at once. That leaves each lane with the result of one token and channel,
// which is also the one whose inputs it fetches.
#include "gpu/layers/selective_scan.h"

namespace bitlane {

constexpr int QUADS = 8, TOKENS = 16;
static_assert(PAGE % TOKENS == 0, "a checkpoint must end a tile");

template <int LANES>
struct HeadTile {
  Pack<float, 4> b[TOKENS][LANES], c[TOKENS][LANES];
  Pack<float, 4> inputs[TOKENS][QUADS];  // times their time step
  float decays[QUADS][TOKENS];
};

// The grid is (blocks of a group, groups, spans).
template <int STATE, int LANES>
__global__ void __launch_bounds__(QUADS* LANES, 1) selective_heads(const __grid_constant__ ScanOperands io) {
  static_assert(STATE % 4 == 0 && STATE <= 4 * LANES && 4 <= LANES && LANES <= WARP);
  constexpr int ROUND_TOKENS = LANES / 4, ROUNDS = TOKENS / ROUND_TOKENS;
  __shared__ HeadTile<LANES> tiles[2];  // they alternate, so that each needs one barrier
  const Span span = io.batch.span(blockIdx.z);
  const int end = span.first + span.length, group = blockIdx.y, quad = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  // Past the group's last channel a thread repeats work, and past the last state value it holds zeros.
  const int in_group = (blockIdx.x * QUADS + quad) * 4, column = lesser(4 * lane, STATE - 4);
  const int first_channel = group * io.group_size + lesser(in_group, io.group_size - 4);
  const int channel = first_channel + lane % 4, head = first_channel / io.head_size;
  const bool has_channels = in_group < io.group_size, has_values = 4 * lane < STATE;
  wait_for_previous_kernel();
  if (!span.length) return;

  float x[ROUNDS], dt[ROUNDS], gate[ROUNDS] = {};
  const auto fetch = [&](int first, HeadTile<LANES>& tile) {
#pragma unroll
    for (int at = 0; at < TOKENS; at += QUADS) {
      const int token = lesser(first + at + quad, end - 1);
      copy_async(&tile.b[at + quad][lane], io.b[token][group] + column, has_values);
      copy_async(&tile.c[at + quad][lane], io.c[token][group] + column, has_values);
    }
    commit_copies();
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int token = lesser(first + round * ROUND_TOKENS + lane / 4, end - 1);
      x[round] = io.x[token][channel], dt[round] = io.dt[token][head];
      if (io.gate) gate[round] = io.gate[token][channel];
    }
  };
  fetch(span.first, tiles[0]);
  const float rate = *io.a[head], bias = io.dt_bias[head], skip = io.d[head];
  Pack<float, 4> state[4] = {};
#pragma unroll
  for (int n = 0; n < 4; ++n)
    if (has_values) state[n] = load<4>(io.states[span.source][first_channel + n] + column);
  const auto save = [&](int slot) {
#pragma unroll
    for (int n = 0; n < 4; ++n)
      if (has_channels && has_values) store(io.states[slot][first_channel + n] + column, state[n]);
  };

  for (int first = span.first, side = 0; first < end; first += TOKENS, side ^= 1) {
    HeadTile<LANES>& tile = tiles[side];
    float skipped[ROUNDS], opening[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      // A step of no length, past the last token, leaves the state as it is.
      const int at = round * ROUND_TOKENS + lane / 4;
      const float length = softplus(dt[round] + bias) * (first + at < end);
      tile.inputs[at][quad][lane % 4] = length * x[round];
      if (lane % 4 == 0) tile.decays[quad][at] = fast_exp(length * rate);
      skipped[round] = skip * x[round], opening[round] = io.gate ? silu(gate[round]) : 1;
    }
    wait_for_copies<0>();
    __syncthreads();
    const int checkpoint = io.batch.checkpoint(lesser(first + TOKENS, end) - 1);
    if (first + TOKENS < end) fetch(first + TOKENS, tiles[side ^ 1]);

#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      float terms[LANES] = {};
#pragma unroll
      for (int step = 0; step < ROUND_TOKENS; ++step) {
        const int at = round * ROUND_TOKENS + step;
        const auto b = tile.b[at][lane], c = tile.c[at][lane], inputs = tile.inputs[at][quad];
        const float decay = tile.decays[quad][at];
#pragma unroll
        for (int n = 0; n < 4; ++n)
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            state[n][i] = fmaf(state[n][i], decay, inputs[n] * b[i]);
            terms[4 * step + n] += state[n][i] * c[i];
          }
      }
      const float result = (sum_across_lanes<1>(terms) + skipped[round]) * opening[round];
      if (const int token = first + round * ROUND_TOKENS + lane / 4; has_channels && token < end)
        io.out[token][channel] = result;
    }
    if (checkpoint) save(checkpoint);
  }
  save(span.target);
}

}  // namespace bitlane
