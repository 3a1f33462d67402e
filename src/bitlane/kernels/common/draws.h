// The draws of ops/sample.py, and the choice among a row's best candidates.
#pragma once

#include "common/numbers.h"

namespace bitlane {

constexpr int MAX_CANDIDATES = 64, NOT_FINITE = -1;

struct Adjustment {
  i32 token;
  float penalty, bias;

  BL_INLINE void apply(float* logits) const {
    const float logit = logits[token];
    logits[token] = (logit > 0 ? logit / penalty : logit * penalty) + bias;
  }
};

struct Draw {
  i32 top_k;
  float top_p, lowest_gap, temperature, chance;
  i32 first_adjustment, adjustment_count, mask_start;  // the two places count words from the first draw

  BL_INLINE const Adjustment* adjustments(const Draw* first) const {
    return reinterpret_cast<const Adjustment*>(reinterpret_cast<const i32*>(first) + first_adjustment);
  }
  BL_INLINE const u32* mask(const Draw* first) const {
    return mask_start ? reinterpret_cast<const u32*>(first) + mask_start : nullptr;
  }

  // Which of `count` candidates, best first. For each, `gaps` has its logit less the best one, `shares` has e to that
  // power, and `weights` the same at the temperature.
  BL_INLINE int choose(const float* gaps, const float* shares, const float* weights, int count) const {
    float all_shares = 0, share = 0, total = 0;
    for (int i = 0; i < count; ++i) all_shares += shares[i];
    int kept = 0;
    do {
      share += shares[kept], total += weights[kept];
    } while (++kept < count && gaps[kept] >= lowest_gap && (top_p == 1 || share < top_p * all_shares));
    int chosen = 0;
    for (float sum = weights[0]; chosen + 1 < kept && sum < chance * total;) sum += weights[++chosen];
    return chosen;
  }
};

// Subtracting an infinity keeps a NaN, which must be noticed.
BL_INLINE float masked(float logit, const u32* mask, int token) {
  return mask[token / 32] >> token % 32 & 1 ? logit : logit - bit_cast<float>(0x7F800000);
}

BL_INLINE bool is_finite(float value) { return (bit_cast<u32>(value) & 0x7F800000) != 0x7F800000; }

}  // namespace bitlane
