// Scores as unsigned integers in the same order, so that one comparison ranks them.
#pragma once

#include "gpu/intrinsics.h"

namespace bitlane {

constexpr u32 SIGN_BIT = 0x80000000;

// Positive floats already order as their bits do, and negative ones the other way. NaN is greatest, -0 equals 0, and
// nothing maps to zero, which can therefore stand for no score.
BL_INLINE u32 ordered(float score) {
  const u32 bits = bit_cast<u32>(score);
  return score != score ? ~0u : score < 0 ? ~bits : bits | SIGN_BIT;
}

BL_INLINE float score_of(u32 ordered) { return bit_cast<float>(ordered & SIGN_BIT ? ordered ^ SIGN_BIT : ~ordered); }

}  // namespace bitlane
