// How a warp of mat_mat gets its ROWS rows of weights as f16: through a ring of its own in shared memory.
//
// An octet comes as the pairs 0 and 2, 1 and 3, 4 and 6, 5 and 7, which one mask frees.
// Of every 16 rows, lane 4r + c has octet c of each group in rows 2r and 2r + 1, its two sides. k is cut into stages of
// WIDTH, and copies run AHEAD stages ahead. After start(), each stage takes begin(), then octet() and one ask().
#pragma once

#include "gpu/mul_mat/halves.h"
#include "gpu/mul_mat/strip.h"

namespace bitlane {

BL_INLINE int row_of_side(int side) { return side / 2 * 16 + lane_index() / PARTS * 2 + side % 2; }

// Packed weights come a step at a time, which goes to registers at once.
template <class F, int ROWS, int WIDTH, int AHEAD, int COPIES, int THREADS>
struct HalfWeights {
  static constexpr int BANDS = ROWS / TILE_ROWS, STAGES = TILE_WIDTH / WIDTH, DEPTH = ceil_div(AHEAD, STAGES);
  static constexpr int BOOK_BYTES = Codebook<F, COPIES>::BYTES, TILE_BYTES = Layout<F>::BYTES;
  static constexpr bool NIBBLES =
      F::FAMILY == Family::linear && F::CODE_BITS == 4;  // which need not become bytes first
  using Ring = u8[DEPTH][BANDS][TILE_BYTES];

  const Codebook<F, COPIES, THREADS> book;
  Ring& ring;
  const int steps;
  const u8* tiles;
  u32 band_bytes;
  int rows;
  Strip<F> strips[BANDS];

  BL_INLINE HalfWeights(Ring& ring, const StoredCodebook* codebook, int k)
      : book(codebook), ring(ring), steps(ceil_div(k, TILE_WIDTH)) {}

  // A barrier must follow. Bands past the last keep what their places hold, and their sums are dropped.
  BL_INLINE void start(const Product& product, int expert, int first_row) {
    tiles = product.weights + expert * product.expert_stride + first_row / TILE_ROWS * product.row_stride;
    band_bytes = product.row_stride, rows = product.rows - first_row;
#pragma unroll 1
    for (int step = 0; step < DEPTH; ++step) ask_for_step(step);
    book.share();
  }

  BL_INLINE void begin(u32 step, int stage) {
    if (stage > 0) return;
    sync_warp();
#pragma unroll
    for (int side = 0; side < BANDS; ++side) {
      const u32 row = row_of_side(side);
      strips[side].load(ring[step % DEPTH][row / TILE_ROWS], row % TILE_ROWS, lane_index() % PARTS);
    }
  }

  BL_INLINE void ask(u32 step, int stage) {
    if (stage == 0) ask_for_step(step + DEPTH);
  }

  BL_INLINE Halves octet(int side, int octet) const {
    const Strip<F>& strip = strips[side];
    const int part = lane_index() % PARTS, group = octet * Layout<F>::HALVES, half = Strip<F>::half_of(part);
    const u32 scale = twice(strip.unit() * HEADROOM * strip.scale(group, half));
    u32 min = 0;
    if constexpr (Strip<F>::HAS_MIN) min = twice(strip.min_unit() * strip.min(group, half));
    const Halves levels = levels_of(strip, octet, part);
    Halves weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i] = fma_pairs(levels[i], scale, min);
    return weights;
  }

 private:
  // Levels shrink and scales grow by this, which keeps the scales of small weights clear of f16's subnormals. Q4_0's
  // are f16 as they stand.
  static constexpr float HEADROOM = is_same<F, Q4_0> ? 16 : 32 << Layout<F>::LEVEL_SHIFT;

  static BL_INLINE u32 twice(float value) { return pack_pair<f16>(value, value); }

  // Under the exponent of 1024, low bits read as 1024 plus their value. Signed ones first have their top bit flipped.
  BL_INLINE Halves levels_of(const Strip<F>& strip, int octet, int part) const {
    constexpr u32 EXPONENTS = 0x64006400, BOTH = 0x10001;
    Halves halves;
    const Octet levels = strip.levels(octet, part, book);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (NIBBLES) {
        constexpr float WORTH = (1 << Layout<F>::LEVEL_SHIFT) / HEADROOM;
        const u32 place = i < 2 ? 1 : 16, word = strip.record.words[octet] >> i % 2 * 8;
        const u32 raised = mask_and_flip(word, 15 * place * BOTH, EXPONENTS | F::ZERO * place * BOTH);
        halves[i] = fma_pairs(raised, twice(WORTH / place), twice(-(1024.0f / place + F::ZERO) * WORTH));
      } else {
        constexpr u32 ADDED = Strip<F>::HAS_MIN ? 0 : 128;
        const u32 raised = permute_bytes(levels[i / 2] ^ ADDED * LOW_BITS, 0x64, i % 2 ? 0x4341 : 0x4240);
        halves[i] = fma_pairs(raised, twice(1 / HEADROOM), twice(-(1024.0f + ADDED) / HEADROOM));
      }
    }
    return halves;
  }

  BL_INLINE void ask_for_step(u32 step) {
#pragma unroll
    for (int band = 0; band < BANDS; ++band)
      copy_tile<F>(ring[step % DEPTH][band], tiles + (band * band_bytes + step * TILE_BYTES),
                   (step < steps) & (band * TILE_ROWS < rows));
  }
};

