// Transposes through shared memory, so that a warp reads and writes neighbouring words.
//
// Axis 0 (x) is dense in the destination and axis 1 (y) in the source; axes 2 and 3 count their tiles. A block owns
// one tile, and a warp every eighth line of it. Moves with no tiles, such as the state that tokens are joined to, ride
// along in blocks of their own.
//
// A 32-byte sector that two blocks each write part of costs far more than a whole one. So a large tile also reads the
// SKEW lines before it, and each of its rows in the destination starts and ends that much early where a sector does.
#include "gpu/copies/words.h"

namespace bitlane {

constexpr int COPY_WARPS = COPY_THREADS / WARP, SECTOR_BYTES = 32, SMALL_TILE = 32;

template <int TILE, int SKEW, class Word, int PITCH>
BL_INLINE void transpose_tile(const Move& move, u32 block, Word (*tile)[PITCH]) {
  constexpr int ACROSS = TILE / WARP, READS = ceil_div(TILE + SKEW, COPY_WARPS), WRITES = TILE / COPY_WARPS;
  const Axis &x = move.axes[0], &y = move.axes[1];
  const int first_x = move.axes[2].split(block) * TILE - SKEW, first_y = move.axes[3].split(block) * TILE;
  const int lane = lane_index(), warp = threadIdx.x / WARP, rows = int(y.size) - first_y;
  const u32 width = x.size;  // a place before the first is negative, which as an unsigned number is past the last
  const Cursor plane = move.locate(block, 4);
  const u8* from = plane.from + (first_x + warp) * x.from_stride + i64(first_y + lane) * sizeof(Word);
  u8* to = plane.to + (first_y + warp) * y.to_stride + i64(first_x) * sizeof(Word);
  wait_for_previous_kernel();

  Word words[READS][ACROSS];
#pragma unroll
  for (int i = 0; i < READS; ++i, from += COPY_WARPS * x.from_stride)
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) {
      const bool inside = u32(first_x + warp + i * COPY_WARPS) < width && lane + j * WARP < rows;
      words[i][j] = inside ? reinterpret_cast<const Word*>(from)[j * WARP] : Word{};
    }
#pragma unroll
  for (int i = 0; i < READS; ++i)
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) tile[warp + i * COPY_WARPS][lane + j * WARP] = words[i][j];
  __syncthreads();

  const bool is_last = first_x + SKEW + TILE >= width;  // no later tile writes the ends of its rows
#pragma unroll
  for (int i = 0; i < WRITES; ++i, to += COPY_WARPS * y.to_stride) {
    const int row = warp + i * COPY_WARPS;
    if (row >= rows) break;
    const int column = lane + (SKEW ? SKEW - u32(u64(to)) / sizeof(Word) % SKEW : 0);
    const auto write = [&](int at) {
      if (u32(first_x + at) < width) reinterpret_cast<Word*>(to)[at] = tile[at][row];
    };
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) write(column + j * WARP);
    if (SKEW && is_last) write(column + TILE);
  }
}

template <class T, int COUNT, int LARGE_TILE, int CAPACITY>
__global__ void __launch_bounds__(COPY_THREADS)
    tiled_transpose(const __grid_constant__ Moves<CAPACITY> moves, bool is_large) {
  using Word = Pack<T, COUNT>;
  constexpr int SKEW = SECTOR_BYTES / sizeof(Word);
  constexpr int PADDING = greater<int>(1, 4 / sizeof(Word));  // puts the words of a column in different banks
  __shared__ Word tile[LARGE_TILE + greater(SKEW, COPY_WARPS)][LARGE_TILE + PADDING];

  release_next_kernel();
  u32 block;
  const Move& move = moves.find(block);
  if (!move.own_axes) return move_words(move, block);
  if (is_large) return transpose_tile<LARGE_TILE, SKEW>(move, block, tile);
  transpose_tile<SMALL_TILE, 0>(move, block, tile);
}

}  // namespace bitlane
