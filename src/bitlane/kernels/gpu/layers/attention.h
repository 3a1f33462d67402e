// What the two kernels of flash attention (Dao, 2023) share.
//
// The queries of one key head are the rows of a matrix, token by token. A block owns ROWS of these, and one split of
// their keys, which come in batches through a ring of SLOTS buffers. The grid is (key heads, blocks of rows, splits).
// How many splits have work depends on the position. Each leaves its parts for attention_merge.cu.
#pragma once

#include "gpu/layers/attention_part.h"
#include "gpu/layers/tiles.h"

namespace bitlane {

template <int SIZE>
struct AttentionOperands {
  Heads<const float> q;
  Rows<const f16> keys, values;  // a dense (capacity, SIZE) for each key head
  const int* position;
  Parts<SIZE> parts;
  alignas(8) int tokens;
};

// Keys are read in whole runs of RUN, which divides BATCH. A split gets at least LEAST_SHARE, which is whole runs.
template <int SIZE, int GROUP, int ROWS, int THREADS, int BATCH, int SLOTS, int RUN, int LEAST_SHARE>
struct AttentionBlock {
  using Batch = Matrix<BATCH, SIZE>;
  // In a sweep over a matrix, a thread owns the same eight columns of every STEP-th row.
  static constexpr int ACROSS = SIZE / 8, STEP = THREADS / ACROSS;

  const AttentionOperands<SIZE>& io;
  Batch* const ring;
  const int top = threadIdx.x % THREADS / ACROSS, column = threadIdx.x % ACROSS * 8;
  const int first_row = (gridDim.y - 1 - blockIdx.y) * ROWS;  // the last rows see the most keys, so they start first
  const int rows = lesser(ROWS, (io.tokens * GROUP) - first_row);
  int position, begin, end;

  static BL_INLINE float score_scale() { return LOG2_E * fast_rsqrt(SIZE); }

  BL_INLINE int token_of(int row) const { return u32(first_row + row) / GROUP; }
  BL_INLINE int head_of(int row) const { return blockIdx.x * GROUP + u32(first_row + row) % GROUP; }

  template <class T>
  BL_INLINE T* row_in(Heads<T> heads, int row) const {
    return heads[token_of(row)][head_of(row)];
  }

  // Calls `visit(n, row)` for this thread's share of the first `count` rows, which is at most MOST.
  template <int MOST, class Visit>
  BL_INLINE void sweep(int count, Visit visit) const {
#pragma unroll
    for (int n = 0; n < ceil_div(MOST, STEP); ++n)
      if (const int row = n * STEP + top; top < STEP && row < count) visit(n, row);
  }

  // ---- The ring. Even turns are keys, and odd turns their values.

  BL_INLINE int first_key(u32 turn) const { return begin + turn / 2 * BATCH; }
  BL_INLINE bool has(int turn) const { return first_key(turn) < end; }
  BL_INLINE int keys_in(int turn) const { return RUN == BATCH ? BATCH : lesser(BATCH, end - first_key(turn)); }

  // Fills the ring, unless this split has no work.
  BL_INLINE bool start(int first_position) {
    position = first_position;
    const u32 length = position + io.tokens;
    const u32 share = length <= gridDim.z * LEAST_SHARE ? LEAST_SHARE : ceil_div(length, gridDim.z * RUN) * RUN;
    begin = blockIdx.z * share, end = lesser<int>(position + token_of(rows - 1) + 1, begin + share);
    if (begin >= length) return false;
#pragma unroll 1
    for (int turn = 0; turn < SLOTS; ++turn) fetch(turn);
    const bool is_last = begin + share >= length;
    if (io.parts.count && is_last && blockIdx.x + blockIdx.y + threadIdx.x == 0) *io.parts.count = blockIdx.z + 1;
    return true;
  }

  BL_INLINE void fetch(u32 turn) const {
    if (has(turn)) {
      const f16* cached = (turn % 2 ? io.values[blockIdx.x] : io.keys[blockIdx.x]) + threadIdx.x * 8;
      Batch& slot = ring[turn % SLOTS];
#pragma unroll 1
      for (int first = 0; first < keys_in(turn); first += RUN) {
        const f16* from = element(cached, (first_key(turn) + first) * SIZE);
        sweep<RUN>(RUN,
                   [&](int n, int) { copy_async(slot.below(top, column, first + n * STEP), from + n * STEP * SIZE); });
      }
    }
    commit_copies();
  }

  // Each call must be followed by a refill.
  BL_INLINE const Batch& take(u32 turn) const {
    wait_for_copies<SLOTS - 2>();
    if constexpr (ROWS > TILE) publish_to_warpgroups();
    __syncthreads();
    return ring[turn % SLOTS];
  }

  // Fetches into the slot that the turn before has left.
  BL_INLINE void refill(int turn) const {
    if (turn > 0) fetch(turn - 1 + SLOTS);
  }

  // ---- A warp's tiles, whose rows start at `warp_row`. A lane has a share in two rows, one in each half.

  template <int TILES>
  BL_INLINE void mask(Sums (&scores)[TILES], int warp_row, int first_key) const {
    const int seen[2] = {position + token_of(warp_row + Sums::row_of(0)) - first_key,
                         position + token_of(warp_row + Sums::row_of(2)) - first_key};
    for_each_sum(scores, [&](float& score, int half, int key) { score = key > seen[half] ? MASKED : score; });
  }

  // The tiles lie SPACING columns apart, from `first_column` on.
  template <int SPACING, int TILES>
  BL_INLINE void write_parts(const Sums (&results)[TILES], int warp_row, int first_column, const float (&highest)[2],
                             const float (&totals)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row + Sums::row_of(2 * half);
      if (row >= rows) continue;
      Part<SIZE>& part =
          io.parts.of_splits[(blockIdx.z * io.tokens + token_of(row)) * gridDim.x * GROUP + head_of(row)];
      // Some score has weight one, so the bound acts only on a row that saw no key.
      const float total = fmaxf(totals[half], 0.5f), scale = fast_reciprocal(total);
      if (first_column + Sums::column_of(0) == 0) part.log_weight = highest[half] + fast_log2(total);
      u32* const own = part.pairs + (first_column + Sums::column_of(0)) / 2;
#pragma unroll
      for (int side = 0; side < 2 * TILES; ++side) {
        const float* pair = results[side / 2].sides[side % 2] + 2 * half;
        if (const int offset = side / 2 * SPACING + side % 2 * 8; first_column + offset < SIZE)
          own[offset / 2] = pack_pair<f16>(pair[0] * scale, pair[1] * scale);
      }
    }
  }
};

}  // namespace bitlane
