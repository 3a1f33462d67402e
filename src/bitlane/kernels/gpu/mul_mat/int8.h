// Activations as int8, with a float scale for every 32.
#pragma once

#include "gpu/mul_mat/operands.h"
#include "gpu/mul_mat/strip.h"

namespace bitlane {

// Floats near 1.5 * 2^23 are one apart, so the low bits of this plus a small integer are that integer.
constexpr float INTEGER_BIAS = 0x1.8p23f;

struct Quantized {
  Octet levels;
  float scale;
};

// Four lanes share a scale. A NaN or an infinity among their values makes it one too.
BL_INLINE Quantized quantize(const Floats& values) {
  float largest = 1e-30f;
#pragma unroll
  for (int i = 0; i < OCTET; ++i) largest = max_or_nan(largest, fabsf(values[i]));
  largest = max_or_nan(largest, shuffle_xor(largest, 1));
  largest = max_or_nan(largest, shuffle_xor(largest, 2));
  const float scale = largest * (1.0f / 127);
  const float inverse = fast_reciprocal(scale);
  const auto pair = [&](int i) {
    const auto rounded = [&](float value) { return bit_cast<u32>(fmaf(value, inverse, INTEGER_BIAS)); };
    return permute_bytes(rounded(values[i]), rounded(values[i + 1]), 0x40);
  };
  return {{permute_bytes(pair(0), pair(2), 0x5410), permute_bytes(pair(4), pair(6), 0x5410)}, scale};
}

// One token over a tile's width.
struct TokenStep {
  Octet levels[OCTETS][PARTS];
  Pack<float, OCTETS> scales;  // in the order of scale_place
  float squares;               // their sum, if the whole row is normalized

  // With its three bits reversed, so that every second or every fourth group is in one load.
  static BL_INLINE constexpr int scale_place(int group) { return group % 2 * 4 + group / 2 % 2 * 2 + group / 4; }

  static BL_INLINE int own_column(int step) { return step * TILE_WIDTH + lane_index() * OCTET; }

  // By a whole warp, from each lane's own eight of x.
  template <class Source>
  BL_INLINE void fill(const Source& activation, const Floats& x, int row, int step) {
    const int group = lane_index() / PARTS;
    float my_squares = 0;
    const Quantized mine = quantize(activation.activated(x, row, own_column(step), my_squares));
    levels[group][lane_index() % PARTS] = mine.levels;
    scales[scale_place(group)] = mine.scale;
    if (activation.normalizes_rows()) squares = warp_sum(my_squares);
  }
};

// A warp fills every STRIDE-th step from `first` on, and waits for L2 once for AHEAD of them. It calls `meanwhile` with
// its first loads under way.
template <int STRIDE, int AHEAD, class Source, class Meanwhile>
BL_INLINE void fill_steps(TokenStep* token, const Source& activation, int row, int first, int steps,
                          Meanwhile meanwhile) {
  if (AHEAD > 1 && activation.gate) __builtin_unreachable();  // its loads would not be ahead, so plans never ask
#pragma unroll 1
  for (int step = first; step < steps;) {
    Floats x[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      x[i] = activation.x.get_eight(row, TokenStep::own_column(step + i * STRIDE), activation.k);
    if (step == first) meanwhile();
#pragma unroll
    for (int i = 0; i < AHEAD && step < steps; ++i, step += STRIDE) token[step].fill(activation, x[i], row, step);
  }
}

}  // namespace bitlane
