// What the transposes share: squares in registers, and tiles of them.
#pragma once

#include "cpu/copies/loops.h"
#include "cpu/interleave.h"

namespace bitlane {

constexpr int SQUARES = VECTOR_BYTES / SQUARE_BYTES;  // side by side in a vector

// Interleaving row i with row i + SIDE / 2 rotates the bits of (row, column) by one, so log2(SIDE) rounds swap the two.
// The results are stored in order, so rows of under a square may overlap.
template <int WORD, int SIDE = SQUARE_BYTES / WORD>
BL_INLINE void transpose_squares(u8* to, i64 to_stride, auto row_at) {
  Bytes rows[SIDE], mixed[SIDE];
#pragma GCC unroll 16
  for (int row = 0; row < SIDE; ++row) rows[row] = load_as<Bytes>(row_at(row));
#pragma GCC unroll 4
  for (int round = 1; round < SIDE; round *= 2) {
#pragma GCC unroll 8
    for (int row = 0; row < SIDE / 2; ++row) {
      mixed[2 * row] = interleave<WORD, 0>(rows[row], rows[row + SIDE / 2]);
      mixed[2 * row + 1] = interleave<WORD, 1>(rows[row], rows[row + SIDE / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < SIDE; ++row) rows[row] = mixed[row];
  }
#pragma GCC unroll 4
  for (int square = 0; square < SQUARES; ++square)
#pragma GCC unroll 16
    for (int row = 0; row < SIDE; ++row)
      store_as(to + (square * SIDE + row) * to_stride, Vector<unsigned __int128>(rows[row])[square]);
}

// An axis, cut into tiles. A remainder of less than one `step` joins the last tile.
struct Side {
  Axis axis;
  i64 tile, step, tiles = ceil_div(axis.size - step + 1, tile);

  BL_INLINE i64 extent(i64 index) const { return index + 1 < tiles ? tile : axis.size - index * tile; }
  BL_INLINE Axis of_tiles() const { return {tiles, tile * axis.to_stride, tile * axis.from_stride}; }
};

}  // namespace bitlane
