// What the kernels of the gated delta rule share. For each token, with the state S of one head, keys x values:
//
//   S *= decay;  S += k (strength (v - k S))';  out = q S
#pragma once

#include "cpu/layers/norm.h"

namespace bitlane {

struct DeltaRule {
  Heads<float> out;
  float* states;
  Batch batch;
  Heads<const float> q, k, v;
  Rows<const float> alpha, beta;
  const float *rate, *alpha_bias;
  i64 key_heads, heads, key_size, value_size;
  float eps;

  Rows<float> state(i64 slot, i64 head) const {
    return {states + (slot * heads + head) * key_size * value_size, value_size};
  }

  // A token's key at unit length, and its query at its own scale.
  void normalize(float* key, float* query, i64 token, i64 key_head) const {
    scale(key, k[token][key_head], 1);
    scale(query, q[token][key_head], key_size);
  }

  float decay(i64 token, i64 head) const {
    return exp(rate[head] * softplus(splat(alpha[token][head] + alpha_bias[head])))[0];
  }

  float strength(i64 token, i64 head) const { return sigmoid(splat(beta[token][head]))[0]; }

 private:
  void scale(float* to, const float* x, float divisor_squared) const {
    const float factor = 1 / __builtin_sqrtf((sum_of_squares(x, key_size) + eps) * divisor_squared);
    for (i64 at = 0; at < key_size; at += LANES) store(to + at, load(x + at, key_size - at) * factor, key_size - at);
  }
};

}  // namespace bitlane