// Floats, in aligned rows of whole 16-byte pieces, come a stage at a time, and are read where they land.
template <class W, int ROWS, int WIDTH, int AHEAD, int COPIES, int THREADS>
  requires(is_same<W, f32> || is_same<W, f16> || is_same<W, bf16> || is_same<W, F8_E4M3>)
struct HalfWeights<W, ROWS, WIDTH, AHEAD, COPIES, THREADS> {
  static constexpr int BOOK_BYTES = 0, STAGES = TILE_WIDTH / WIDTH, STAGE_BYTES = WIDTH * sizeof(W);
  static constexpr int LANES = lesser(STAGE_BYTES / 16, 8), ROWS_AT_ONCE = WARP / LANES;  // that copy a row
  using Stage = u8[ROWS][STAGE_BYTES + 32];  // the padding puts every second row in other banks
  using Ring = Stage[AHEAD + 1];

  Ring& ring;
  const int row_bytes;
  const u8* first;
  i64 stride;
  int rows;
  const Stage* current;

  BL_INLINE HalfWeights(Ring& ring, const StoredCodebook*, int k) : ring(ring), row_bytes(k * sizeof(W)) {}

  BL_INLINE void start(const Product& product, int expert, int first_row) {
    stride = product.row_stride, rows = product.rows - first_row;
    first = product.weights + expert * product.expert_stride + first_row * stride;
#pragma unroll 1
    for (int stage = 0; stage < AHEAD; ++stage) ask_for_stage(stage);
  }

  BL_INLINE void begin(u32 step, int stage) {
    sync_warp();
    current = &ring[(step * STAGES + stage) % (AHEAD + 1)];
  }

  BL_INLINE void ask(u32 step, int stage) { ask_for_stage(step * STAGES + stage + AHEAD); }

  BL_INLINE Halves octet(int side, int octet) const {
    const int column = octet * GROUP_WIDTH % WIDTH + lane_index() % PARTS * OCTET;
    const u8* mine = (*current)[row_of_side(side)] + column * sizeof(W);
    if constexpr (is_same<W, f16>) {
      const Halves pairs = *reinterpret_cast<const Halves*>(mine);
      const auto pair = [&](int i) {
        return permute_bytes(pairs[i / 2 * 2], pairs[i / 2 * 2 + 1], i % 2 ? 0x7632 : 0x5410);
      };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
    if constexpr (is_same<W, F8_E4M3>) {
      const Octet quads = *reinterpret_cast<const Octet*>(mine);
      const u32 low = permute_bytes(quads[0], 0, 0x3120), high = permute_bytes(quads[1], 0, 0x3120);
      return {widen_float8(low), widen_float8(low >> 16), widen_float8(high), widen_float8(high >> 16)};
    }
    const auto low = reinterpret_cast<const Pack<W, 4>*>(mine)[0], high = reinterpret_cast<const Pack<W, 4>*>(mine)[1];
    const auto pair = [](W first, W second) { return pack_pair<f16>(to_float(first), to_float(second)); };
    return {pair(low[0], low[2]), pair(low[1], low[3]), pair(high[0], high[2]), pair(high[1], high[3])};
  }

 private:
  // Past k, zeros.
  BL_INLINE void ask_for_stage(u32 stage) {
#pragma unroll
    for (int i = 0, row = lane_index() / LANES; i < ROWS / ROWS_AT_ONCE; ++i, row += ROWS_AT_ONCE) {
#pragma unroll
      for (int j = 0, byte = lane_index() % LANES * 16; j < STAGE_BYTES / 16 / LANES; ++j, byte += 16 * LANES) {
        const int from = stage * STAGE_BYTES + byte;
        copy_async(ring[stage % (AHEAD + 1)][row] + byte, first + row * stride + from,
                   (row < rows) & (from < row_bytes));
      }
    }
  }
};

}  // namespace bitlane
