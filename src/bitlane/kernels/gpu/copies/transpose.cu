// Transposes through shared memory, so that a warp reads and writes neighbouring words.
//
// Axis 0 (x) is dense in the destination and axis 1 (y) in the source; axes 2 and 3 count their tiles. A block owns
// one tile. Tiles follow each other along x, so that the two halves of a sector on a tile's edge meet in L2.
// Moves with no tiles, such as the state that tokens are joined to, ride along in blocks of their own.
#include "gpu/copies/move.h"

namespace bitlane {

template <class T, int COUNT, int TILE, int CAPACITY>
__global__ void __launch_bounds__(COPY_THREADS) tiled_transpose(const __grid_constant__ Moves<CAPACITY> moves) {
  using Word = Pack<T, COUNT>;
  constexpr int LINES_AT_ONCE = COPY_THREADS / TILE, PASSES = TILE / LINES_AT_ONCE;
  constexpr int PADDING = sizeof(Word) < 4 ? 4 / sizeof(Word) : 1;  // puts the words of a column in different banks
  __shared__ Word tile[TILE][TILE + PADDING];

  release_next_kernel();
  u32 block;
  const Move& move = moves.find(block);
  if (!move.own_axes) return move_packs<T, T, COUNT>(move, block);

  const Axis &x = move.axes[0], &y = move.axes[1];
  const u32 first_x = move.axes[2].split(block) * TILE, first_y = move.axes[3].split(block) * TILE;
  const int width = u32(x.size) - first_x, height = u32(y.size) - first_y;
  const int along = threadIdx.x % TILE, line = threadIdx.x / TILE;
  const Cursor plane = move.locate(block, 4);
  const u8* from = plane.from + (first_x + line) * x.from_stride + (first_y + along) * sizeof(Word);
  u8* to = plane.to + (first_y + line) * y.to_stride + (first_x + along) * sizeof(Word);
  const int lines_to_read = along < height ? width - line : 0, lines_to_write = along < width ? height - line : 0;
  wait_for_previous_kernel();

  Word words[PASSES] = {};
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass, from += LINES_AT_ONCE * x.from_stride)
    if (pass * LINES_AT_ONCE < lines_to_read) words[pass] = *reinterpret_cast<const Word*>(from);
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) tile[line + pass * LINES_AT_ONCE][along] = words[pass];
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass, to += LINES_AT_ONCE * y.to_stride)
    if (pass * LINES_AT_ONCE < lines_to_write) *reinterpret_cast<Word*>(to) = tile[along][line + pass * LINES_AT_ONCE];
}

}  // namespace bitlane
