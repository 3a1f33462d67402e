// The delta rule token by token, for decoding: the state is read once and written once.
//
// Columns of a state are independent. A block owns 32 of one span's head, a lane one of these, and a warp ROWS of their
// rows. With S the decayed state, the token writes u = strength (v - k S) and gives q S + (q . k) u, both linear in S.
// So each warp works out its share of them, and one sum over the warps is all that a token needs.
#include "gpu/layers/delta_rule.h"

namespace bitlane {

template <int SIZE, int ROWS>
__global__ void __launch_bounds__(SIZE / ROWS * WARP, 1)
    delta_recurrent(Heads<float> out, DeltaStates<SIZE> states, Heads<const float> q, Heads<const float> k,
                    Heads<const float> v, DeltaGates gates, Batch batch, int key_heads, float eps) {
  constexpr int WARPS = SIZE / ROWS;
  struct alignas(8) Share {
    float write, result;
  };
  __shared__ Share shares[2][WARPS][WARP];  // tokens alternate, so that each needs one barrier
  const int head = blockIdx.y, key_head = head % key_heads;
  const int warp = threadIdx.x / WARP, lane = lane_index(), column = blockIdx.x * WARP + lane;
  const int corner = warp * ROWS * SIZE + column;

  release_next_kernel();
  const Span span = batch.span(blockIdx.z);
  if (blockIdx.x == 0 && threadIdx.x == 0) prefetch_to_l2(gates.rate + head), prefetch_to_l2(gates.alpha_bias + head);
  // No other kernel of a program writes this state, so it need not wait.
  float state[ROWS];
  if (span.length)
#pragma unroll
    for (int row = 0; row < ROWS; ++row) state[row] = states.of(span.source, head)[corner + row * SIZE];
  wait_for_previous_kernel();
  if (!span.length) return;

  const auto save = [&](int slot) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) states.of(slot, head)[corner + row * SIZE] = state[row];
  };
#pragma unroll 1
  for (int token = span.first; token < span.first + span.length; ++token) {
    const int checkpoint = batch.checkpoint(token);
    const float *whole_key = k[token][key_head], *whole_query = q[token][key_head];
    const auto key = load<ROWS>(whole_key + warp * ROWS), query = load<ROWS>(whole_query + warp * ROWS);
    const float value = v[token][head][column];
    float k_k = 0, q_q = 0, q_k = 0;
#pragma unroll
    for (int i = 0; i < SIZE; i += WARP) {
      const float k_i = whole_key[i + lane], q_i = whole_query[i + lane];
      k_k += k_i * k_i, q_q += q_i * q_i, q_k += q_i * k_i;
    }
    const float strength = gates.strength(token, head), decay = fast_exp2(gates.log2_decay(token, head));

    float k_state = 0, q_state = 0;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) k_state += key[row] * state[row], q_state += query[row] * state[row];
    const float key_scale = unit_scale(warp_sum(k_k), eps);
    const float query_scale = unit_scale(warp_sum(q_q), eps) * fast_rsqrt(SIZE);
    const float write = key_scale * strength * (value * (1.0f / WARPS) - decay * key_scale * k_state);
    shares[token % 2][warp][lane] = {write, query_scale * (decay * q_state + warp_sum(q_k) * write)};
    __syncthreads();

    Share total = {};
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      const Share share = shares[token % 2][other][lane];
      total.write += share.write, total.result += share.result;
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) state[row] = decay * state[row] + key[row] * total.write;
    if (warp == 0) out[token][head][column] = total.result;
    if (checkpoint) save(checkpoint);
  }
  save(span.target);
}

}  // namespace bitlane
