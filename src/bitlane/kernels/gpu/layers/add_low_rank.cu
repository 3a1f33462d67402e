// base + x @ factor, for up to four projections of one input. blockIdx.z picks the projection, and a thread owns one
// column of it for TOKENS tokens.
//
// The first run of the factor is in registers before the product that makes base and x has ended. So an adapter of
// rank 16 adds only one trip to L2 to the path of a token.
#include "gpu/layers/conv.h"
#include "gpu/layers/operands.h"

namespace bitlane {

struct LowRankUpdate {
  Rows<float> out;
  Rows<const float> base, x, factor;
  alignas(8) int width;
  alignas(8) int rank;
};

template <int COUNT>
struct LowRankUpdates {
  LowRankUpdate each[COUNT];
};

template <int COUNT, int TOKENS, int RANK_RUN, int THREADS, class Conv>
__global__ void __launch_bounds__(THREADS) add_low_rank(const __grid_constant__ LowRankUpdates<COUNT> updates,
                                                        Rows<const float> residual, int tokens, const Conv conv) {
  static_assert(TOKENS == 1 || is_same<Conv, NoConv>);
  release_next_kernel();
  const LowRankUpdate& update = updates.each[blockIdx.z];
  const int column = blockIdx.x * THREADS + threadIdx.x, first_token = blockIdx.y * TOKENS;
  const bool has_column = column < update.width;
  float factor[RANK_RUN];
  const auto load_run = [&](int first) {
#pragma unroll
    for (int r = 0; r < RANK_RUN; ++r) factor[r] = update.factor[first + r][column];
  };
  if (has_column) load_run(0);
  const auto channel = conv.fetch(has_column ? update.out[0] + column : nullptr);
  if (TOKENS == 1 && has_column) {  // the first use of an operand is slow, even if it lies in L2
    prefetch_to_l2(update.base[0] + column), prefetch_to_l2(update.x[0] + update.rank - 1);
    if (residual) prefetch_to_l2(residual[0] + column);
  }
  wait_for_previous_kernel();
  if (!has_column) return;

  // Tokens past the end repeat the last one, so that no load stands behind a branch.
  const auto token = [&](int t) { return lesser(first_token + t, tokens - 1); };
  float sums[TOKENS] = {}, bases[TOKENS];
#pragma unroll
  for (int t = 0; t < TOKENS; ++t)
    bases[t] = update.base[token(t)][column] + (residual ? residual[token(t)][column] : 0);
#pragma unroll 1
  for (int first = 0;;) {
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) {
#pragma unroll
      for (int r = 0; r < RANK_RUN; r += 4) {
        const Pack<float, 4> x = load<4>(update.x[token(t)] + first + r);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[t] = fmaf(x[i], factor[r + i], sums[t]);
      }
    }
    if ((first += RANK_RUN) == update.rank) break;
    load_run(first);
  }
#pragma unroll
  for (int t = 0; t < TOKENS; ++t)
    if (first_token + t < tokens) update.out[first_token + t][column] = bases[t] + sums[t];
  conv.finish(channel, bases[0] + sums[0]);
}

}  // namespace bitlane
