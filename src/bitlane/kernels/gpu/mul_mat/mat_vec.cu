// One to sixteen tokens times packed weights, in one launch.
//
// A block owns a run of rows, for the tokens of batch blockIdx.y; with routing a batch is one pair. In the main loop
// every warp takes an equal share of the tiles (stream.h) for all the tokens (sums.h). Before and after it, a team of
// warps looks after each token. Shared memory holds the codebook, the rings, x, the rows' ranges, and their totals.
#include "gpu/layers/conv.h"
#include "gpu/mul_mat/stream.h"
#include "gpu/mul_mat/sums.h"

namespace bitlane {

struct MatVecShape {
  i64 steps, tokens;  // of a batch
  i64 token_bytes;    // from one token's steps to the next's
  i64 most_rows;      // of a block, padded so that the totals of neighbouring tokens fall in different banks
};

// A warp loads AHEAD steps of x at once.
template <class F, int CUT, class X, int TOKENS, int COPIES, int WARPS, int EARLY, int LATE, int AHEAD>
struct MatVec {
  static constexpr int THREADS = WARPS * WARP, TEAMS = TOKENS > 4 ? ceil_div(TOKENS, 8) * 8 : TOKENS,
                       TEAM_WARPS = WARPS / TEAMS;
  static_assert(TOKENS == 1 || (TOKENS % 2 == 0 && TOKENS <= 16), "tensor cores give a lane two tokens");
  static_assert(WARPS % TEAMS == 0 && TEAMS >= TOKENS, "every token has a team of its own");
  static_assert(AHEAD == 1 || TOKENS == 1, "with more tokens there are no registers to load ahead");
  using Book = Codebook<F, COPIES, THREADS>;
  using Weights = Stream<F, CUT, WARPS, EARLY, LATE>;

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
  const u8* stored_ranges;
  u8 first_range;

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

  BL_INLINE u8 range_of(int row) const { return stored_ranges[lesser<u32>(row, weights.rows - 1)]; }

  BL_INLINE void start_weights(int expert) {
    const int known = routing.known_or_first(expert), line = 128 * threadIdx.x;
    stored_ranges = weights.product.ranges(routing.experts, known) + weights.first_row;
    first_range = range_of(threadIdx.x);
    if (THREADS + line < weights.rows) prefetch_to_l2(stored_ranges + THREADS + line);
    weights.start(known);
  }

  // Starts again unless the expert was guessed, and fills the late places of the ring.
  BL_INLINE void settle_weights(bool was_guessed, int expert) {
    if (!was_guessed) wait_for_copies<0>(), sync_warp(), start_weights(expert);
    weights.top_up();
  }

