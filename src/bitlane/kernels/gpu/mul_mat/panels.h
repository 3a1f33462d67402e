// What mat_batch shares with the launches before and after it: its x, how it deals out work, and its results.
#pragma once

#include "gpu/mul_mat/int8.h"

namespace bitlane {

// Pairs as int8, in batches of `size` slots. Empty slots hold anything, which reaches no other slot's sums.
struct Int8Batches {
  TokenStep<true>* x;                                        // [batch][step][slot]
  Measure* measures;                                         // [batch][slot][step]
  const i32 *pair_of_slot, *expert_of_batch, *slot_of_pair;  // from sort_pairs; without them, slots are tokens
  i64 pairs, size, steps;

  BL_INLINE int pair(int slot) const { return pair_of_slot ? pair_of_slot[slot] : slot < pairs ? slot : -1; }
  BL_INLINE TokenStep<true>* step_of(int batch, int step) const { return x + (batch * steps + step) * size; }
  BL_INLINE Measure* measures_of(int slot) const { return measures + slot * steps; }
};

// A panel is the rows that a block takes at once, and a turn is some steps of it. A product's turns are lined up panel
// by panel, and its blocks take equal runs of them. So a block shares at most two panels with others, and leaves its
// totals for those in two places: the first for the panel that it joins, and the second for the one that it begins.
struct Deal {
  i64 turns;                   // of a panel
  i64 shares[Products::MOST];  // the turns of a block, for each product

  BL_INLINE u32 block_of(int product, u32 panel, u32 turn) const {
    return (panel * u32(turns) + turn) / u32(shares[product]);
  }
};

using Gains = Pack<int, 8>;  // of eight rows

// The totals of shared panels: [block][place][slot of any batch][row of the panel].
struct Partials {
  Gains* gains;
  i64 slots, panel_rows;

  BL_INLINE Gains* of(int block, bool begins, int slot) const {
    return gains + ((2 * block + begins) * slots + slot) * (panel_rows / 8);
  }
};

// Eight rows of out from `row` on, where `ranges` are theirs.
BL_INLINE void write_rows(const Product& product, int pair, int row, Token token, const Gains& gains,
                          Pack<u8, 8> ranges, Floats residual) {
#pragma unroll
  for (int i = 0; i < 8; ++i) residual[i] = token.result(gains[i], row_range(ranges[i]), residual[i]);
  product.out.set_eight(pair, row, product.rows, residual);
}

}  // namespace bitlane
