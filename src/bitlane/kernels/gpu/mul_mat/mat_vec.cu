// One to eight tokens times packed weights, in one launch: stream.h brings the weights, and sums.h multiplies them.
#include "gpu/mul_mat/stream.h"
#include "gpu/mul_mat/sums.h"

namespace bitlane {

// By a whole warp.
template <class Source>
BL_INLINE float row_factor(const Source& activation, const TokenStep* token, int steps) {
  if (!activation.normalizes_rows()) return 1;
  float squares = 0;
#pragma unroll 1
  for (int step = lane_index(); step < steps; step += WARP) squares += token[step].squares;
  return activation.row_factor(warp_sum(squares));
}

// The blocks of a launch take the steps of x in turn, with a thread for each line.
template <class Source>
BL_INLINE void prefetch_share(const Source& activation, int first_row, int tokens, int steps) {
  constexpr int LINE = 128 / sizeof(float), LINES = TILE_WIDTH / LINE;
  if (threadIdx.x >= tokens * LINES) return;
#pragma unroll 1
  for (int step = blockIdx.x; step < steps; step += gridDim.x)
    activation.prefetch(first_row + threadIdx.x / LINES, step * TILE_WIDTH + threadIdx.x % LINES * LINE);
}

// Unless it is given `quantized`, each block does the norm, the gate and the quantizing for itself.
// With routing there is one token, and blockIdx.y is its pair.
//
// A launch that `follows` another of the same node runs beside it. That one let it start only once the activation was
// there, so it need not wait until its end, and then only so that the next kernel can rely on both.
template <class F, class X, int TOKENS, int COPIES, int WARPS, int EARLY, int LATE, int AHEAD>
__global__ void BL_REGISTERS(WARPS* WARP, Sums<F, TOKENS>::PASSES > 1 ? 112 : 80)
    mat_vec(int follows, int steps, const StoredCodebook* codebook, const Routing routing,
            const __grid_constant__ Products products, const Activation<AlignedRows<X> > activation,
            const u8* quantized, int given_tokens, int token_bytes, int slots) {
  if (follows) release_next_kernel();
  const Codebook<F, COPIES, WARPS * WARP> book(codebook);
  using Weights = Stream<F, WARPS, EARLY, LATE>;
  const int tokens = TOKENS <= 2 ? TOKENS : given_tokens, first_x = routing.x_row(blockIdx.y);
  u8* rings = dynamic_shared<u8>() + book.BYTES;
  u8* x = rings + Weights::BYTES;
  float* partial_sums = reinterpret_cast<float*>(x + tokens * token_bytes);  // [token][slot of the stream][row]
  const auto steps_of = [&](int token) {
    return reinterpret_cast<TokenStep*>(x + lesser<u32>(token, tokens - 1) * token_bytes);
  };
  const Products::Place place = products.of_this_block();
  const Product& product = place.product;

  if (!follows && !(products.constant && routing.can_guess())) wait_for_previous_kernel();
  const int guess = routing.expert(blockIdx.y);
  Weights weights(place, steps, rings);
  if (!quantized) prefetch_share(activation, first_x, tokens, steps);
  weights.start(routing.known_or_first(guess));
  if (!quantized) activation.prefetch_norm();
  book.share();
  if (!follows) wait_for_previous_kernel();
  release_next_kernel();
  const int expert = routing.expert(blockIdx.y);

  // Outside the main loop, a team of warps looks after each token.
  constexpr int TEAMS = TOKENS > 4 ? 8 : TOKENS, TEAM_WARPS = WARPS / TEAMS;
  const int my_token = u32(weights.warp) % TEAMS, member = u32(weights.warp) / TEAMS, pair = blockIdx.y + my_token;
  const int my_rows = my_token < tokens ? weights.rows : 0;
  const auto residual_of = [&](int row) {
    return products.residual && row < my_rows ? products.residual.get(pair, weights.first_row + row) : 0;
  };
  float residual = residual_of(member * WARP + lane_index());
  if (quantized) {
    for (int at = 16 * threadIdx.x; at < tokens * token_bytes; at += 16 * WARPS * WARP)
      copy_async(x + at, quantized + first_x * token_bytes + at);
    commit_copies();
    weights.top_up();
    wait_for_copies<LATE>();
  } else if (my_token < tokens && member < steps) {
    fill_steps<TEAM_WARPS, AHEAD>(steps_of(my_token), activation, first_x + my_token, member, steps,
                                  [&] { weights.top_up(); });
  } else {
    weights.top_up();
  }
  if (expert != guess) {
    wait_for_copies<0>();
    sync_warp();
    weights.start(routing.known_or_first(expert));
    weights.top_up();
  }
  __syncthreads();

  Sums<F, TOKENS> sums;
  const auto add = [&](const Strip<F>& strip, int step) {
    sums.add(strip, [&](int token) -> const TokenStep& { return steps_of(token)[step]; }, book);
  };
  weights.run(sums.row, sums.part, add, [&](int slot) {
    sums.flush([&](int token, float sum) {
      if (token < tokens) partial_sums[(token * slots + slot) * TILE_ROWS + sums.row] = sum;
    });
  });

  const bool writes = member * WARP < my_rows;
  const float factor =
      writes && routing.knows(expert) ? row_factor(activation, steps_of(my_token), steps) : not_a_number();
  __syncthreads();
#pragma unroll 1
  for (int row = member * WARP + lane_index(); row < my_rows; residual = residual_of(row += TEAM_WARPS * WARP))
    product.out.set(pair, weights.first_row + row,
                    weights.total(partial_sums + my_token * slots * TILE_ROWS, row) * factor + residual);
  if (follows && blockIdx.x == 0) wait_for_previous_kernel();
}

}  // namespace bitlane
