// Flash attention for one tile of queries; see attention.h. Its time is latency, so all warps share every step.
//
// A warp scores 16 keys of a batch. The warps agree on each row's highest score, and leave their weights in shared
// memory. Then a warp sums the whole batch for its own columns of the values, so no results need adding up at the end.
#include "gpu/layers/attention.h"

namespace bitlane {

constexpr int WARPS = 8;

template <int SIZE, int GROUP, int BATCH, int SLOTS, int MOST_UNSPLIT>
__global__ void __launch_bounds__(WARPS* WARP, 2) attention_decode(const __grid_constant__ AttentionOperands<SIZE> io) {
  constexpr int OWN_TILES = ceil_div(SIZE, WARPS * TILE);
  using Block = AttentionBlock<SIZE, GROUP, TILE, WARPS * WARP, BATCH, SLOTS, MOST_UNSPLIT>;
  struct Shared {
    typename Block::Batch ring[SLOTS];
    Matrix<TILE, SIZE> queries;
    Matrix<TILE, WARPS * TILE> weights;
    Pack<float, WARPS> highest_of_warps[TILE];
    Part<SIZE> parts[TILE];
  };
  Shared& shared = *dynamic_shared<Shared>();
  Block block{io, shared.ring};
  const int warp = threadIdx.x / WARP, own = warp * TILE;  // this warp's first key, and its first column

  release_next_kernel();
  if (blockIdx.z == 0)
#pragma unroll 1
    for (int line = threadIdx.x * 64; line < BATCH * SIZE; line += WARPS * WARP * 64)
      prefetch_to_l2(io.keys[blockIdx.x] + line), prefetch_to_l2(io.values[blockIdx.x] + line);
  wait_for_previous_kernel();

  const int position = *io.position;
  const auto queries = block.template load_rows<TILE>(io.q), gates = block.template load_rows<TILE>(io.gate);
  if (!block.start(position)) return;
  block.template sweep<TILE>(0, block.rows, [&](int n, int row) {
    store(shared.queries.at(row, block.column), to_halves(queries[n], Block::score_scale()));
  });

  Sums results[OWN_TILES] = {}, totals[1] = {};
  float highest[2] = {NO_SCORE, NO_SCORE};
  for (int turn = 0; block.has(turn); turn += 2) {
    const auto& keys = block.take(turn);
    block.refill(turn);
    const int count = block.keys_in(turn);
    Sums scores[1] = {}, more = {};  // two chains of products, each half as long
    if (own < count)
#pragma unroll
      for (int column = 0; column < SIZE; column += TILE)
        multiply_tile<TRANSPOSED>(column / TILE % 2 ? more : scores[0], load_factor(shared.queries, 0, column), keys,
                                  own, column);
#pragma unroll
    for (int i = 0; i < Sums::OWNED; ++i) scores[0][i] = own < count ? scores[0][i] + more[i] : MASKED;
    block.mask(scores, block.first_key(turn) + own, 0);

    float raised[2] = {highest[0], highest[1]}, kept[2];
    for_each_sum(scores, [&](float score, int half, int) { raised[half] = fmaxf(raised[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      raised[half] = warp_max<4>(raised[half]);
      if (lane_index() % 4 == 0) shared.highest_of_warps[Sums::row_of(2 * half)][warp] = raised[half];
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto of_warps = shared.highest_of_warps[Sums::row_of(2 * half)];
#pragma unroll
      for (int other = 0; other < WARPS; ++other) raised[half] = fmaxf(raised[half], of_warps[other]);
      kept[half] = fast_exp2(highest[half] - raised[half]), highest[half] = raised[half];
    }
    for_each_sum(scores, [&](float& score, int half, int) { score = fast_exp2(score - highest[half]); });
#pragma unroll
    for (int i = 0; i < Sums::OWNED; i += 2)
      store(shared.weights.at(Sums::row_of(i), own + Sums::column_of(i)),
            to_halves<2>({scores[0][i], scores[0][i + 1]}, 1));
    const auto rescale = [&](float& sum, int half, int) { sum *= kept[half]; };
    for_each_sum(results, rescale), for_each_sum(totals, rescale);

    const auto& values = block.take(turn + 1);
    block.refill(turn + 1);
#pragma unroll 1
    for (int first = 0; first < count; first += Block::RUN) {
#pragma unroll
      for (int key = 0; key < Block::RUN; key += TILE) {
        const Factor weights = load_factor(shared.weights, 0, first + key);
        const u32 ones = pack_pair<f16>(1, 1);
        mma_16x8x16(totals[0].sides[0], weights.pieces, {ones, ones});
#pragma unroll
        for (int tile = 0; tile < OWN_TILES; ++tile)  // a warp with no such column repeats the last
          multiply_tile<AS_IT_IS>(results[tile], weights, values, first + key,
                                  lesser(own + tile * WARPS * TILE, SIZE - TILE));
      }
    }
  }

  const auto write = [&](Part<SIZE>* parts) {
    write_parts<WARPS * TILE>(parts, results, own, highest, {totals[0][0], totals[0][2]});
  };
  if (block.splits == 1) {
    write(shared.parts);
    __syncthreads();
    block.template finish<TILE, 1>(0, gates, shared.parts, 1);
  } else {
    write(block.own_parts());
    if (block.is_last_of_team()) block.template finish<TILE, 12>(0, gates, block.team_parts(), block.splits);
  }
}

}  // namespace bitlane
