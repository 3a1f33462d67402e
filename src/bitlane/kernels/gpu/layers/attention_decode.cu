// Flash attention for decoding; see attention.h. Each row of the batch is a span by itself, whose queries make one
// tile.
//
// The grid is (key heads x tiles, most parts). The keys of all rows are laid end to end, and a block takes the parts
// that start in its even share. So a lone row is spread over the whole GPU, and gets the same bits in any company.
//
// The time is latency, so all warps share every step.
// A warp scores 16 keys of a batch. The warps agree on each row's highest score, and leave their weights in shared
// memory. Then a warp sums the whole batch for its own columns of the values, so no results need adding up at the end.
#include "gpu/layers/attention.h"

namespace bitlane {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int PAST_ALL_KEYS = 1 << 30;

template <int SIZE, class Keys>
BL_INLINE Sums score(const Matrix<TILE, SIZE>& queries, const Keys& keys, int first_key) {
  Sums sums[2] = {};  // two chains of products, each half as long
#pragma unroll
  for (int column = 0; column < SIZE; column += TILE)
    multiply_tile<TRANSPOSED>(sums[column / TILE % 2], load_factor(queries, 0, column), keys, first_key, column);
#pragma unroll
  for (int i = 0; i < Sums::OWNED; ++i) sums[0][i] += sums[1][i];
  return sums[0];
}

// Raises `highest`, of this lane's two rows, to the highest score of any warp.
BL_INLINE void agree_on_highest(float (&highest)[2], const Sums& scores, Pack<float, WARPS> (&of_warps)[TILE]) {
#pragma unroll
  for (int i = 0; i < Sums::OWNED; ++i) highest[Sums::half_of(i)] = fmaxf(highest[Sums::half_of(i)], scores[i]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    highest[half] = warp_max<4>(highest[half]);
    if (lane_index() % 4 == 0) of_warps[Sums::row_of(2 * half)][threadIdx.x / WARP] = highest[half];
  }
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto offers = of_warps[Sums::row_of(2 * half)];
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) highest[half] = fmaxf(highest[half], offers[warp]);
  }
}

template <int SIZE, class Ring>
struct Shared {
  Ring ring;
  Matrix<TILE, SIZE> queries;
  Matrix<TILE, WARPS * TILE> weights;
  Pack<float, WARPS> highest_of_warps[TILE];
};

