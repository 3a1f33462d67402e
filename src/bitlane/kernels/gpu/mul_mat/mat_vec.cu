// One to eight tokens times packed weights, in one launch.
//
// A block owns a run of rows, for the tokens of batch blockIdx.y; with routing a batch is one pair. In the main loop
// every warp takes an equal share of the tiles (stream.h) for all the tokens (sums.h). Before and after it, a team of
// warps looks after each token. Shared memory holds the codebook, the rings, x, the rows' ranges, and their totals.
#include "gpu/mul_mat/stream.h"
#include "gpu/mul_mat/sums.h"

namespace bitlane {

struct MatVecShape {
  i64 steps, tokens;  // of a batch
  i64 token_bytes;    // from one token's steps to the next's
  i64 most_rows;      // of a block, padded so that the totals of neighbouring tokens fall in different banks
};

// A warp loads AHEAD steps of x at once.
template <class F, class X, int TOKENS, int COPIES, int WARPS, int EARLY, int LATE, int AHEAD>
struct MatVec {
  static constexpr int THREADS = WARPS * WARP,
                       TEAMS = TOKENS > 8   ? 16
                               : TOKENS > 4 ? 8
                                            : TOKENS,
                       TEAM_WARPS = WARPS / TEAMS;
  static_assert(TOKENS == 1 || (TOKENS % 2 == 0 && TOKENS <= 16), "tensor cores give a lane two tokens");
  static_assert(WARPS % TEAMS == 0 && TEAMS >= TOKENS, "every token has a team of its own");
  static_assert(AHEAD == 1 || TOKENS == 1, "with more tokens there are no registers to load ahead");
  static_assert(THREADS >= MOST_BANDS * TILE_ROWS, "a thread fetches the range of one row");
  using Book = Codebook<F, COPIES, THREADS>;
  using Weights = Stream<F, WARPS, EARLY, LATE>;

  const Products& products;
  const Activation<AlignedRows<X> >& activation;
  const Routing& routing;
  const MatVecShape& shape;
  const Book book;

  const int steps = shape.steps, tokens = TOKENS <= 2 ? TOKENS : shape.tokens;
  const int token_bytes = shape.token_bytes, most_rows = shape.most_rows;
  const int first_pair = blockIdx.y * tokens, first_x = routing.x_row(first_pair);
  u8* const x = dynamic_shared<u8>() + Book::BYTES + Weights::BYTES;
  float* const token_ranges = reinterpret_cast<float*>(x + tokens * token_bytes);
  float* const row_ranges = token_ranges + TEAMS;
  int* const totals = reinterpret_cast<int*>(row_ranges + most_rows);  // [token][row]
  Weights weights{products.of_this_block(), steps, dynamic_shared<u8>() + Book::BYTES};

  const int my_token = u32(weights.warp) % TEAMS, member = u32(weights.warp) / TEAMS;
  const int my_rows = my_token < tokens ? weights.rows : 0, my_first_row = member * WARP + lane_index();
  u8 fetched_range;

  BL_INLINE TokenStep<>* steps_of(int token) const {
    return reinterpret_cast<TokenStep<>*>(x + lesser<u32>(token, tokens - 1) * token_bytes);
  }

  BL_INLINE float residual(int row) const {
    const bool exists = products.residual && row < my_rows;
    return exists ? products.residual.get(first_pair + my_token, weights.first_row + row) : 0;
  }

  // The blocks of a launch take the steps of x in turn, with a thread for each line.
  BL_INLINE void prefetch_x() const {
    constexpr int LINE = 128 / sizeof(float), LINES = TILE_WIDTH / LINE;
    if (threadIdx.x >= tokens * LINES) return;
#pragma unroll 1
    for (int step = blockIdx.x; step < steps; step += gridDim.x)
      activation.prefetch(first_x + threadIdx.x / LINES, step * TILE_WIDTH + threadIdx.x % LINES * LINE);
  }

  BL_INLINE void start_weights(int expert) {
    const int known = routing.known_or_first(expert), row = lesser<u32>(threadIdx.x, weights.rows - 1);
    fetched_range = weights.product.ranges(routing.experts, known)[weights.first_row + row];
    weights.start(known);
  }

  BL_INLINE void restart_weights(int expert) {
    wait_for_copies<0>();
    sync_warp();
    start_weights(expert);
    weights.top_up();
  }

  BL_INLINE void clear_totals() const {
#pragma unroll
    for (int token = 0; token < TOKENS; ++token)
      if (token < tokens && threadIdx.x < most_rows) totals[token * most_rows + threadIdx.x] = 0;
  }

