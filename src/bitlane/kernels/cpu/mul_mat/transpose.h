// Turning LANES vectors over, between a lane for each row and a vector for each row.
#pragma once

#include "cpu/mul_mat/codec.h"

namespace bitlane {

// Each step interleaves vector i with vector i + LANES / 2, which rotates the bits of (vector, lane) by one.
BL_INLINE void transpose(Floats (&vectors)[LANES]) {
  BL_UNROLLED_FOR (int step = 1; step < LANES; step *= 2) {
    Floats next[LANES];
    BL_UNROLLED_FOR (int i = 0; i < LANES; ++i) {
      const Floats a = vectors[i / 2], b = vectors[i / 2 + LANES / 2];
      next[i] = from_lanes([&](int lane) BL_INLINE_LAMBDA { return (lane % 2 ? b : a)[i % 2 * LANES / 2 + lane / 2]; });
    }
    BL_UNROLLED_FOR (int i = 0; i < LANES; ++i) vectors[i] = next[i];
  }
}

}  // namespace bitlane
