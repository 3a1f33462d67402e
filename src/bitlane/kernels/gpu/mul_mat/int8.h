// Activations as int8, with a float scale for every 32.
//
// Several kernels run this code and must agree to the bit, so every fused multiply-add is spelled out.
#pragma once

#include "gpu/mul_mat/exact.h"
#include "gpu/mul_mat/operands.h"

namespace bitlane {

struct Quantized {
  Octet levels;
  float scale;
};

// Four lanes share a scale, whose mantissa is odd. A NaN or an infinity among their values makes it a NaN.
BL_INLINE Quantized quantize(const Floats& values) {
  float largest = 1e-30f;
#pragma unroll
  for (int i = 0; i < OCTET; ++i) largest = max_or_nan(largest, fabsf(values[i]));
  largest = max_or_nan(largest, shuffle_xor(largest, 1));
  largest = max_or_nan(largest, shuffle_xor(largest, 2));
  const float scale = largest * (1.0f / 127), inverse = fast_reciprocal(scale);
  const auto pair = [&](int i) {
    const auto rounded = [&](float value) { return bit_cast<u32>(fmaf(value, inverse, INTEGER_BIAS)); };
    return permute_bytes(rounded(values[i]), rounded(values[i + 1]), 0x40);
  };
  return {{permute_bytes(pair(0), pair(2), 0x5410), permute_bytes(pair(4), pair(6), 0x5410)},
          bit_cast<float>(bit_cast<u32>(scale) | 1)};
}

// Sums over one step of a token.
struct alignas(8) Measure {
  float scales, squares;
};

// A lane's share of the measures of each of COUNT tokens, from measure_of(token, step).
template <int COUNT, class MeasureOf>
BL_INLINE Pack<Measure, COUNT> sums_of_measures(int steps, MeasureOf measure_of) {
  constexpr int AT_ONCE = 3;
  Pack<Measure, COUNT> sums = {};
#pragma unroll 1
  for (int first = lane_index(); first < steps; first += AT_ONCE * WARP) {
#pragma unroll
    for (int i = 0; i < AT_ONCE * COUNT; ++i) {
      const int token = i % COUNT, step = first + i / COUNT * WARP;
      const Measure measure = step < steps ? measure_of(token, step) : Measure{};
      sums[token].scales += measure.scales, sums[token].squares += measure.squares;
    }
  }
  return sums;
}

template <class MeasureOf>
BL_INLINE Measure sum_of_measures(int steps, MeasureOf measure_of) {
  return sums_of_measures<1>(steps, [&](int, int step) { return measure_of(step); })[0];
}

// What a token's sums need of the whole of it.
struct alignas(8) Token {
  float range, factor;

  // By a whole warp, from each lane's share of its measures.
  static BL_INLINE Token of(const Norm& norm, Measure mine) {
    return {token_range(warp_sum(mine.scales)), norm.row_factor(warp_sum(mine.squares))};
  }

  BL_INLINE float result(int gains, float row_range, float residual) const {
    return fmaf(ExactSum::worth(gains, row_range, range), factor, residual);
  }
};

// One token over a tile's width. Each kernel has it in the order that takes it the fewest loads: for mat_vec every
// second or every fourth scale are neighbours, and for mat_batch (PAIRED) a part's octets of two neighbouring groups.
template <bool PAIRED = false>
struct TokenStep {
  Octet levels[OCTETS * PARTS];
  Pack<float, OCTETS> scales;
  Measure measure;

  static BL_INLINE constexpr int level_place(int group, int part) {
    return PAIRED ? group / 2 * 2 * PARTS + 2 * part + group % 2 : group * PARTS + part;
  }

  static BL_INLINE constexpr int scale_place(int group) {
    return PAIRED ? group : group % 2 * 4 + group / 2 % 2 * 2 + group / 4;
  }

  // By a whole warp, from each lane's own eight of x.
  template <class Source>
  BL_INLINE Measure fill(const Source& activation, const Floats& x, int row, int step) {
    const int group = lane_index() / PARTS;
    float squares = 0;
    const Quantized mine = quantize(activation.activated(x, row, own_column(step), squares));
    levels[level_place(group, lane_index() % PARTS)] = mine.levels;
    scales[scale_place(group)] = mine.scale;
    float all_scales = mine.scale;
#pragma unroll
    for (int mask = WARP / 2; mask >= PARTS; mask /= 2) all_scales += shuffle_xor(all_scales, mask);
    const Measure sums{all_scales, activation.normalizes_rows() ? warp_sum(squares) : 0};
    measure = sums;
    return sums;
  }

  static BL_INLINE int own_column(int step) { return step * TILE_WIDTH + lane_index() * OCTET; }
};
static_assert(sizeof(TokenStep<>) == 304, "the plans count on it");

}  // namespace bitlane
