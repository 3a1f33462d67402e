// Gathers short rows into a dense destination, every input at once, so that a warp stores whole sectors.
//
// A block owns some rows of one plane, and has a whole number of rows' worth of threads. So a thread stays in one
// column: it finds its source once, and advances by an add.
#include "gpu/copies/move.h"

namespace bitlane {

constexpr int MOST_COLUMNS = 16, MOST_THREADS = 512;

struct Column {
  const u8* from;
  i64 plane_stride, row_stride;
};

struct Columns {
  Column at[MOST_COLUMNS];
};

// `across` counts the columns, and `blocks` the blocks of a plane.
template <class T, int COUNT>
__global__ void __launch_bounds__(MOST_THREADS)
    short_rows(u8* out, i64 plane_stride, i64 rows, int rows_at_once, const Axis across, const Axis blocks,
               const __grid_constant__ Columns columns) {
  using Word = Pack<T, COUNT>;
  release_next_kernel();
  u32 plane = blockIdx.x, line = threadIdx.x;
  const i64 first_row = i64(blocks.split(plane)) * rows_at_once * WORDS_PER_THREAD;
  const Column column = columns.at[across.split(line)];
  const u8* from = column.from + plane * column.plane_stride + (first_row + line) * column.row_stride;
  Word* to = reinterpret_cast<Word*>(out + plane * plane_stride) + first_row * across.size + threadIdx.x;
  const i64 rows_left = rows - first_row - line;
  wait_for_previous_kernel();

  Word words[WORDS_PER_THREAD] = {};
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i, from += rows_at_once * column.row_stride)
    if (i * rows_at_once < rows_left) words[i] = *reinterpret_cast<const Word*>(from);
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i)
    if (i * rows_at_once < rows_left) to[i * blockDim.x] = words[i];
}

}  // namespace bitlane
