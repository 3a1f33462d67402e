// Attention over some of the keys gives a part of the result.
#pragma once

#include "gpu/layers/operands.h"

namespace bitlane {

// Scores are powers of two. These weigh nothing, and unlike infinities they can be subtracted from each other.
constexpr float NO_SCORE = -1e30f, MASKED = 2 * NO_SCORE;

// One query's average of float16 values, which therefore fits that type too, and the logarithm of its keys' weight.
template <int SIZE>
struct alignas(16) Part {
  u32 pairs[SIZE / 2];
  float log_weight;
};

template <int SIZE>
struct Parts {
  Part<SIZE>* of_splits;  // (splits, tokens, heads)
  int* count;             // of the splits that had work
};

}  // namespace bitlane
