// Products of 16-row matrices in a warp's registers with float16 matrices in shared memory.
#pragma once

#include "gpu/layers/operands.h"

namespace bitlane {

constexpr int TILE = 16;  // the side of the square that a warp multiplies at a time

// A matrix in shared memory, in strips of 64 columns. The 16-byte packs of a strip's row are permuted by the row's
// number, so that one column of eight rows lies in eight different runs of banks.
template <int ROWS, int COLUMNS>
struct alignas(16) Matrix {
  static constexpr int STRIP = 64;
  f16 strips[ceil_div(COLUMNS, STRIP)][ROWS][STRIP];

  BL_INLINE f16* at(u32 row, u32 column) { return &strips[column / STRIP][row][column % STRIP ^ row % 8 * 8]; }

  // The permutation repeats every eight rows, which leaves most of a constant `distance` as an immediate offset.
  BL_INLINE f16* below(u32 row, u32 column, u32 distance) {
    return at(row + distance % 8, column) + distance / 8 * 8 * STRIP;
  }

  // The four pieces of the tile with this corner, DOWN first or across first, and each TRANSPOSED if asked.
  template <bool DOWN, bool TRANSPOSED>
  BL_INLINE void load_tile(u32 (&pieces)[4], u32 row, u32 column) const {
    const u32 lane = lane_index(), inner = lane / 8 % 2 * 8, outer = lane / 16 * 8;
    const u32 start = ((DOWN ? inner : outer) + lane % 8) * STRIP + ((DOWN ? outer : inner) ^ lane % 8 * 8);
    load_pieces<TRANSPOSED>(pieces, strips[column / STRIP][row] + (start ^ column % STRIP));
  }
};

// Of a matrix that `multiply` reads.
constexpr int MATRIX_ALIGNMENT = 1024;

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

template <int TILES>
BL_INLINE Pack<Factor, TILES> rounded(const Sums (&tiles)[TILES]) {
  Pack<Factor, TILES> factors;
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) factors[tile] = tiles[tile].rounded();
  return factors;
}

// A loop that gives `multiply` the same left factor every time must also call this, which changes nothing. The
// assembler of CUDA 13.0 lets another product overwrite the registers of a factor that it sees is constant.
template <int TILES>
BL_INLINE void hide_constancy(Pack<Factor, TILES>& factors) {
#ifdef BL_WARPGROUPS
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) factors[i / 4].pieces[i % 4] ^= blockDim.z - 1;
#endif
}

template <class Matrix>
BL_INLINE Factor load_factor(const Matrix& matrix, int row, int column) {
  Factor factor;
  matrix.template load_tile<true, false>(factor.pieces, row, column);
  return factor;
}

enum Orientation : bool { AS_IT_IS, TRANSPOSED };

// sums += left times the tile with this corner.
template <Orientation HOW, class Matrix>
BL_INLINE void multiply_tile(Sums& sums, const Factor& left, const Matrix& matrix, int row, int column) {
  u32 right[4];
  matrix.template load_tile<HOW == AS_IT_IS, HOW == AS_IT_IS>(right, row, column);
  mma_16x8x16(sums.sides[0], left.pieces, {right[0], right[1]});
  mma_16x8x16(sums.sides[1], left.pieces, {right[2], right[3]});
}

// sums += left times the matrix, in each of a block's WARPS warps at once. `meanwhile` is work to overlap.
template <Orientation HOW, int WARPS, int OUTER, int INNER, class Matrix, class Meanwhile>
BL_INLINE void multiply(Sums (&sums)[OUTER], const Pack<Factor, INNER>& left, const Matrix& matrix,
                        Meanwhile meanwhile) {
  const auto for_tiles = [&](int step, auto visit) {
#pragma unroll
    for (int inner = 0; inner < INNER; ++inner)
#pragma unroll
      for (int outer = 0; outer < OUTER; outer += step)
        visit(sums[outer], left[inner], (HOW ? outer : inner) * TILE, (HOW ? inner : outer) * TILE);
  };
#ifdef BL_WARPGROUPS
  if constexpr (constexpr int STRIP = Matrix::STRIP; WARPS % 4 == 0 && OUTER * TILE % STRIP == 0) {
    const auto issue = [&](Sums& first, const Factor& factor, int row, int column) {
      const int offset = column / STRIP * sizeof(matrix.strips[0]) + (row * STRIP + column % STRIP) * sizeof(f16);
      warpgroup_mma<HOW>(first.sides[0], factor.pieces, &matrix, offset);
    };
    return run_warpgroup<OUTER * Sums::OWNED>(sums[0].sides[0], [&] { for_tiles(STRIP / TILE, issue); }, meanwhile);
  }
#endif
  meanwhile();
  for_tiles(1, [&](Sums& tile, const Factor& factor, int row, int column) {
    multiply_tile<HOW>(tile, factor, matrix, row, column);
  });
}

}  // namespace bitlane
