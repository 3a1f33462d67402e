// Products of 16-row matrices in a warp's registers with float16 matrices in shared memory.
#pragma once

#include "gpu/layers/operands.h"

namespace bitlane {

constexpr int TILE = 16;  // the side of the square that a warp multiplies at a time

// A row of a matrix in shared memory. Eight of them start in eight different runs of four banks.
template <int SIZE>
struct alignas(16) PaddedRow {
  f16 at[SIZE];
  float spare[4];
};

// A tile as the left factor of a product, in the order of mma_16x8x16.
struct Factor {
  u32 pieces[4];
};

// A tile of sums. A lane holds eight: two neighbouring columns in each of the tile's four quarters.
struct Sums {
  float sides[2][4];

  static constexpr int OWNED = 8;
  static BL_INLINE int half_of(int i) { return i / 2 % 2; }  // the upper rows or the lower
  static BL_INLINE int row_of(int i) { return half_of(i) * 8 + lane_index() / 4; }
  static BL_INLINE int column_of(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

  BL_INLINE float& operator[](int i) { return sides[i / 4][i % 4]; }
  BL_INLINE float operator[](int i) const { return sides[i / 4][i % 4]; }

  // The sums of one product lie in just the lanes that need them as a factor of the next.
  BL_INLINE Factor rounded() const {
    Factor factor;
#pragma unroll
    for (int p = 0; p < 4; ++p) factor.pieces[p] = pack_pair<f16>((*this)[2 * p], (*this)[2 * p + 1]);
    return factor;
  }
};

// Calls `visit(sum, half, column)` for all that this lane holds of a row of tiles.
template <int TILES, class Visit>
BL_INLINE void for_each_sum(Sums (&tiles)[TILES], Visit visit) {
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int i = 0; i < Sums::OWNED; ++i) visit(tiles[tile][i], Sums::half_of(i), tile * TILE + Sums::column_of(i));
}

template <int COUNT>
BL_INLINE Pack<f16, COUNT> to_halves(const Pack<float, COUNT>& values, float scale) {
  Pack<u32, COUNT / 2> pairs;
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i) pairs[i] = pack_pair<f16>(values[2 * i] * scale, values[2 * i + 1] * scale);
  return bit_cast<Pack<f16, COUNT>>(pairs);
}

// Below, a tile in shared memory is 16 `rows` from `column` on.
template <class Row>
BL_INLINE Factor load_factor(const Row* rows, int column) {
  Factor factor;
  load_pieces(factor.pieces, rows[lane_index() % 16].at + column + lane_index() / 16 * 8);
  return factor;
}

BL_INLINE void multiply_pieces(Sums& sums, const Factor& left, const u32 (&right)[4]) {
  mma_16x8x16(sums.sides[0], left.pieces, {right[0], right[1]});
  mma_16x8x16(sums.sides[1], left.pieces, {right[2], right[3]});
}

// sums += left times the tile.
template <class Row>
BL_INLINE void multiply(Sums& sums, const Factor& left, const Row* rows, int column) {
  u32 right[4];
  load_pieces<true>(right, rows[lane_index() % 16].at + column + lane_index() / 16 * 8);
  multiply_pieces(sums, left, right);
}

// sums += left times the tile's transpose.
template <class Row>
BL_INLINE void multiply_transposed(Sums& sums, const Factor& left, const Row* rows, int column) {
  u32 right[4];
  load_pieces(right, rows[lane_index() / 16 * 8 + lane_index() % 8].at + column + lane_index() / 8 % 2 * 8);
  multiply_pieces(sums, left, right);
}

}  // namespace bitlane
