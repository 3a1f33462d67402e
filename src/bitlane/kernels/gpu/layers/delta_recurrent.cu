// The delta rule token by token, for decoding: the state is read once and written once.
//
// Columns of a state are independent. A lane owns COLUMNS of one span's head, and a warp ROWS of their rows. With S the
// decayed state, a token writes u = strength (v - k S) and gives q S + (q . k) u, both linear in S. So each warp works
// out its share of them, and one sum over the warps is all that the next token has to wait for.
//
// Every multiply-add is spelt out, so that a column has the same bits for any COLUMNS.
#include "gpu/layers/delta_rule.h"

namespace bitlane {

template <int SIZE>
struct DeltaOperands {
  Heads<float> out;
  DeltaStates<SIZE> states;
  Heads<const float> q, k, v;
  DeltaGates gates;
  Batch batch;
  alignas(8) int key_heads;
  alignas(8) float eps;
};

// Tokens come in runs, and each has a warp that stages it and later sums its results.
template <int SIZE, int ROWS, int COLUMNS>
struct DeltaBlock {
  static_assert(SIZE % (WARP * COLUMNS) == 0 && ROWS % 4 == 0);
  static constexpr int WARPS = SIZE / ROWS, RUN = lesser(WARPS, 8), OWNED = SIZE / WARP;
  using Columns = Pack<float, COLUMNS>;
  using Shares = Columns[WARPS][WARP];

  // A lane's part of a token, as it comes from memory.
  struct Fetched {
    float key[OWNED], query[OWNED], alpha, beta;
    Columns value;
    int checkpoint;
  };

  struct alignas(16) Token {
    float key[SIZE], query[SIZE];
    Columns value[WARP];
    float decay, gain, pull, query_scale, query_key;
    int checkpoint;
  };

  struct Shared {
    Token staged[RUN];
    Shares writes[2];  // tokens alternate, so each needs one barrier
    Shares results[RUN];
  };

  const DeltaOperands<SIZE>& io;
  const Span span;
  const int strip;
  Shared& shared;

  const int head = blockIdx.y, warp = threadIdx.x / WARP, lane = lane_index(), column = (strip * WARP + lane) * COLUMNS;
  Columns state[ROWS];

  BL_INLINE float* row_in(int slot, int row) const {
    return io.states.of(slot, head) + (warp * ROWS * SIZE + column) + row * SIZE;
  }

  BL_INLINE void save(int slot) const {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) store(row_in(slot, row), state[row]);
  }

  BL_INLINE Fetched fetch(int token) const {
    const int row = span.first + token, key_head = head % io.key_heads;
    Fetched mine;
#pragma unroll
    for (int i = 0; i < OWNED; ++i)
      mine.key[i] = io.k[row][key_head][i * WARP + lane], mine.query[i] = io.q[row][key_head][i * WARP + lane];
    mine.alpha = io.gates.alpha[row][head], mine.beta = io.gates.beta[row][head];
    mine.value = load<COLUMNS>(io.v[row][head] + column), mine.checkpoint = io.batch.checkpoint(row);
    return mine;
  }

  // The first use of an operand is slow, even if it lies in L2.
  BL_INLINE void prefetch_first_token() const {
    if (threadIdx.x >= OWNED) return;
    const int row = span.first, key_head = head % io.key_heads;
    prefetch_to_l2(io.k[row][key_head] + lane * WARP), prefetch_to_l2(io.q[row][key_head] + lane * WARP);
    prefetch_to_l2(io.gates.alpha[row]), prefetch_to_l2(io.gates.beta[row]);
    prefetch_to_l2(io.v[row][head] + column), prefetch_to_l2(io.out[row][head] + column);
  }

