// Flash attention for prompts; see attention.h. A warp owns 16 rows, and keeps their queries, scores and results
// in registers. Blocks are small, so that one multiplies while its neighbour on the multiprocessor takes a softmax.
// A head with two sides has twice the warps. Twins add up their scores, and each keeps the results of its own side.
//
// The grid is (key heads, blocks of the spans' rows, parts). A row with one part needs no merging.
#include "gpu/layers/attention.h"

namespace bitlane {

constexpr int WARPS = 4, SIDE_THREADS = WARPS * WARP, ROWS = WARPS * TILE;
// As many as the registers of a multiprocessor allow.
template <int SIZE>
constexpr int RESIDENT_BLOCKS = SIZE > 256 ? 1 : (SIZE > 128 ? 2 : (SIZE > 64 ? 3 : 4));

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

// WIDTH columns from `first_column` on. Those past the head are zero.
template <int SIZE, int WIDTH, class Block>
BL_INLINE Pack<Factor, WIDTH / TILE> load_queries(const Block& block, int first_row, int first_column) {
  Sums tiles[WIDTH / TILE];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* query = block.row_in(block.io.q, lesser(first_row + Sums::row_of(2 * half), block.rows - 1));
#pragma unroll
    for (int side = 0; side < WIDTH / 8; ++side) {
      const int column = first_column + side * 8;
      const auto pair = column < SIZE ? load<2>(query + Sums::column_of(0) + column) : Pack<float, 2>{};
#pragma unroll
      for (int i = 0; i < 2; ++i) tiles[side / 2].sides[side % 2][2 * half + i] = pair[i] * block.score_scale();
    }
  }
  return rounded(tiles);
}

// No fetch writes the columns past the head, and a query's zeros would not hide a NaN there.
template <int SIZE, int SLOTS, int BATCH>
BL_INLINE void clear_padding(Matrix<BATCH, PADDED<SIZE> >* ring) {
  for (int row = threadIdx.x; row < SLOTS * BATCH; row += blockDim.x)
    for (int column = SIZE; column < PADDED<SIZE>; column += 8) store<8>(ring[row / BATCH].at(row % BATCH, column), {});
}

// The barrier of the next turn keeps one exchange from overwriting another.
template <int TILES>
BL_INLINE void add_other_side(Sums (&scores)[TILES], Pack<float, 4> (*exchange)[2 * SIDE_THREADS]) {
#pragma unroll
  for (int n = 0; n < 2 * TILES; ++n)
    exchange[n][threadIdx.x] = bit_cast<Pack<Pack<float, 4>, 2> >(scores[n / 2])[n % 2];
  __syncthreads();
#pragma unroll
  for (int n = 0; n < 2 * TILES; ++n) {
    const auto theirs = exchange[n][threadIdx.x ^ SIDE_THREADS];
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[n / 2].sides[n % 2][i] += theirs[i];
  }
}

template <int SIZE, int WIDTH, class Block>
BL_INLINE void write_results(const Block& block, Heads<float> out, Heads<const float> gate, const float* sinks,
                             const Softmax<WIDTH>& softmax, int warp_row, int first_column) {
  const int column = first_column + Sums::column_of(0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp_row + Sums::row_of(2 * half);
    if (row >= block.rows) continue;
    Pack<float, 2> gates[WIDTH / 8] = {};  // all in flight before the first store
    if (gate)
#pragma unroll
      for (int side = 0; side < WIDTH / 8; ++side)
        if (first_column + side * 8 < SIZE) gates[side] = load<2>(block.row_in(gate, row) + column + side * 8);
    float* const own = block.row_in(out, row) + column;
    const float sunk = sinks ? fast_exp2(sinks[block.head_of(row)] * LOG2_E - softmax.highest[half]) : 0;
    const float scale = fast_reciprocal(softmax.totals[half] + sunk);
#pragma unroll
    for (int side = 0; side < WIDTH / 8; ++side) {
      const float* pair = softmax.results[side / 2].sides[side % 2] + 2 * half;
      const auto result = [&](int i) { return pair[i] * scale * (gate ? sigmoid(gates[side][i]) : 1); };
      if (first_column + side * 8 < SIZE) store<2>(own + side * 8, {result(0), result(1)});
    }
  }
}

