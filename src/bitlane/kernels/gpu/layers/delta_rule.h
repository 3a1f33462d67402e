// What the recurrent and the chunked delta rule share.
#pragma once

#include "gpu/layers/operands.h"

namespace bitlane {

struct DeltaGates {
  Rows<const float> alpha, beta;
  const float *rate, *alpha_bias;

  BL_INLINE float log2_decay_of(float own_alpha, int head) const {
    return LOG2_E * rate[head] * softplus(own_alpha + alpha_bias[head]);
  }
  BL_INLINE float log2_decay(int token, int head) const { return log2_decay_of(alpha[token][head], head); }
  BL_INLINE float strength(int token, int head) const { return sigmoid(beta[token][head]); }
};

// A dense (slots, heads, SIZE, SIZE).
template <int SIZE>
struct DeltaStates {
  float* data;
  alignas(8) int heads;

  BL_INLINE float* of(int slot, int head) const { return data + (i64(slot) * heads + head) * (SIZE * SIZE); }
};

// What makes a vector of length one.
BL_INLINE float unit_scale(float squares, float eps) { return fast_rsqrt(squares + eps); }

}  // namespace bitlane
