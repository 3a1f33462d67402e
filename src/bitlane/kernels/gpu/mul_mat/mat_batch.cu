// A batch of up to 64 int8 tokens times packed weights, each of which is read and decoded once.
//
// A block takes a run of turns (panels.h) for batch blockIdx.y. Its warps stand ROW_WARPS down a panel, with BANDS
// bands each, and STEP_WARPS along it, with a step each. Copies run DEPTH turns ahead: a warp's tiles go to places of
// its own, which it empties into registers at once, and x to a stage that all share. The sums are those of exact.h, so
// a token gets the bits that mat_vec gives it.
#include "gpu/mul_mat/batch_sums.h"
#include "gpu/mul_mat/panels.h"

namespace bitlane {

template <class F, int COPIES, int TOKENS, int BANDS, int ROW_WARPS, int STEP_WARPS, int DEPTH>
struct MatBatch {
  static constexpr int WARPS = ROW_WARPS * STEP_WARPS, THREADS = WARPS * WARP;
  static constexpr int WARP_ROWS = BANDS * TILE_ROWS, ROWS = ROW_WARPS * WARP_ROWS, TILE_BYTES = Layout<F>::BYTES;
  static_assert(ROWS % 16 == 0, "ranges are copied 16 at a time");
  static_assert(THREADS % (ROWS / 8) == 0, "a thread writes the same eight rows of all its tokens");
  using Book = Codebook<F, COPIES, THREADS>;

  struct Stage {
    TokenStep<true> x[STEP_WARPS][TOKENS];
    Pack<u8, 8> ranges[ROWS / 8];
  };

  // After the codebook. The plan knows its size.
  struct Shared {
    Stage stages[DEPTH + 1];
    u8 tiles[DEPTH][WARPS][BANDS][TILE_BYTES];
    Gains totals[TOKENS][ROWS / 8 + 1];  // the padding puts a quad's tokens in different banks
    Token tokens[TOKENS];
    int pairs[TOKENS];
  };

  // A place in the block's run of turns, and in the rings.
  struct Cursor {
    int left, panel, turn, stage = 0, place = 0;

    BL_INLINE void advance(int turns) {
      --left, stage = stage == DEPTH ? 0 : stage + 1, place = place == DEPTH - 1 ? 0 : place + 1;
      if (++turn == turns) turn = 0, ++panel;
    }
  };

  const Products& products;
  const Int8Batches& batches;
  const Book book;

  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared<u8>() + Book::BYTES);
  const Products::Place place = products.of_this_block();
  const Product& product = place.product;
  const int steps = batches.steps, turns = ceil_div<u32>(steps, STEP_WARPS), rows = product.rows;
  const u32 band_bytes = product.row_stride;
  const int warp = warp_index(), warp_row = u32(warp) % ROW_WARPS * WARP_ROWS, warp_step = u32(warp) / ROW_WARPS;
  const u8 *x = reinterpret_cast<const u8*>(batches.step_of(blockIdx.y, 0)), *tiles, *ranges;
  BatchSums<F, TOKENS, BANDS> sums;

  BL_INLINE Cursor first_turn(u32 share) const {
    const u32 first = place.block * share;
    return {lesser<int>(share, ceil_div(rows, ROWS) * turns - first), int(first / turns), int(first % turns)};
  }

  BL_INLINE int step_at(Cursor at) const { return at.turn * STEP_WARPS + warp_step; }
  BL_INLINE bool has_work(Cursor at) const { return step_at(at) < steps && at.panel * ROWS + warp_row < rows; }

  BL_INLINE void choose_matrix(int experts, int expert) {
    tiles = product.weights + expert * product.expert_stride, ranges = product.ranges(experts, expert);
  }

  // Bands past the last keep what their places hold, and their sums are dropped.
  BL_INLINE void ask_for_weights(Cursor at) {
    if (at.left <= 0) return;
    const int first_row = at.panel * ROWS + warp_row, ranged_row = at.panel * ROWS + 16 * threadIdx.x;
    copy_async_if((threadIdx.x < ROWS / 16) & (ranged_row < rows), &shared.stages[at.stage].ranges[2 * threadIdx.x],
                  ranges + ranged_row);
    if (!has_work(at)) return;
    const u8* tile = tiles + u64(u32(first_row) / TILE_ROWS) * band_bytes + u32(step_at(at) * TILE_BYTES);
#pragma unroll
    for (int band = 0; band < BANDS; ++band, tile += band_bytes)
      copy_tile<F>(shared.tiles[at.place][warp][band], tile, first_row + band * TILE_ROWS < rows);
  }

  // This ends the turn's group of copies.
  BL_INLINE void ask_for_x(Cursor at) {
    constexpr int STEP_BYTES = sizeof(Stage::x) / STEP_WARPS;
    const int first_step = at.turn * STEP_WARPS, mine = 16 * threadIdx.x;
    const int left = (at.left > 0 ? lesser(STEP_WARPS, steps - first_step) * STEP_BYTES : 0) - mine;
    u8* to = reinterpret_cast<u8*>(shared.stages[at.stage].x) + mine;
    const u8* from = x + u32(first_step * STEP_BYTES + mine);
#pragma unroll
    for (int byte = 0; byte < sizeof(Stage::x); byte += 16 * THREADS)
      copy_async_if(byte < left, to + byte, from + byte);
    commit_copies();
  }

