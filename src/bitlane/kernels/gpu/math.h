// Reductions and activation functions that GPU kernels share.
#pragma once

#include "common/curves.h"
#include "gpu/intrinsics.h"

namespace bitlane {

constexpr float LOG2_E = 1.44269504f;

BL_INLINE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
BL_INLINE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }
BL_INLINE float silu(float x) { return x * sigmoid(x); }
BL_INLINE float curved(Curve curve, float x) { return x * sigmoid(steepened(curve, x)); }

BL_INLINE float softplus(float x) {
  // 1 + e would round a small e away, so its logarithm comes from the series.
  const float e = fast_exp(-fabsf(x)), series = e * (1 - e * (1.0f / 2 - e * (1.0f / 3 - e * (1.0f / 4))));
  return fmaxf(x, 0) + (e < 1.0f / 32 ? series : fast_log2(1 + e) * (1 / LOG2_E));
}

// The same angle, from -pi to pi. A turn is split into two floats, so that even a million radians lose no precision.
BL_INLINE float within_one_turn(float angle) {
  constexpr float TURN = 6.28318548f, TURN_EXCESS = 1.74845553e-7f;
  const float turns = rintf(angle * (1 / TURN));
  return fmaf(turns, TURN_EXCESS, fmaf(turns, -TURN, angle));
}

// Over each aligned run of LANES lanes; all of them get the result.
template <int LANES = WARP, class T>
BL_INLINE T warp_sum(T value) {
#pragma unroll
  for (int mask = LANES / 2; mask; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

template <int LANES = WARP>
BL_INLINE float warp_max(float value) {
#pragma unroll
  for (int mask = LANES / 2; mask; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

// Lane n of every warp gets warp n's `value`, or `absent` if the block has no such warp.
BL_INLINE float share_among_warps(float value, float absent) {
  __shared__ float of_warp[WARP];
  __syncthreads();  // an earlier call may still be reading
  if (lane_index() == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  return lane_index() < blockDim.x / WARP ? of_warp[lane_index()] : absent;
}

// Over a one-dimensional block of whole warps; every thread gets the result.
BL_INLINE float block_sum(float value) { return warp_sum(share_among_warps(warp_sum(value), 0)); }

BL_INLINE float block_max(float value) {
  value = warp_max(value);
  return warp_max(share_among_warps(value, value));
}

}  // namespace bitlane
