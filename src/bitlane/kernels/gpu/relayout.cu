// Takes packed weights from the CPU's layout to the GPU's. One kernel serves every type, as the way there is data.
//
// Both layouts keep 256 weights of some rows together in a tile, and give every row of it the same bits. A block owns
// 256 weights of 32 rows. It sorts the bytes of their old tiles by row, moves each row's bits, a row to a lane, and
// deals the bytes out to the new tiles. backends/gpu/relayout.py makes the tables.
#include "gpu/intrinsics.h"

namespace bitlane {

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int PITCH = 73;  // words for a row. It is odd, so that lanes use different banks.

// The tiles of ROWS rows follow each other along those rows, and make a band. Sizes count words.
template <int ROWS>
struct Tiles {
  u32* words;
  const Pack<u16, 4>* places;  // for each word of a tile: where its bytes are among the sorted rows
  i64 tile_size, band_size, bands;

  // Calls `visit(word, sorted, places)` for the words of this block's tiles. Those past the matrix are null.
  template <class Visit>
  BL_INLINE void sweep(u32 (*rows)[PITCH], Visit visit) const {
    const i64 first_band = blockIdx.y * (WARP / ROWS), start = blockIdx.x * tile_size;
    u32* const first = words + (blockIdx.z * bands + first_band) * band_size + start;
    for (int index = threadIdx.x; index < tile_size; index += THREADS) {
      const Pack<u16, 4> own = places[index];
#pragma unroll
      for (int band = 0; band < WARP / ROWS; ++band) {
        const bool exists = first_band + band < bands && start + index < band_size;
        visit(exists ? first + band * band_size + index : nullptr, reinterpret_cast<u8*>(rows[band * ROWS]), own);
      }
    }
  }
};

// A new word is a constant, xor some masked and rotated old ones. That also covers flipped bits and running parities.
struct Moves {
  struct alignas(8) Move {
    u32 mask;
    u16 from, rotation;
  };
  const Move* moves;
  const u32 *firsts, *constants;  // for each new word; one more `first` ends the last
  i64 words;

  BL_INLINE u32 word(int index, const u32* row) const {
    u32 value = constants[index];
    for (u32 at = firsts[index], end = firsts[index + 1]; at < end; ++at) {
      const Move move = moves[at];
      const u32 bits = row[move.from] & move.mask;
      value ^= bits << move.rotation | bits >> (-move.rotation & 31);
    }
    return value;
  }
};

BL_INLINE bool is_among(int expert, const i32* ids, int count) {
  bool found = false;
  for (int index = lane_index(); index < count; index += WARP) found |= ids[index] == expert;
  return ballot(found);
}

// The grid is (tiles of a band, rows / 32, matrices). With `ids`, only the experts among them are read.
template <int OLD_ROWS, int NEW_ROWS>
__global__ void __launch_bounds__(THREADS)
    relayout(Tiles<NEW_ROWS> to, Tiles<OLD_ROWS> from, Moves moves, const i32* ids, int id_count) {
  __shared__ u32 before[WARP][PITCH], after[WARP][PITCH];
  wait_for_previous_kernel();
  if (ids && !is_among(blockIdx.z, ids, id_count)) return;

  from.sweep(before, [](const u32* word, u8* sorted, Pack<u16, 4> places) {
    const u32 value = word ? load_streaming(word) : 0;
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) sorted[places[byte]] = value >> 8 * byte;
  });
  __syncthreads();
  for (int index = threadIdx.x / WARP; index < moves.words; index += WARPS)
    after[lane_index()][index] = moves.word(index, before[lane_index()]);
  __syncthreads();
  to.sweep(after, [](u32* word, const u8* sorted, Pack<u16, 4> places) {
    u32 value = 0;
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) value |= u32(sorted[places[byte]]) << 8 * byte;
    if (word) *word = value;
  });
}

}  // namespace bitlane
