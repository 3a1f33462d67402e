// Attention over some of the keys gives a part of the result. Parts are merged by their weights, in a fixed order.
#pragma once

#include "gpu/layers/tiles.h"

namespace bitlane {

// Scores are powers of two. These weigh nothing, and unlike infinities they can be subtracted from each other.
constexpr float NO_SCORE = -1e30f, MASKED = 2 * NO_SCORE;

// One query's average of float16 values, which therefore fits that type too.
template <int SIZE>
struct alignas(16) Part {
  f16 at[SIZE];
  float log_weight;
};

// Writes a warp's 16 parts: `results` are their tiles from column `first` on, STEP columns apart.
template <int STEP, int SIZE, int TILES>
BL_INLINE void write_parts(Part<SIZE>* parts, const Sums (&results)[TILES], int first, const float (&highest)[2],
                           const float (&totals)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Part<SIZE>& part = parts[Sums::row_of(2 * half)];
    // The highest score has weight one, so the bound acts only on a row that saw no key.
    const float total = fmaxf(totals[half], 0.5f), scale = fast_reciprocal(total);
    if (first == 0 && lane_index() % 4 == 0) part.log_weight = highest[half] + fast_log2(total);
#pragma unroll
    for (int side = 0; side < 2 * TILES; ++side) {
      const float* pair = results[side / 2].sides[side % 2] + 2 * half;
      if (const int column = first + side / 2 * STEP + side % 2 * 8; column < SIZE)
        store(part.at + Sums::column_of(0) + column, to_halves<2>({pair[0], pair[1]}, scale));
    }
  }
}

// Eight columns of the weighted average of `count` parts, which are loaded AT_ONCE.
template <int AT_ONCE>
struct Merged {
  Pack<float, 8> sums = {};
  float highest = NO_SCORE, total = 0;

  template <int SIZE>
  BL_INLINE Merged(const Part<SIZE>* parts, int count, int stride, int column) {
#pragma unroll 1
    for (; count > 0; count -= AT_ONCE, parts += AT_ONCE * stride) {
      Pack<u32, 4> pairs[AT_ONCE];
      float scores[AT_ONCE], raised = highest;
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        scores[n] = MASKED;
        if (n < count)
          pairs[n] = load<4>(reinterpret_cast<const u32*>(parts[n * stride].at + column)),
          scores[n] = parts[n * stride].log_weight;
      }
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) raised = fmaxf(raised, scores[n]);
      scale(fast_exp2(highest - raised));
      highest = raised;
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        if (n == count) break;
        const float weight = fast_exp2(scores[n] - highest);
        total += weight;
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i] += weight * unpack_pair<f16>(pairs[n][i / 2], i % 2);
      }
    }
  }

  BL_INLINE void scale(float factor) {
    total *= factor;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] *= factor;
  }
};

}  // namespace bitlane
