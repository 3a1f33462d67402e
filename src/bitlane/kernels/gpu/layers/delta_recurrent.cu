// The delta rule token by token, for decoding: the state is read once and written once.
//
// Columns of a state are independent. A block owns COLUMNS of one head, a cache line of each row, and a thread a patch
// of 4 x 4. With S the decayed state, the token's write is u = strength (v - k S) and its output q S + (q . k) u, so
// one reduction over the rows gives all that the token needs.
#include "gpu/layers/delta_rule.h"

namespace bitlane {

constexpr int COLUMNS = 32, PATCH = 4, PATCHES_ACROSS = COLUMNS / PATCH;

// Sums over rows of the state, with q and k not yet normalized.
enum { K_STATE, Q_STATE, DOTS, SUM_KINDS };
enum { K_K, Q_Q, Q_K };
using RowSums = Pack<Pack<float, PATCH>, SUM_KINDS>;

template <int SIZE>
__global__ void __launch_bounds__(SIZE / PATCH * PATCHES_ACROSS)
    delta_recurrent(Heads<float> out, Heads<float> state, Heads<const float> q, Heads<const float> k,
                    Heads<const float> v, DeltaGates gates, int tokens, int key_heads, float eps) {
  constexpr int WARPS = SIZE / PATCH * PATCHES_ACROSS / WARP;
  __shared__ RowSums of_warp[2][WARPS][PATCHES_ACROSS];  // tokens alternate, so that each needs one barrier
  const int head = blockIdx.y, key_head = head % key_heads, across = threadIdx.x % PATCHES_ACROSS;
  const int row = threadIdx.x / PATCHES_ACROSS * PATCH, column = blockIdx.x * COLUMNS + across * PATCH;

  release_next_kernel();
#pragma unroll
  for (int r = 0; r < PATCH; ++r) prefetch_to_l2(state[head][row + r] + column);
  prefetch_to_l2(gates.rate + head), prefetch_to_l2(gates.alpha_bias + head);
  wait_for_previous_kernel();

  Pack<float, PATCH> patch[PATCH];
#pragma unroll
  for (int r = 0; r < PATCH; ++r) patch[r] = load<PATCH>(state[head][row + r] + column);

#pragma unroll 1
  for (int token = 0; token < tokens; ++token) {
    const auto key = load<PATCH>(k[token][key_head] + row), query = load<PATCH>(q[token][key_head] + row);
    const auto value = load<PATCH>(v[token][head] + column);
    const float strength = gates.strength(token, head), decay = fast_exp2(gates.log2_decay(token, head));

    RowSums sums = {};
#pragma unroll
    for (int r = 0; r < PATCH; ++r) {
      sums[DOTS][K_K] += key[r] * key[r], sums[DOTS][Q_Q] += query[r] * query[r], sums[DOTS][Q_K] += query[r] * key[r];
#pragma unroll
      for (int c = 0; c < PATCH; ++c)
        sums[K_STATE][c] += key[r] * patch[r][c], sums[Q_STATE][c] += query[r] * patch[r][c];
    }
#pragma unroll
    for (int i = 0; i < SUM_KINDS * PATCH - 1; ++i)
#pragma unroll
      for (int mask = PATCHES_ACROSS; mask < WARP; mask *= 2)
        sums[i / PATCH][i % PATCH] += shuffle_xor(sums[i / PATCH][i % PATCH], mask);
    if (lane_index() < PATCHES_ACROSS) of_warp[token % 2][threadIdx.x / WARP][across] = sums;
    __syncthreads();
    sums = of_warp[token % 2][0][across];
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) {
      const RowSums more = of_warp[token % 2][warp][across];
#pragma unroll
      for (int i = 0; i < SUM_KINDS * PATCH - 1; ++i) sums[i / PATCH][i % PATCH] += more[i / PATCH][i % PATCH];
    }

    const float key_scale = unit_scale(sums[DOTS][K_K], eps);
    const float query_scale = unit_scale(sums[DOTS][Q_Q], eps) * fast_rsqrt(SIZE);
    Pack<float, PATCH> result;
#pragma unroll
    for (int c = 0; c < PATCH; ++c) {
      const float write = key_scale * strength * (value[c] - decay * key_scale * sums[K_STATE][c]);
      result[c] = query_scale * (decay * sums[Q_STATE][c] + sums[DOTS][Q_K] * write);
#pragma unroll
      for (int r = 0; r < PATCH; ++r) patch[r][c] = decay * patch[r][c] + key[r] * write;
    }
    if (row == 0) store(out[token][head] + column, result);
  }
#pragma unroll
  for (int r = 0; r < PATCH; ++r) store(state[head][row + r] + column, patch[r]);
}

}  // namespace bitlane
