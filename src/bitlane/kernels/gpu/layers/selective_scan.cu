// Mamba's selective_scan for prompts. A block owns STATE channels of one span and group, and a thread two state values
// of one of them.
//
// All that links one token to the next is one multiply-add, so walking the tokens in order leaves plenty to overlap.
// They come in tiles, through shared memory. Of a tile, each thread fetches four neighbours of one token from x, dt, b
// and c while the tile before is scanned, and stores the same four of the output while the next one is.
#include "gpu/layers/selective_scan.h"

namespace bitlane {

template <int STATE>
struct alignas(16) ScanTile {
  static constexpr int CHANNELS = STATE, TOKENS = 2 * STATE;
  struct alignas(8) Step {
    float length, input;
  };
  struct alignas(8) Coupling {
    float b, c;
  };

  // Rows are padded against bank conflicts.
  Step steps[CHANNELS][TOKENS + 2];
  Coupling couplings[TOKENS][STATE];
  float sums[TOKENS][CHANNELS + 4];
};

template <int STATE>
__global__ void __launch_bounds__(STATE* STATE / 2, 1) selective_scan(ScanOperands io) {
  using Tile = ScanTile<STATE>;
  static_assert(PAGE % Tile::TOKENS == 0, "a checkpoint must end a tile");
  constexpr int LANES = STATE / 2;  // of a channel
  __shared__ Tile tiles[2];         // they alternate, so that each needs one barrier
  const Span span = io.batch.span(blockIdx.y);
  const int end = span.first + span.length, channels = io.channels, first_channel = blockIdx.x * Tile::CHANNELS;
  const int group = first_channel / io.group_size;
  // What this thread scans, and what it moves. Past the last channel it repeats work, and stores nothing.
  // Two channels alternate among the lanes: shared memory serves wide loads twice as fast if lanes read in pairs.
  const int row = threadIdx.x / (2 * LANES) * 2 + threadIdx.x % 2, part = threadIdx.x / 2 % LANES;
  const int scanned = lesser(first_channel + row, channels - 1);
  const int own_token = threadIdx.x / (STATE / 4), offset = threadIdx.x % (STATE / 4) * 4;
  const int moved = lesser(first_channel + offset, channels - 4);
  // The next kernel is not released early: its blocks would take room unevenly, and these run long.
  wait_for_previous_kernel();
  if (!span.length) return;

  Pack<float, 4> x, dt, b, c, skipped;
  const auto fetch = [&](int first) {
    const int token = lesser(first + own_token, end - 1);
    x = load<4>(io.x[token] + moved), dt = load<4>(io.dt[token] + moved);
    b = load_unaligned(io.b[token][group] + offset), c = load_unaligned(io.c[token][group] + offset);
  };
  fetch(span.first);
  auto state = load<2>(io.states[span.source][scanned] + 2 * part);
  const auto rates = load<2>(io.a[scanned] + 2 * part);
  const auto bias = load<4>(io.dt_bias + moved), skip = load<4>(io.d + moved);
  const auto save = [&](int slot) {
    if (first_channel + row < channels) store(io.states[slot][scanned] + 2 * part, state);
  };

  for (int first = span.first, side = 0;; first += Tile::TOKENS, side ^= 1) {
    Tile& tile = tiles[side];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A step of no length, past the last token, leaves the state as it is.
      const float length = softplus(dt[i] + bias[i]) * (first + own_token < end);
      tile.steps[offset + i][own_token] = {length * LOG2_E, length * x[i]};
      tile.couplings[own_token][offset + i] = {b[i], c[i]};
    }
    __syncthreads();

    if (const int token = first - Tile::TOKENS + own_token;
        token >= span.first && token < end && first_channel + offset < channels) {
      const auto sums = load<4>(&tiles[side ^ 1].sums[own_token][offset]);
#pragma unroll
      for (int i = 0; i < 4; ++i) skipped[i] += sums[i];
      store(io.out[token] + moved, skipped);
    }
    if (first >= end) break;
    const int checkpoint = io.batch.checkpoint(lesser(first + Tile::TOKENS, end) - 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) skipped[i] = skip[i] * x[i];
    if (first + Tile::TOKENS < end) fetch(first + Tile::TOKENS);

    float sums[Tile::TOKENS / LANES];
#pragma unroll
    for (int round = 0; round < Tile::TOKENS / LANES; ++round) {
      float terms[LANES];
#pragma unroll
      for (int n = 0; n < LANES; ++n) {
        const int token = round * LANES + n;
        const auto step = load<2>(&tile.steps[row][token & ~1])[token & 1];
        const auto couplings = load<2>(&tile.couplings[token][2 * part]);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          state[i] = fmaf(state[i], fast_exp2(step.length * rates[i]), step.input * couplings[i].b);
        terms[n] = state[0] * couplings[0].c + state[1] * couplings[1].c;
      }
      sums[round] = sum_across_lanes<2>(terms);
    }
#pragma unroll
    for (int round = 0; round < Tile::TOKENS / LANES; ++round) tile.sums[round * LANES + part][row] = sums[round];
    if (checkpoint) save(checkpoint);
  }
  save(span.target);
}

}  // namespace bitlane