template <int SIZE, int GROUP, int BATCH, int SLOTS, int UNIT, bool Q8_KEYS, bool Q8_VALUES>
__global__ void __launch_bounds__(SIDES<SIZE>* SIDE_THREADS, RESIDENT_BLOCKS<SIZE>)
    attention_prompt(const __grid_constant__ AttentionOperands<SIZE, UNIT> io, Heads<float> out,
                     Heads<const float> gate, const float* sinks) {
  static_assert(PAGE % ROWS == 0, "a block's rows lie in one page");
  constexpr int WIDTH = PADDED<SIZE> / SIDES<SIZE>;
  using Slots = Ring<SIZE, BATCH, SLOTS, Q8_KEYS, Q8_VALUES>;
  using Block = AttentionBlock<SIZE, GROUP, ROWS, SIDES<SIZE> * SIDE_THREADS, BATCH, SLOTS, BATCH, UNIT, Slots>;
  struct alignas(MATRIX_ALIGNMENT) Shared {
    Slots ring;
    Pack<float, 4> exchange[BATCH / 8][2 * SIDE_THREADS];  // has memory only if there are two sides
  };
  Shared& shared = *dynamic_shared<Shared>();
  const auto piece = io.batch.piece(gridDim.y - 1 - blockIdx.y, ROWS, GROUP);  // the last rows see the most keys
  const Window window = io.parts.window;
  const Span span = window.narrowed(piece.span, piece.span.position + piece.start / GROUP);
  wait_for_previous_kernel();
  if (!span.length) return;
  const int key_head = blockIdx.x, part = blockIdx.z, warp_row = threadIdx.x % SIDE_THREADS / WARP * TILE;
  const int side = SIDES<SIZE> > 1 ? warp_index() / WARPS : 0;
  const Block block{io, shared.ring, span, key_head, piece.start, part, part + 1};
  if (!block.has(0)) return;
  block.fill_ring();
  if constexpr (PADDED<SIZE> > SIZE) clear_padding<SIZE, Slots::MATRICES>(shared.ring.matrices());
  const auto take = [&](int turn) -> auto& {
    return reinterpret_cast<const Matrix<BATCH, WIDTH>*>(&block.take(turn))[side];
  };

  auto queries = load_queries<SIZE, WIDTH>(block, warp_row, side * WIDTH);
  if (gate)
#pragma unroll 1
    for (int row = block.top; row < block.rows; row += Block::STEP)
      prefetch_to_l2(block.row_in(gate, row) + block.column);

  Softmax<WIDTH> softmax;
  for (int turn = 0; block.has(turn); turn += 2) {
    Sums scores[BATCH / TILE] = {};
    multiply<TRANSPOSED, WARPS>(scores, queries, take(turn), [&] { block.refill(turn); });
    if constexpr (SIDES<SIZE> > 1) add_other_side(scores, shared.exchange);
    if (const int key = block.first_key(turn);
        key + BATCH > block.position_of(0) + 1 || !window.reaches(block.position_of(ROWS - 1) - key))
      block.mask(scores, warp_row, key);
    softmax.weigh(scores);
    const auto weights = rounded(scores);
    multiply<AS_IT_IS, WARPS>(softmax.results, weights, take(turn + 1),
                              [&] { block.refill(turn + 1), hide_constancy(queries); });
  }

  softmax.totals[0] = warp_sum<4>(softmax.totals[0]), softmax.totals[1] = warp_sum<4>(softmax.totals[1]);
  if (block.position_of(0) < block.part_keys)
    write_results<SIZE>(block, out, gate, sinks, softmax, warp_row, side * WIDTH);
  else
    block.template write_part<TILE>(part, softmax.results, warp_row, side * WIDTH, softmax.highest, softmax.totals);
}

}  // namespace bitlane