template <int SIZE, int RUN, class Block, class Shared>
BL_INLINE void attend(const Block& block, Shared& shared) {
  constexpr int OWN_TILES = ceil_div(SIZE, WARPS * TILE), LINE = 128 / sizeof(f16);
  const int own = threadIdx.x / WARP * TILE;  // this warp's first key, and its first column

  if (const int line = threadIdx.x * LINE; line < RUN * SIZE && !decltype(shared.ring)::DECODED) {
    prefetch_to_l2(block.cell(block.io.keys, block.first_key(0)) + line);
    prefetch_to_l2(block.cell(block.io.values, block.first_key(0)) + line);
  }
  wait_for_previous_kernel();
  Pack<float, 8> queries[ceil_div(TILE, Block::STEP)];
  block.template sweep<TILE>(
      block.rows, [&](int n, int row) { queries[n] = load<8>(block.row_in(block.io.q, row) + block.column); });
  block.fill_ring();
  block.template sweep<TILE>(block.rows, [&](int n, int row) {
    store(shared.queries.at(row, block.column), to_halves(queries[n], block.score_scale()));
  });

  Sums results[OWN_TILES] = {}, totals[1] = {};
  float highest[2] = {NO_SCORE, NO_SCORE};
  for (int turn = 0; block.has(turn); turn += 2) {
    const auto& keys = block.take(turn);
    block.refill(turn);
    const int count = block.keys_in(turn);
    Sums scores[1] = {};
    if (own < count) scores[0] = score(shared.queries, keys, own);
    block.mask(scores, 0, own < count ? block.first_key(turn) + own : PAST_ALL_KEYS);

    const float before[2] = {highest[0], highest[1]};
    agree_on_highest(highest, scores[0], shared.highest_of_warps);
    for_each_sum(scores, [&](float& score, int half, int) { score = fast_exp2(score - highest[half]); });
    const Factor own_weights = scores[0].rounded();
#pragma unroll
    for (int piece = 0; piece < 4; ++piece)
      *reinterpret_cast<u32*>(shared.weights.at(Sums::row_of(2 * piece), own + Sums::column_of(2 * piece))) =
          own_weights.pieces[piece];
    const float kept[2] = {fast_exp2(before[0] - highest[0]), fast_exp2(before[1] - highest[1])};
    const auto rescale = [&](float& sum, int half, int) { sum *= kept[half]; };
    for_each_sum(results, rescale), for_each_sum(totals, rescale);

    const auto& values = block.take(turn + 1);
    block.refill(turn + 1);
#pragma unroll 1
    for (int first = 0; first < count; first += RUN) {
#pragma unroll
      for (int key = 0; key < RUN; key += TILE) {
        const Factor weights = load_factor(shared.weights, 0, first + key);
        const u32 ones = pack_pair<f16>(1, 1);
        mma_16x8x16(totals[0].sides[0], weights.pieces, {ones, ones});  // sums each row
#pragma unroll
        for (int tile = 0; tile < OWN_TILES; ++tile)  // a warp with no such column repeats the last
          multiply_tile<AS_IT_IS>(results[tile], weights, values, first + key,
                                  lesser(own + tile * WARPS * TILE, SIZE - TILE));
      }
    }

    if (block.has(turn + 2) && block.part_of(turn + 2) == block.part_of(turn)) continue;
    block.template write_part<WARPS * TILE>(block.part_of(turn), results, 0, own, highest,
                                            {totals[0][0], totals[0][2]});
    const auto clear = [](float& sum, int, int) { sum = 0; };
    for_each_sum(results, clear), for_each_sum(totals, clear);
    highest[0] = highest[1] = NO_SCORE;
  }
  __syncthreads();  // the next row takes over the shared memory
}

template <int SIZE, int GROUP, int BATCH, int SLOTS, int RUN, bool Q8_KEYS, bool Q8_VALUES>
__global__ void __launch_bounds__(THREADS, 2 / SIDES<SIZE>)
    attention_decode(const __grid_constant__ AttentionOperands<SIZE, RUN> io) {
  static_assert(BATCH <= WARPS * TILE, "a warp scores one tile of keys");
  using Slots = Ring<SIZE, BATCH, SLOTS, Q8_KEYS, Q8_VALUES>;
  using Block = AttentionBlock<SIZE, GROUP, TILE, THREADS, BATCH, SLOTS, RUN, RUN, Slots>;
  constexpr int TILES = ceil_div(GROUP, TILE);
  auto& shared = *dynamic_shared<Shared<SIZE, Slots>>();
  const int key_head = blockIdx.x / TILES, first_query = blockIdx.x % TILES * TILE;
  release_next_kernel();

  const Window window = io.parts.window;
  u32 all_keys = 0;
  for (int row = lane_index(); row < io.batch.rows; row += WARP)
    all_keys += io.parts.page_end(window.local(io.batch.position(row)));
  const int share = ceil_div(warp_sum(all_keys), gridDim.y);
  // `begin` is where this block's share starts, counted from the row's first key.
  for (int row = 0, begin = share * blockIdx.y; row < io.batch.rows && begin + share > 0; ++row) {
    const Span whole{.first = row, .length = 1, .position = io.batch.position(row), .table = io.batch.table(row)};
    const Span span = window.narrowed(whole, whole.position);
    const int position = span.position;
    if (begin <= position && position >= 0) {
      const u32 part_keys = io.parts.keys_in_part(position);
      const int first = ceil_div<u32>(greater(begin, 0), part_keys);
      const int last = ceil_div<u32>(lesser(begin + share, position + 1), part_keys);
      if (first < last) attend<SIZE, RUN>(Block{io, shared.ring, span, key_head, first_query, first, last}, shared);
    }
    begin -= io.parts.page_end(position);
  }
  wait_for_previous_kernel();  // in a block that had no work
}

}  // namespace bitlane
