// Normalizing one row.
#pragma once

#include "cpu/layers/views.h"

namespace bitlane {

inline float sum_of_squares(const float* x, i64 size) {
  constexpr int CHAINS = 4;  // independent sums hide the latency of an add
  Floats sums[CHAINS] = {};
  i64 at = 0;
  for (; at + CHAINS * LANES <= size; at += CHAINS * LANES)
    for (int chain = 0; chain < CHAINS; ++chain) sums[chain] += square(load(x + at + chain * LANES));
  for (; at < size; at += LANES) sums[0] += square(load(x + at, size - at));
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline void rms_normalize(float* out, const float* x, const float* weight, i64 size, float eps) {
  const float scale = 1 / __builtin_sqrtf(sum_of_squares(x, size) / size + eps);
  for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
    store(out + at, load(x + at, count) * scale * load(weight + at, count), count);
  });
}

}  // namespace bitlane