  BL_INLINE void clear_totals() {
#pragma unroll 1
    for (int i = threadIdx.x; i < TOKENS * (ROWS / 8 + 1); i += THREADS) (&shared.totals[0][0])[i] = {};
  }

  // The warps take the tokens in turn, with the loads for all of theirs under way at once.
  BL_INLINE void measure_tokens(const Norm& norm, bool known_expert) {
    constexpr int EACH = ceil_div(TOKENS, WARPS);
    const auto token_of = [&](int i) { return lesser(warp + i * WARPS, TOKENS - 1); };
    int pairs[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) pairs[i] = batches.pair(blockIdx.y * TOKENS + token_of(i));
    const auto measures = sums_of_measures<EACH>(
        steps, [&](int i, int step) { return batches.measures_of(blockIdx.y * TOKENS + token_of(i))[step]; });
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const Token token = Token::of(norm, measures[i]);
      shared.tokens[token_of(i)] = {token.range, known_expert ? token.factor : not_a_number()};
      shared.pairs[token_of(i)] = pairs[i];
    }
  }

  BL_INLINE void start_sums(Cursor at) {
    const u8* mine = reinterpret_cast<const u8*>(shared.stages[at.stage].ranges) + warp_row;
    sums.each([&](ExactSum& sum, int row, int token) { sum.start(row_range(mine[row]), shared.tokens[token].range); });
  }

  // Takes the turn `at`, and asks for the one `ahead` as soon as there is room.
  BL_INLINE void take_turn(Cursor at, Cursor ahead) {
    Strip<F> strips[BANDS];
#pragma unroll
    for (int band = 0; band < BANDS; ++band) strips[band].load(shared.tiles[at.place][warp][band], sums.row, sums.part);
    sync_warp();
    ask_for_weights(ahead);
    ask_for_x(ahead);
    if (has_work(at)) sums.add(strips, shared.stages[at.stage].x[warp_step], book);
  }

  BL_INLINE void add_up_sums() {
    sums.each([&](ExactSum& sum, int row, int token) {
      atomic_add(reinterpret_cast<int*>(shared.totals[token]) + warp_row + row, sum.gain());
    });
    __syncthreads();
  }

  // After the block's last turn in a panel. If it took all of them, the totals are results.
  BL_INLINE void write(Cursor at, bool began, const Partials& partials) {
    constexpr u32 RUNS = ROWS / 8;
    const int run = threadIdx.x % RUNS, row = at.panel * ROWS + 8 * run;
#pragma unroll 1
    for (int token = threadIdx.x / RUNS; token < TOKENS; token += THREADS / RUNS) {
      const Gains gains = shared.totals[token][run];
      shared.totals[token][run] = {};
      const int pair = shared.pairs[token];
      if (pair < 0 || row >= rows) continue;
      if (began && at.turn == turns - 1)
        write_rows(product, pair, row, shared.tokens[token], gains, shared.stages[at.stage].ranges[run],
                   products.residual ? products.residual.get_eight(pair, row, rows) : Floats{});
      else
        partials.of(blockIdx.x, began, pair)[run] = gains;
    }
  }
};

// `follows` is as for mat_vec.
template <class F, int COPIES, int TOKENS, int BANDS, int ROW_WARPS, int STEP_WARPS, int DEPTH, int REGISTERS>
__global__ void BL_REGISTERS(ROW_WARPS * STEP_WARPS * WARP, REGISTERS)
    mat_batch(int follows, int share, const __grid_constant__ Products products, const Int8Batches batches,
              const Partials partials, const Routing routing, const Norm norm, const StoredCodebook* codebook) {
  if (follows) release_next_kernel();
  MatBatch<F, COPIES, TOKENS, BANDS, ROW_WARPS, STEP_WARPS, DEPTH> block{products, batches, codebook};
  auto at = block.first_turn(share), ahead = at;

  // While the previous kernel ends, unless the weights depend on it.
  if (!follows && (routing.ids || !products.constant)) wait_for_previous_kernel();
  const int expert = routing.ids ? batches.expert_of_batch[blockIdx.y] : 0;
  if (expert < 0) at.left = ahead.left = 0;
  block.choose_matrix(routing.experts, routing.known_or_first(expert));
#pragma unroll 1
  for (auto early = at; early.stage < DEPTH; early.advance(block.turns)) block.ask_for_weights(early);
  if (at.left > 0) block.book.share(), block.clear_totals();
  if (!follows) wait_for_previous_kernel();
  release_next_kernel();

  // Once x is there.
#pragma unroll 1
  for (; ahead.stage < DEPTH; ahead.advance(block.turns)) block.ask_for_x(ahead);
  if (at.left > 0) block.measure_tokens(norm, routing.knows(expert));

  bool fresh = true, began = at.turn == 0;
#pragma unroll 1
  for (; at.left > 0; at.advance(block.turns), ahead.advance(block.turns)) {
    wait_for_copies<DEPTH - 1>();
    __syncthreads();
    if (fresh) block.start_sums(at);
    block.take_turn(at, ahead);
    fresh = at.left == 1 || at.turn == block.turns - 1;
    if (!fresh) continue;
    block.add_up_sums();
    block.write(at, began, partials);
    began = true;
  }
  if (follows && blockIdx.x == 0 && blockIdx.y == 0) wait_for_previous_kernel();
}

}  // namespace bitlane
