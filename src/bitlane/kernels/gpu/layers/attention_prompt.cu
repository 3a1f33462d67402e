// Flash attention for many queries; see attention.h. A warp owns 16 rows, and keeps their queries, scores and results
// in registers. Blocks are small, so that one multiplies while its neighbour on the multiprocessor takes a softmax.
#include "gpu/layers/attention.h"

namespace bitlane {

constexpr int WARPS = 4, THREADS = WARPS * WARP, ROWS = WARPS * TILE;
// As many as the registers of a multiprocessor allow.
template <int SIZE>
constexpr int RESIDENT_BLOCKS = SIZE > 128 ? 2 : (SIZE > 64 ? 3 : 4);

// The running softmax of a warp's rows. A lane has a share in two of them, one in each half of a tile.
template <int SIZE>
struct Softmax {
  Sums results[SIZE / TILE] = {};
  float highest[2] = {NO_SCORE, NO_SCORE}, totals[2] = {};

  // Turns scores into weights, and rescales what came before if a row's score has risen by much. Until then weights
  // may exceed one, which spares nearly all the rescaling.
  template <int TILES>
  BL_INLINE void weigh(Sums (&scores)[TILES]) {
    constexpr float HEADROOM = 8;
    float raised[2] = {highest[0], highest[1]};
    for_each_sum(scores, [&](float score, int half, int) { raised[half] = fmaxf(raised[half], score); });
    if (ballot(raised[0] > highest[0] + HEADROOM || raised[1] > highest[1] + HEADROOM)) {
      float kept[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        raised[half] = warp_max<4>(raised[half]);
        kept[half] = fast_exp2(highest[half] - raised[half]);
        highest[half] = raised[half], totals[half] *= kept[half];
      }
      for_each_sum(results, [&](float& result, int half, int) { result *= kept[half]; });
    }
    for_each_sum(scores,
                 [&](float& score, int half, int) { totals[half] += score = fast_exp2(score - highest[half]); });
  }
};

template <int SIZE, class Block>
BL_INLINE Pack<Factor, SIZE / TILE> load_queries(const Block& block, int first_row) {
  Sums tiles[SIZE / TILE];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* query = block.row_in(block.io.q, lesser(first_row + Sums::row_of(2 * half), block.rows - 1));
#pragma unroll
    for (int side = 0; side < SIZE / 8; ++side) {
      const auto pair = load<2>(query + Sums::column_of(0) + side * 8);
#pragma unroll
      for (int i = 0; i < 2; ++i) tiles[side / 2].sides[side % 2][2 * half + i] = pair[i] * Block::score_scale();
    }
  }
  return rounded(tiles);
}

template <int SIZE, int GROUP, int BATCH, int SLOTS, int MOST_UNSPLIT>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<SIZE>)
    attention_prompt(const __grid_constant__ AttentionOperands<SIZE> io) {
  using Block = AttentionBlock<SIZE, GROUP, ROWS, THREADS, BATCH, SLOTS, MOST_UNSPLIT>;
  union alignas(MATRIX_ALIGNMENT) Shared {
    typename Block::Batch ring[SLOTS];
    Part<SIZE> parts[ROWS];
  };
  Shared& shared = *dynamic_shared<Shared>();
  Block block{io, shared.ring};
  const int warp_row = threadIdx.x / WARP * TILE;
  wait_for_previous_kernel();
  if (!block.start(*io.position)) return;

  auto queries = load_queries<SIZE>(block, warp_row);
  if (io.gate)
#pragma unroll 1
    for (int row = block.top; row < block.rows; row += Block::STEP)
      prefetch_to_l2(block.row_in(io.gate, row) + block.column);

  Softmax<SIZE> softmax;
  for (int turn = 0; block.has(turn); turn += 2) {
    Sums scores[BATCH / TILE] = {};
    multiply<TRANSPOSED, WARPS>(scores, queries, block.take(turn), [&] { block.refill(turn); });
    if (block.first_key(turn) + BATCH > block.position + block.token_of(0) + 1)
      block.mask(scores, block.first_key(turn), warp_row);
    softmax.weigh(scores);
    const auto weights = rounded(scores);
    multiply<AS_IT_IS, WARPS>(softmax.results, weights, block.take(turn + 1),
                              [&] { block.refill(turn + 1), hide_constancy(queries); });
  }

  __syncthreads();
  Part<SIZE>* const parts = block.splits > 1 ? block.own_parts() : shared.parts;
  write_parts<TILE>(parts + warp_row, softmax.results, 0, softmax.highest,
                    {warp_sum<4>(softmax.totals[0]), warp_sum<4>(softmax.totals[1])});
  __syncthreads();

  constexpr int AT_ONCE = 4 * Block::STEP;  // rows whose gates are in flight together
  const auto gates = [&](int first) { return block.template load_rows<AT_ONCE>(io.gate, first); };
  if (block.splits == 1) {
#pragma unroll 1
    for (int row = 0; row < block.rows; row += AT_ONCE)
      block.template finish<AT_ONCE, 1>(row, gates(row), shared.parts, 1);
  } else if (block.is_last_of_team()) {
#pragma unroll 1
    for (int row = 0; row < block.rows; row += AT_ONCE)
      block.template finish<AT_ONCE, 4>(row, gates(row), block.team_parts(), block.splits);
  }
}

}  // namespace bitlane
