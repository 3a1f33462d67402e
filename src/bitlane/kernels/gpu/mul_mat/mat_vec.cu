// One to sixteen tokens times packed weights, in one launch.
//
// A block owns a run of rows, for the tokens of one batch; with routing a batch is one pair. In the main loop
// every warp takes an equal share of the tiles (stream.h) for all the tokens (sums.h). Before and after it, a team of
// warps looks after each token. Shared memory holds the codebook, the rings, x, the rows' ranges, and their totals.
#include "gpu/layers/conv.h"
#include "gpu/mul_mat/known.h"
#include "gpu/mul_mat/stream.h"
#include "gpu/mul_mat/sums.h"

namespace bitlane {

template <class X>
struct MatVecOperands {
  i64 steps, tokens;  // of a batch
  i64 token_bytes;    // from one token's steps to the next's
  i64 most_rows;      // of a block, padded so that the totals of neighbouring tokens fall in different banks
  const StoredCodebook* codebook;
  const u8* quantized;  // without it, each block does the norm, the gate and the quantizing for itself
  Routing routing;
  Activation<AlignedRows<X> > activation;
  Products products;
};

// A warp loads AHEAD steps of x at once.
template <class F, int CUT, class X, int TOKENS, int COPIES, int WARPS, int EARLY, int LATE, int AHEAD, u32 HAS>
struct MatVec {
  static constexpr int THREADS = WARPS * WARP, TEAMS = TOKENS > 4 ? ceil_div(TOKENS, 8) * 8 : TOKENS,
                       TEAM_WARPS = WARPS / TEAMS;
  static_assert(TOKENS == 1 || (TOKENS % 2 == 0 && TOKENS <= 16), "tensor cores give a lane two tokens");
  static_assert(WARPS % TEAMS == 0 && TEAMS >= TOKENS, "every token has a team of its own");
  static_assert(AHEAD == 1 || TOKENS == 1, "with more tokens there are no registers to load ahead");
  using Book = Codebook<F, COPIES, THREADS>;
  using Weights = Stream<F, CUT, WARPS, EARLY, LATE>;
  using Operands = MatVecOperands<X>;
  static constexpr bool IS_ROUTED = HAS & has_routing;
  // Few enough that the small kernels around it can run beside it.
  static constexpr int REGISTERS = TOKENS > 8 ? 120 : Sums<F, TOKENS>::PASSES > 1 ? 112 : 80;

  const Operands& io;
  const u32 block, batch;

  const Book book{io.codebook};
  const Activation<AlignedRows<X> > activation = Known<HAS>::activation(io.activation);
  const Routing routing = Known<HAS>::routing(io.routing);
  const int steps = io.steps, tokens = TOKENS <= 2 ? TOKENS : io.tokens;
  const int token_bytes = io.token_bytes, most_rows = io.most_rows;
  const int first_pair = batch * tokens, first_x = routing.x_row(first_pair);
  u8* const x = dynamic_shared<u8>() + Book::BYTES + Weights::BYTES;
  float* const token_ranges = reinterpret_cast<float*>(x + tokens * token_bytes);
  float* const row_ranges = token_ranges + TEAMS;
  int* const totals = reinterpret_cast<int*>(row_ranges + most_rows);  // [token][row]
  Weights weights{Known<HAS>::place(io.products, block), steps, dynamic_shared<u8>() + Book::BYTES};

  const int my_token = u32(weights.warp) % TEAMS, member = u32(weights.warp) / TEAMS;
  const int my_x = first_x + my_token, my_steps = my_token < tokens ? steps : 0;
  const int my_rows = my_token < tokens ? weights.rows : 0, my_first_row = member * WARP + lane_index();
  const u8* stored_ranges;
  u8 first_range;
  Floats asked_x[AHEAD];

  BL_INLINE TokenStep<>* steps_of(int token) const {
    return reinterpret_cast<TokenStep<>*>(x + lesser<u32>(token, tokens - 1) * token_bytes);
  }

  BL_INLINE float residual(int row) const {
    const Rows residual = Known<HAS>::residual(io.products);
    return residual && row < my_rows ? residual.get(first_pair + my_token, weights.first_row + row) : 0;
  }

