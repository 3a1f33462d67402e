// Attention over some of the keys gives a part of the result.
#pragma once

#include "common/window.h"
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

// A row's keys are cut into at most `most` parts, of whole UNITs. Where depends only on the page that the row is in.
// Positions are local to the window.
template <int SIZE, int UNIT>
struct Parts {
  Part<SIZE>* of_queries;  // (most, rows, heads)
  alignas(8) u32 most;
  Window window;

  static BL_INLINE u32 page_end(int position) { return (position | (PAGE - 1)) + 1; }  // zero for padding
  BL_INLINE u32 keys_in_part(int position) const { return ceil_div(page_end(position), most * UNIT) * UNIT; }
};

}  // namespace bitlane