  BL_INLINE void stage(const Fetched& mine) const {
    Token& token = shared.staged[warp];
    const float decay = fast_exp2(io.gates.log2_decay_of(mine.alpha, head));
    float k_k = 0, q_q = 0, q_k = 0;
#pragma unroll
    for (int i = 0; i < OWNED; ++i) {
      const float k = token.key[i * WARP + lane] = mine.key[i], q = token.query[i * WARP + lane] = mine.query[i];
      k_k = fmaf(k, k, k_k), q_q = fmaf(q, q, q_q), q_k = fmaf(q, k, q_k);
    }
    token.value[lane] = mine.value;
    const float key_scale = unit_scale(warp_sum(k_k), io.eps), query_scale = unit_scale(warp_sum(q_q), io.eps);
    q_k = warp_sum(q_k);
    if (lane != 0) return;
    token.decay = decay, token.gain = key_scale * sigmoid(mine.beta), token.pull = key_scale * decay;
    token.query_scale = query_scale * fast_rsqrt(SIZE), token.query_key = q_k, token.checkpoint = mine.checkpoint;
  }

  BL_INLINE Columns total(const Shares& shares) const {
    Columns sum = {};
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      const Columns share = shares[other][lane];
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) sum[c] += share[c];
    }
    return sum;
  }

  BL_INLINE void take(int place) {
    const Token& token = shared.staged[place];
    const auto key = load<ROWS>(token.key + warp * ROWS), query = load<ROWS>(token.query + warp * ROWS);
    const float decay = token.decay;
    const int checkpoint = token.checkpoint;
    Columns write = token.value[lane], result;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      float k_state = 0, q_state = 0;
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
        k_state = fmaf(key[row], state[row][c], k_state), q_state = fmaf(query[row], state[row][c], q_state);
      write[c] = token.gain * fmaf(-token.pull, k_state, write[c] * (1.0f / WARPS));
      result[c] = token.query_scale * fmaf(decay, q_state, token.query_key * write[c]);
    }
    shared.writes[place % 2][warp][lane] = write, shared.results[place][warp][lane] = result;
    __syncthreads();

    write = total(shared.writes[place % 2]);
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) state[row][c] = fmaf(key[row], write[c], decay * state[row][c]);
    if (checkpoint) save(checkpoint);
  }

  BL_INLINE void run() {
    if (!span.length) return blockIdx.z ? void() : wait_for_previous_kernel();

    // No other kernel of a program writes the state, so it need not wait.
    if (strip == 0 && threadIdx.x == 0)
      prefetch_to_l2(io.gates.rate + head), prefetch_to_l2(io.gates.alpha_bias + head);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) state[row] = load<COLUMNS>(row_in(span.source, row));
    prefetch_first_token();
    wait_for_previous_kernel();

    constexpr bool AHEAD = COLUMNS == 1;  // with more, no registers are left for the next run
    Fetched mine;
#pragma unroll 1
    for (int done = 0; done < span.length; done += RUN) {
      const int count = lesser(RUN, span.length - done);
      if (warp < count && !(AHEAD && done)) mine = fetch(done + warp);
      if (warp < count) stage(mine);
      if (AHEAD && warp < lesser(RUN, span.length - done - RUN)) mine = fetch(done + RUN + warp);
      __syncthreads();
#pragma unroll 1
      for (int place = 0; place < count; ++place) take(place);
      if (warp < count) store(io.out[span.first + done + warp][head] + column, total(shared.results[warp]));
    }
    save(span.target);
  }
};

// The grid is (strips of columns, heads, spans). Where half the spans are unused, as in a round of drafts, the others
// are probably long, and twice as many blocks take them.
template <int SIZE, int ROWS, int COLUMNS, int RESIDENTS>
__global__ void __launch_bounds__(SIZE / ROWS * WARP, RESIDENTS)
    delta_recurrent(const __grid_constant__ DeltaOperands<SIZE> io) {
  using Narrow = DeltaBlock<SIZE, ROWS, 1>;
  using Usual = DeltaBlock<SIZE, ROWS, COLUMNS>;
  __shared__ union {
    typename Narrow::Shared narrow;
    typename Usual::Shared usual;
  } shared;
  release_next_kernel();
  const Span span = io.batch.span(blockIdx.z);
  if (COLUMNS == 2 && !io.batch.span(io.batch.spans / 2).length)
    Narrow{io, io.batch.span(blockIdx.z / 2), int(2 * blockIdx.x + blockIdx.z % 2), shared.narrow}.run();
  else
    Usual{io, span, int(blockIdx.x), shared.usual}.run();
}

}  // namespace bitlane
