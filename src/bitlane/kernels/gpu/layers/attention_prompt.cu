// Flash attention for prompts; see attention.h. A warp owns 16 rows, and keeps their queries, scores and results
// in registers. Blocks are small, so that one multiplies while its neighbour on the multiprocessor takes a softmax.
//
// The grid is (key heads, blocks of the spans' rows, parts). A row with one part needs no merging.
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

template <int SIZE, class Block>
BL_INLINE void write_results(const Block& block, Heads<float> out, Heads<const float> gate,
                             const Softmax<SIZE>& softmax, int warp_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp_row + Sums::row_of(2 * half);
    if (row >= block.rows) continue;
    Pack<float, 2> gates[SIZE / 8] = {};  // all in flight before the first store
    if (gate)
#pragma unroll
      for (int side = 0; side < SIZE / 8; ++side)
        gates[side] = load<2>(block.row_in(gate, row) + Sums::column_of(0) + side * 8);
    float* const own = block.row_in(out, row) + Sums::column_of(0);
    const float scale = fast_reciprocal(softmax.totals[half]);
#pragma unroll
    for (int side = 0; side < SIZE / 8; ++side) {
      const float* pair = softmax.results[side / 2].sides[side % 2] + 2 * half;
      const auto result = [&](int i) { return pair[i] * scale * (gate ? sigmoid(gates[side][i]) : 1); };
      store<2>(own + side * 8, {result(0), result(1)});
    }
  }
}

template <int SIZE, int GROUP, int BATCH, int SLOTS, int UNIT>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<SIZE>)
    attention_prompt(const __grid_constant__ AttentionOperands<SIZE, UNIT> io, Heads<float> out,
                     Heads<const float> gate) {
  static_assert(PAGE % ROWS == 0, "a block's rows lie in one page");
  using Block = AttentionBlock<SIZE, GROUP, ROWS, THREADS, BATCH, SLOTS, BATCH, UNIT>;
  struct alignas(MATRIX_ALIGNMENT) Shared {
    typename Block::Keys ring[SLOTS];
  };
  const auto piece = io.batch.piece(gridDim.y - 1 - blockIdx.y, ROWS, GROUP);  // the last rows see the most keys
  wait_for_previous_kernel();
  if (!piece.span.length) return;
  const int key_head = blockIdx.x, part = blockIdx.z, warp_row = threadIdx.x / WARP * TILE;
  const Block block{io, dynamic_shared<Shared>()->ring, piece.span, key_head, piece.start, part, part + 1};
  if (!block.has(0)) return;
  block.fill_ring();

  auto queries = load_queries<SIZE>(block, warp_row);
  if (gate)
#pragma unroll 1
    for (int row = block.top; row < block.rows; row += Block::STEP)
      prefetch_to_l2(block.row_in(gate, row) + block.column);

  Softmax<SIZE> softmax;
  for (int turn = 0; block.has(turn); turn += 2) {
    Sums scores[BATCH / TILE] = {};
    multiply<TRANSPOSED, WARPS>(scores, queries, block.take(turn), [&] { block.refill(turn); });
    if (block.first_key(turn) + BATCH > block.position_of(0) + 1) block.mask(scores, warp_row, block.first_key(turn));
    softmax.weigh(scores);
    const auto weights = rounded(scores);
    multiply<AS_IT_IS, WARPS>(softmax.results, weights, block.take(turn + 1),
                              [&] { block.refill(turn + 1), hide_constancy(queries); });
  }

  softmax.totals[0] = warp_sum<4>(softmax.totals[0]), softmax.totals[1] = warp_sum<4>(softmax.totals[1]);
  if (block.position_of(0) < block.part_keys)
    write_results(block, out, gate, softmax, warp_row);
  else
    block.template write_part<TILE>(part, softmax.results, warp_row, 0, softmax.highest, softmax.totals);
}

}  // namespace bitlane
