// Gathers short rows into a dense destination, every input at once, so that a warp stores whole sectors.
//
// A block owns some rows of one plane, with x across the columns. So a thread stays in one column: it finds its
// source once, and advances by an add.
#include "gpu/copies/move.h"

namespace bitlane {

constexpr int MOST_COLUMNS = 16, MOST_THREADS = 512;

// Neighbouring columns whose sources are evenly spaced. As a rule that is all of one input's.
struct Band {
  const u8* from;
  i64 plane_stride, row_stride, column_stride;
  i64 columns;
};

struct Bands {
  Band at[MOST_COLUMNS];
};

template <class T, int COUNT>
__global__ void __launch_bounds__(MOST_THREADS)
    short_rows(u8* out, i64 plane_stride, i64 rows, i64 rows_per_block, const __grid_constant__ Bands bands) {
  using Word = Pack<T, COUNT>;
  release_next_kernel();
  const i64 row = blockIdx.x * rows_per_block + threadIdx.y;
  // Lanes that index the parameters differently are served one by one, so all of them look at every band.
  const u8* from = nullptr;
  i64 advance = 0;
#pragma unroll 1
  for (u32 index = 0, first = 0; first < blockDim.x; first += bands.at[index++].columns) {
    const Band& band = bands.at[index];
    if (threadIdx.x < first) continue;
    from =
        band.from + blockIdx.y * band.plane_stride + row * band.row_stride + (threadIdx.x - first) * band.column_stride;
    advance = blockDim.y * band.row_stride;
  }
  Word* to = reinterpret_cast<Word*>(out + blockIdx.y * plane_stride) + row * blockDim.x + threadIdx.x;
  const int rows_left = lesser(rows - row, rows_per_block - threadIdx.y);
  wait_for_previous_kernel();

  Word words[WORDS_PER_THREAD] = {};
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i, from += advance)
    if (i * int(blockDim.y) < rows_left) words[i] = *reinterpret_cast<const Word*>(from);
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i)
    if (i * int(blockDim.y) < rows_left) to[i * blockDim.y * blockDim.x] = words[i];
}

}  // namespace bitlane
