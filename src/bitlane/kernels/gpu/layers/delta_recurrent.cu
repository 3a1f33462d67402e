// The delta rule token by token, for decoding: the state is read once and written once.
//
// Columns of a state are independent. A lane owns COLUMNS of one span's head, and a warp ROWS of their rows. With S the
// decayed state, a token writes u = strength (v - k S) and gives q S + (q . k) u, both linear in S. So each warp works
// out its share of them, and one sum over the warps is all that a token needs.
//
// Every multiply-add is spelt out, so that a column has the same bits for any COLUMNS.
#include "gpu/layers/delta_rule.h"

namespace bitlane {

// All that a token brings to a block. A warp stages one, so a run of them waits for memory only once.
template <int SIZE, int COLUMNS>
struct alignas(16) Token {
  float key[SIZE], query[SIZE];
  Pack<float, COLUMNS> value[WARP];
  float decay, gain, pull, query_scale, query_key;
  int checkpoint;

  BL_INLINE void stage(const float* own_key, const float* own_query, float strength, float own_decay, float eps) {
    float k_k = 0, q_q = 0, q_k = 0;
#pragma unroll
    for (int i = 0; i < SIZE; i += WARP) {
      const float k = own_key[i + lane_index()], q = own_query[i + lane_index()];
      key[i + lane_index()] = k, query[i + lane_index()] = q;
      k_k = fmaf(k, k, k_k), q_q = fmaf(q, q, q_q), q_k = fmaf(q, k, q_k);
    }
    const float key_scale = unit_scale(warp_sum(k_k), eps), own_query_scale = unit_scale(warp_sum(q_q), eps);
    q_k = warp_sum(q_k);
    if (lane_index() != 0) return;
    decay = own_decay, gain = key_scale * strength, pull = key_scale * own_decay;
    query_scale = own_query_scale * fast_rsqrt(SIZE), query_key = q_k;
  }
};

template <int SIZE, int ROWS, int COLUMNS, int RESIDENTS>
__global__ void __launch_bounds__(SIZE / ROWS * WARP, RESIDENTS)
    delta_recurrent(Heads<float> out, DeltaStates<SIZE> states, Heads<const float> q, Heads<const float> k,
                    Heads<const float> v, DeltaGates gates, Batch batch, int key_heads, float eps) {
  static_assert(SIZE % (WARP * COLUMNS) == 0 && ROWS % 4 == 0);
  constexpr int WARPS = SIZE / ROWS;
  using Columns = Pack<float, COLUMNS>;
  __shared__ Token<SIZE, COLUMNS> staged[WARPS];
  __shared__ Columns writes[2][WARPS][WARP], results[2][WARPS][WARP];  // tokens alternate, so each needs one barrier
  const int head = blockIdx.y, key_head = head % key_heads;
  const int warp = threadIdx.x / WARP, lane = lane_index(), column = (blockIdx.x * WARP + lane) * COLUMNS;
  const int corner = warp * ROWS * SIZE + column;

  // ---- The state. No other kernel of a program writes it, so it need not wait.
  release_next_kernel();
  const Span span = batch.span(blockIdx.z);
  if (blockIdx.x == 0 && threadIdx.x == 0) prefetch_to_l2(gates.rate + head), prefetch_to_l2(gates.alpha_bias + head);
  Columns state[ROWS];
  if (span.length)
#pragma unroll
    for (int row = 0; row < ROWS; ++row) state[row] = load<COLUMNS>(states.of(span.source, head) + corner + row * SIZE);
  wait_for_previous_kernel();
  if (!span.length) return;
  const auto save = [&](int slot) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) store(states.of(slot, head) + corner + row * SIZE, state[row]);
  };

#pragma unroll 1
  for (int done = 0; done < span.length; ++done) {
    // ---- The next run of tokens.
    if (done % WARPS == 0) {
      if (done) __syncthreads();
      if (const int row = span.first + done + warp; done + warp < span.length) {
        const Columns value = load<COLUMNS>(v[row][head] + column);
        const int checkpoint = batch.checkpoint(row);
        const float strength = gates.strength(row, head), decay = fast_exp2(gates.log2_decay(row, head));
        staged[warp].stage(k[row][key_head], q[row][key_head], strength, decay, eps);
        staged[warp].value[lane] = value;
        if (lane == 0) staged[warp].checkpoint = checkpoint;
      }
      __syncthreads();
    }

    // ---- This warp's shares.
    const auto& token = staged[done % WARPS];
    const auto key = load<ROWS>(token.key + warp * ROWS), query = load<ROWS>(token.query + warp * ROWS);
    Columns write = token.value[lane], result;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      float k_state = 0, q_state = 0;
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
        k_state = fmaf(key[row], state[row][c], k_state), q_state = fmaf(query[row], state[row][c], q_state);
      write[c] = token.gain * fmaf(-token.pull, k_state, write[c] * (1.0f / WARPS));
      result[c] = token.query_scale * fmaf(token.decay, q_state, token.query_key * write[c]);
    }
    writes[done % 2][warp][lane] = write, results[done % 2][warp][lane] = result;
    __syncthreads();

    // ---- Their sums.
    const auto total = [&](const Columns(&shares)[WARPS][WARP]) {
      Columns sum = {};
#pragma unroll
      for (int other = 0; other < WARPS; ++other) {
        const Columns share = shares[other][lane];
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) sum[c] += share[c];
      }
      return sum;
    };
    write = total(writes[done % 2]);
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) state[row][c] = fmaf(key[row], write[c], token.decay * state[row][c]);
    if (warp == done % WARPS) store(out[span.first + done][head] + column, total(results[done % 2]));
    if (token.checkpoint) save(token.checkpoint);
  }
  save(span.target);
}

}  // namespace bitlane
