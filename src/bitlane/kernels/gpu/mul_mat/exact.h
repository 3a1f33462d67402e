// Sums that come out the same in any order, so that every kernel and every split of k give a token the same bits.
//
// A row of weights and an int8 token each have a range, which is a power of two. Their product P is over twice any sum
// of the terms of their dot product. So a float that starts at 1.5 P stays between P and 2 P, where floats are evenly
// spaced, and adding a term to it rounds that term alone, whatever came before. Only a tie would look at the sum, and
// there are none: a token's scales have odd mantissas, so a term that ended in half a step would be over P / 2.
// What the float has gained is then an integer, and those add up exactly.
#pragma once

#include "gpu/mul_mat/strip.h"

namespace bitlane {

// The least power of two above a magnitude, or infinity for a NaN.
BL_INLINE float power_above(float magnitude) { return 2 * bit_cast<float>(bit_cast<u32>(magnitude) & 0x7F800000); }

// A row's range is above the sum of the magnitudes of any of its groups. It is stored as its exponent.
BL_INLINE u8 stored_range(float range) { return bit_cast<u32>(range) >> 23; }
BL_INLINE float row_range(u8 stored) { return bit_cast<float>(u32(stored) << 23); }

// From the sum of a token's scales. Its levels stop at 127, which leaves room for the roundings.
BL_INLINE float token_range(float scales) { return 2 * 128 * power_above(scales); }

struct ExactSum {
  float value;

  BL_INLINE void start(float row_range, float token_range) { value = row_range * (1.5f * token_range); }
  BL_INLINE void add(float product, float token_scale) { value = fmaf(product, token_scale, value); }
  // In units of P / 2^32: the mantissa, less the half that it started with.
  BL_INLINE int gain() const { return (bit_cast<u32>(value) << 9) + 0x80000000; }

  // What a total of gains is worth. It is zero where P underflows, and NaN where P is not finite.
  static BL_INLINE float worth(int gains, float row_range, float token_range) {
    const float range = row_range * token_range;
    return range < 0x1p-120f ? 0 : gains * 0x1p-32f * fmaf(range, 0, range);
  }
};

// A factor of at most 22 significant bits. It takes an integer that has had INTEGER_BIAS_BITS added, as tensor cores
// do for nothing, and converts and multiplies it in one instruction.
struct Factor {
  float value, correction;

  static BL_INLINE Factor of(float value) { return {value, -INTEGER_BIAS * value}; }
  BL_INLINE float times(int biased) const { return fmaf(bit_cast<float>(biased), value, correction); }
};

// The scale and the min of a group of weights; see Strip::scale for the arguments. Both are exact.
template <class F>
struct Group {
  Factor scale;
  float min;

  static BL_INLINE Group of(const Strip<F>& strip, int group, int next) {
    float min = 0;
    if constexpr (Strip<F>::HAS_MIN && Strip<F>::ONE_BLOCK)
      min = Factor::of(strip.min_unit()).times(strip.biased_min(group, next));
    else if constexpr (Strip<F>::HAS_MIN)
      min = strip.min(group, next);
    if constexpr (Strip<F>::ONE_BLOCK && F::SCALE_BITS > 0)
      return {Factor::of(Factor::of(strip.unit()).times(strip.biased_scale(group, next))), min};
    else
      return {Factor::of(strip.unit() * strip.scale(group, next)), min};
  }

  // The weights times a token's levels, from the dot product of the levels and the sum of the token's.
  template <bool BIASED = true>
  BL_INLINE float product(int dot, float token_sum) const {
    const float scaled = BIASED ? scale.times(dot) : scale.value * dot;
    return Strip<F>::HAS_MIN ? fmaf(min, token_sum, scaled) : scaled;
  }
};

}  // namespace bitlane