  // Either way to get x fills the late places of the ring once its own first loads are under way.
  BL_INLINE void copy_x(const u8* quantized) {
    for (int at = 16 * threadIdx.x; at < tokens * token_bytes; at += 16 * THREADS)
      copy_async(x + at, quantized + first_x * token_bytes + at);
    commit_copies();
    weights.top_up();
    wait_for_copies<LATE>();
  }

  BL_INLINE void quantize_x() {
    if (my_token >= tokens || member >= steps) return weights.top_up();
    Activation<AlignedRows<X> > activation = this->activation;
    if (AHEAD > 1) activation.gate = {};  // its loads would not be ahead, so plans never ask, and its code can go
    const int row = first_x + my_token;
#pragma unroll 1
    for (int step = member; step < steps;) {
      Floats values[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i)
        values[i] = activation.x.get_eight(row, TokenStep<>::own_column(step + i * TEAM_WARPS), activation.k);
      if (step == member) weights.top_up();
#pragma unroll
      for (int i = 0; i < AHEAD && step < steps; ++i, step += TEAM_WARPS)
        steps_of(my_token)[step].fill(activation, values[i], row, step);
    }
  }

  // Returns the team's token.
  BL_INLINE Token share_ranges() const {
    if (threadIdx.x < most_rows) row_ranges[threadIdx.x] = row_range(fetched_range);
    __syncthreads();
    const Token token =
        Token::of(activation, sum_of_measures(steps, [&](int step) { return steps_of(my_token)[step].measure; }));
    if constexpr (TOKENS > 1) {
      if (member == 0) token_ranges[my_token] = token.range;
      __syncthreads();
    }
    return token;
  }

  BL_INLINE void multiply(float my_range) {
    Sums<F, TOKENS> sums;
    const auto range_of = [&](int token) { return TOKENS == 1 ? my_range : token_ranges[token]; };
    const auto start = [&](int band) { sums.start(row_ranges[band * TILE_ROWS + sums.row], range_of); };
    const auto add = [&](const Strip<F>& strip, int step) {
      sums.add(strip, [&](int token) -> const TokenStep<>& { return steps_of(token)[step]; }, book);
    };
    weights.run(sums.row, sums.part, start, add, [&](int band) {
      sums.flush([&](int token, int gain) {
        if (token < tokens) atomic_add(&totals[token * most_rows + band * TILE_ROWS + sums.row], gain);
      });
    });
    __syncthreads();
  }

  // The residual of a lane's first row was asked for long ago.
  BL_INLINE void write(Token token, float added) const {
#pragma unroll 1
    for (int row = my_first_row; row < my_rows; added = residual(row += TEAM_WARPS * WARP))
      weights.product.out.set(first_pair + my_token, weights.first_row + row,
                              token.result(totals[my_token * most_rows + row], row_ranges[row], added));
  }
};

// Unless it is given `quantized`, each block does the norm, the gate and the quantizing for itself.
//
// A launch that `follows` another of the same node runs beside it. That one let it start only once the activation was
// there, so it need not wait until its end, and then only so that the next kernel can rely on both.
template <class F, class X, int TOKENS, int COPIES, int WARPS, int EARLY, int LATE, int AHEAD>
__global__ void BL_REGISTERS(WARPS* WARP, TOKENS > 8                    ? 120
                                          : Sums<F, TOKENS>::PASSES > 1 ? 112
                                                                        : 80)
    mat_vec(int follows, const MatVecShape shape, const StoredCodebook* codebook, const Routing routing,
            const __grid_constant__ Products products, const Activation<AlignedRows<X> > activation,
            const u8* quantized) {
  if (follows) release_next_kernel();
  MatVec<F, X, TOKENS, COPIES, WARPS, EARLY, LATE, AHEAD> block{products, activation, routing, shape, codebook};

  // While the previous kernel ends.
  if (!follows && !(products.constant && routing.can_guess())) wait_for_previous_kernel();
  const int guess = routing.expert(blockIdx.y);
  if (!quantized) block.prefetch_x();
  block.start_weights(guess);
  if (!quantized) activation.prefetch_norm();
  block.book.share();
  block.clear_totals();
  if (!follows) wait_for_previous_kernel();
  release_next_kernel();

  // Once x is there.
  const int expert = routing.expert(blockIdx.y);
  const float residual = block.residual(block.my_first_row);
  quantized ? block.copy_x(quantized) : block.quantize_x();
  if (expert != guess) block.restart_weights(expert);
  Token token = block.share_ranges();
  if (!routing.knows(expert)) token.factor = not_a_number();

  block.multiply(token.range);
  block.write(token, residual);
  if (follows && blockIdx.x == 0) wait_for_previous_kernel();
}

}  // namespace bitlane