  // The blocks of a launch take the steps of x in turn, with a thread for each line.
  BL_INLINE void prefetch_x() const {
    constexpr int LINE = 128 / sizeof(float), LINES = TILE_WIDTH / LINE;
    if (threadIdx.x >= tokens * LINES) return;
#pragma unroll 1
    for (int step = block; step < steps; step += io.products.blocks())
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

  BL_INLINE void load_x(int step) {
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      asked_x[i] = activation.x.get_eight(my_x, TokenStep<>::own_column(step + i * TEAM_WARPS), activation.k);
  }

  BL_INLINE void ask_for_x() {
    if constexpr (HAS & has_quantized_x) {
#pragma unroll 1
      for (int at = 16 * threadIdx.x; at < tokens * token_bytes; at += 16 * THREADS)
        copy_async(x + at, io.quantized + u64(u32(first_x)) * u32(token_bytes) + u32(at));
      commit_copies();
    } else if (member < my_steps) {
      load_x(member);
    }
  }

  BL_INLINE void take_x() {
    if constexpr (HAS & has_quantized_x) return wait_for_copies<LATE>();
    if (member >= my_steps) return;
#pragma unroll 1
    for (int step = member;; load_x(step)) {
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        steps_of(my_token)[step].fill(activation, asked_x[i], my_x, step);
        if ((step += TEAM_WARPS) >= steps) return;
      }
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

  // The block's results for the team's token, as row 0.
  BL_INLINE Rows own_results() const {
    const Rows out = Known<HAS>::out(weights.product.out);
    const auto address = [](auto* first) { return reinterpret_cast<u8*>(first); };
    return {pinned(out.at(first_pair + my_token, weights.first_row, address)), 0, out.type};
  }

  template <class Conv>
  BL_INLINE auto channel(const Conv& conv, const Rows& results, int row) const {
    return conv.fetch(row < my_rows ? results.bytes + row * sizeof(float) : nullptr);
  }

  // What a lane's first row needs was asked for long ago.
  template <class Conv>
  BL_INLINE void write(const Rows& results, Token token, float added, const Conv& conv,
                       typename Conv::Channel own) const {
    if (my_first_row >= my_rows) return;
#pragma unroll 1
    for (int row = my_first_row;; added = residual(row), own = channel(conv, results, row)) {
      const float result = token.result(totals[my_token * most_rows + row], row_ranges[row], added);
      results.set(0, row, result);
      conv.finish(own, result);
      if ((row += TEAM_WARPS * WARP) >= my_rows) return;
    }
  }

  template <class Conv>
  BL_INLINE void run(bool follows, bool guesses, const Conv& conv, const Lookahead& next) {
    static_assert(TOKENS == 1 || (is_same<Conv, NoConv> && !(HAS & has_lookahead)));

    // While the previous kernel ends. Experts' ids that are older than it are worth a guess.
    if (!follows && !io.products.constant) wait_for_previous_kernel();
    const int guess = routing.expert(batch);
    guesses |= !IS_ROUTED;
    if (!(HAS & has_quantized_x)) prefetch_x();
    if (guesses) start_weights(guess);
    if (!(HAS & has_quantized_x)) activation.prefetch_norm();
    book.share();
    clear_totals();
    const u32 warp_of_grid = (blockIdx.y * gridDim.x + blockIdx.x) * WARPS + weights.warp;
    const Lookahead::Run upcoming = HAS & has_lookahead ? next.of_warp(warp_of_grid) : Lookahead::Run{};
    if (!follows) wait_for_previous_kernel();
    release_next_kernel();

    // While x is on its way.
    const int expert = routing.expert(batch);
    ask_for_x();
    const float added = residual(my_first_row);
    settle_weights(guesses && expert == guess, expert);
    const Rows results = own_results();
    const auto first_channel = channel(conv, results, my_first_row);

    take_x();
    Token token = share_ranges();
    if (!routing.knows(expert)) token.factor = not_a_number();
    multiply(token.range, upcoming);
    write(results, token, added, conv, first_channel);
  }
};

struct NoRider {
  static constexpr int REGISTERS = 0;
  struct Operands {
    i64 unused;
  };
};

// Main and Rider are kinds of MatVec. A rider is a small product, such as an adapter's or a shared expert's, which in a
// launch of its own would start late. The grid is (blocks, batches), or with a rider one row of those and then its own.
//
// A launch that `follows` another of the same node runs beside it. That one let it start only once the activation was
// there, so it need not wait until its end, and then only so that the next kernel can rely on both.
template <class Main, class Rider, class Conv>
__global__ void BL_REGISTERS(Main::THREADS, greater(Main::REGISTERS, Rider::REGISTERS))
    mat_vec(int follows, int guesses, const __grid_constant__ typename Main::Operands main,
            const __grid_constant__ typename Rider::Operands rider, const Conv conv, const Lookahead next) {
  if (follows) release_next_kernel();
  u32 block = blockIdx.x, batch = blockIdx.y;
  if constexpr (!is_same<Rider, NoRider>) {
    if (const u32 first_rider = gridDim.x - rider.products.blocks(); block >= first_rider)
      return Rider{rider, block - first_rider, 0}.run(follows, guesses, conv, next);
    batch = Main::IS_ROUTED ? quotient(block, main.products.blocks()) : 0, block -= batch * main.products.blocks();
  }
  Main{main, block, batch}.run(follows, guesses, conv, next);
  if (follows && blockIdx.x == 0) wait_for_previous_kernel();
}

}  // namespace bitlane
