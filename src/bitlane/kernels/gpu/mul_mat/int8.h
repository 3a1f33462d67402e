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

// Four lanes, LANE_STEP apart, share a scale. A NaN or an infinity among their values makes it one too.
template <int LANE_STEP>
BL_INLINE Quantized quantize(const Floats& values) {
  u32 largest = bit_cast<u32>(1e-30f);  // as integers, magnitudes keep their order and NaN is the greatest
#pragma unroll
  for (int i = 0; i < OCTET; ++i) largest = greater(largest, bit_cast<u32>(values[i]) & 0x7FFFFFFF);
  largest = greater(largest, shuffle_xor(largest, LANE_STEP));
  largest = greater(largest, shuffle_xor(largest, 2 * LANE_STEP));
  // With its last two bits clear, the scale times INTEGER_BIAS is exact.
  const float scale = bit_cast<float>(bit_cast<u32>(bit_cast<float>(largest) * (1.0f / 127)) & ~3u);
  const float inverse = fast_reciprocal(scale);
  const auto pair = [&](int i) {
    const auto rounded = [&](float value) { return bit_cast<u32>(fmaf(value, inverse, INTEGER_BIAS)); };
    return permute_bytes(rounded(values[i]), rounded(values[i + 1]), 0x40);
  };
  return {{permute_bytes(pair(0), pair(2), 0x5410), permute_bytes(pair(4), pair(6), 0x5410)}, scale};
}

// Eight tokens over a tile's width, in the order that tensor cores take them: by pairs of groups, then by lane.
struct TokenTile {
  static constexpr int TOKENS = 8;
  Pack<Octet, 2> levels[OCTETS / 2][TOKENS * PARTS];  // [group / 2][4 * token + part][group % 2]
  Pack<float, 4> scales[OCTETS / 2][TOKENS / 2];      // [group / 2][token / 2][2 * (group % 2) + token % 2]
};

}  // namespace bitlane