  BL_INLINE void clear_totals() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < tokens * most_rows; i += THREADS) totals[i] = 0;
  }

  // Either way to get x calls `meanwhile` once its own first loads are under way.
  template <class Meanwhile>
  BL_INLINE void copy_x(const u8* quantized, Meanwhile meanwhile) {
    for (int at = 16 * threadIdx.x; at < tokens * token_bytes; at += 16 * THREADS)
      copy_async(x + at, quantized + first_x * token_bytes + at);
    commit_copies();
    meanwhile();
    wait_for_copies<LATE>();
  }

  template <class Meanwhile>
  BL_INLINE void quantize_x(Meanwhile meanwhile) {
    if (my_token >= tokens || member >= steps) return meanwhile();
    Activation<AlignedRows<X> > activation = this->activation;
    if (AHEAD > 1) activation.gate = {};  // its loads would not be ahead, so plans never ask, and its code can go
    const int row = first_x + my_token;
#pragma unroll 1
    for (int step = member; step < steps;) {
      Floats values[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i)
        values[i] = activation.x.get_eight(row, TokenStep<>::own_column(step + i * TEAM_WARPS), activation.k);
      if (step == member) meanwhile();
#pragma unroll
      for (int i = 0; i < AHEAD && step < steps; ++i, step += TEAM_WARPS)
        steps_of(my_token)[step].fill(activation, values[i], row, step);
    }
  }

  // Returns the team's token.
  BL_INLINE Token share_ranges() const {
    if (threadIdx.x < most_rows) row_ranges[threadIdx.x] = row_range(first_range);
#pragma unroll 1
    for (int row = threadIdx.x + THREADS; row < most_rows; row += THREADS) row_ranges[row] = row_range(range_of(row));
    __syncthreads();
    const Token token =
        Token::of(activation, sum_of_measures(steps, [&](int step) { return steps_of(my_token)[step].measure; }));
    if constexpr (TOKENS > 1) {
      if (member == 0) token_ranges[my_token] = token.range;
      __syncthreads();
    }
    return token;
  }

  BL_INLINE void multiply(float my_range, Lookahead::Run upcoming) {
    Sums<F, TOKENS> sums;
    const auto token_range = [&](int token) { return TOKENS == 1 ? my_range : token_ranges[token]; };
    const auto start = [&](int band) { sums.start(row_ranges[band * TILE_ROWS + sums.row], token_range); };
    const auto add = [&](const Strip<F>& strip, int step) {
      sums.add(strip, [&](int token) -> const TokenStep<>& { return steps_of(token)[step]; }, book);
    };
    if (weights.left <= Weights::DEPTH) upcoming.fetch();  // or it would delay the warp's own tiles
    weights.run(sums.row, sums.part, start, add, [&](int band) {
      sums.flush([&](int token, int gain) {
        if (token < tokens) atomic_add(&totals[token * most_rows + band * TILE_ROWS + sums.row], gain);
      });
    });
    __syncthreads();
  }

  template <class Conv>
  BL_INLINE auto channel(const Conv& conv, int row) const {
    return conv.fetch(row < my_rows ? weights.product.out.bytes + (weights.first_row + row) * sizeof(float) : nullptr);
  }

  // What a lane's first row needs was asked for long ago.
  template <class Conv>
  BL_INLINE void write(Token token, float added, const Conv& conv, typename Conv::Channel own) const {
#pragma unroll 1
    for (int row = my_first_row; row < my_rows; added = residual(row += TEAM_WARPS * WARP), own = channel(conv, row)) {
      const float result = token.result(totals[my_token * most_rows + row], row_ranges[row], added);
      weights.product.out.set(first_pair + my_token, weights.first_row + row, result);
      conv.finish(own, result);
    }
  }

  template <class Conv>
  BL_INLINE void run(bool follows, bool guesses, const u8* quantized, const Conv& conv, const Lookahead& next) {
    static_assert(TOKENS == 1 || is_same<Conv, NoConv>);

    // While the previous kernel ends. Experts' ids that are older than it are worth a guess.
    if (!follows && !products.constant) wait_for_previous_kernel();
    const int guess = routing.expert(blockIdx.y);
    if (!quantized) prefetch_x();
    if (guesses) start_weights(guess);
    if (!quantized) activation.prefetch_norm();
    book.share();
    clear_totals();
    const u32 warp_of_grid = (blockIdx.y * gridDim.x + blockIdx.x) * WARPS + weights.warp;
    const Lookahead::Run upcoming = TOKENS == 1 ? next.of_warp(warp_of_grid) : Lookahead::Run{};
    if (!follows) wait_for_previous_kernel();
    release_next_kernel();

    // Once x is there.
    const int expert = routing.expert(blockIdx.y);
    const float added = residual(my_first_row);
    const auto settle = [&] { settle_weights(guesses && expert == guess, expert); };
    quantized ? copy_x(quantized, settle) : quantize_x(settle);
    Token token = share_ranges();
    if (!routing.knows(expert)) token.factor = not_a_number();
    const auto first_channel = channel(conv, my_first_row);

    multiply(token.range, upcoming);
    write(token, added, conv, first_channel);
  }
};

// Small matrices of Q8_0, such as an adapter's, take the last blocks of another type's launch. One of their own would
// start late.
template <int CUT, int EARLY>
struct Riders {
  template <class X, int WARPS, int AHEAD>
  using Block = MatVec<Q8_0, CUT, X, 1, 1, WARPS, EARLY, 0, AHEAD>;
  Products products;
};

struct NoRiders {
  i64 unused;
};

// Few enough that the small kernels around it can run beside it.
template <int TOKENS, int PASSES, class Riders>
constexpr int registers_for = TOKENS > 8                  ? 120
                              : PASSES > 1                ? 112
                              : is_same<Riders, NoRiders> ? 80
                                                          : 96;

// Unless it is given `quantized`, each block does the norm, the gate and the quantizing for itself.
//
// A launch that `follows` another of the same node runs beside it. That one let it start only once the activation was
// there, so it need not wait until its end, and then only so that the next kernel can rely on both.
template <class F, int CUT, class X, int TOKENS, int COPIES, int WARPS, int EARLY, int LATE, int AHEAD, class Conv,
          class Riders>
__global__ void BL_REGISTERS(WARPS* WARP, registers_for<TOKENS, Sums<F, TOKENS>::PASSES, Riders>)
    mat_vec(int follows, const MatVecShape shape, const StoredCodebook* codebook, const Routing routing,
            const __grid_constant__ Products products, const __grid_constant__ Riders riders,
            const Activation<AlignedRows<X> > activation, const u8* quantized, const Conv conv, int guesses,
            const Lookahead next) {
  if (follows) release_next_kernel();
  if constexpr (!is_same<Riders, NoRiders>) {
    if (blockIdx.x >= riders.products.first_blocks[0])
      return typename Riders::template Block<X, WARPS, AHEAD>{riders.products, activation, routing, shape, nullptr}.run(
          follows, guesses, quantized, conv, next);
  }
  using Block = MatVec<F, CUT, X, TOKENS, COPIES, WARPS, EARLY, LATE, AHEAD>;
  Block{products, activation, routing, shape, codebook}.run(follows, guesses, quantized, conv, next);
  if (follows && blockIdx.x == 0) wait_for_previous_kernel();
}

}  // namespace bitlane
