// What the two kernels of flash attention (Dao, 2023) share.
//
// The queries of one key head are the rows of a matrix, token by token. A block owns ROWS of these, and one split of
// their keys, which come in batches through a ring of SLOTS buffers. If several splits had work, the last block to
// finish merges their parts. The grid is (key heads, blocks of rows, splits).
#pragma once

#include "gpu/layers/arrivals.h"
#include "gpu/layers/attention_parts.h"

namespace bitlane {

template <int SIZE>
struct AttentionOperands {
  Heads<float> out;
  Heads<const float> q, gate;
  Rows<const f16> keys, values;  // a dense (capacity, SIZE) for each key head
  const int* position;
  Part<SIZE>* parts;  // ROWS for each block
  int* arrivals;
  alignas(8) int tokens;
};

// Up to MOST_UNSPLIT keys are left to one split, which then needs no merging. More are shared out evenly.
template <int SIZE, int GROUP, int ROWS, int THREADS, int BATCH, int SLOTS, int MOST_UNSPLIT>
struct AttentionBlock {
  using Batch = Matrix<BATCH, SIZE>;
  // In a sweep over a matrix, a thread owns the same eight columns of every STEP-th row.
  static constexpr int ACROSS = SIZE / 8, STEP = THREADS / ACROSS;

  const AttentionOperands<SIZE>& io;
  Batch* const ring;
  const int top = threadIdx.x % THREADS / ACROSS, column = threadIdx.x % ACROSS * 8;
  const int first_row = (gridDim.y - 1 - blockIdx.y) * ROWS;  // the last rows see the most keys, so they start first
  const int rows = lesser(ROWS, io.tokens* GROUP - first_row);
  int position, splits, begin, end;

  static BL_INLINE float score_scale() { return LOG2_E * fast_rsqrt(SIZE); }

  BL_INLINE int token_of(int row) const { return u32(first_row + row) / GROUP; }

  template <class T>
  BL_INLINE T* row_in(Heads<T> heads, int row) const {
    return heads[token_of(row)][blockIdx.x * GROUP + u32(first_row + row) % GROUP];
  }

  // Calls `visit(n, row)` for this thread's share of COUNT rows from `first` on, short of `end`.
  template <int COUNT, class Visit>
  BL_INLINE void sweep(int first, int end, Visit visit) const {
#pragma unroll
    for (int n = 0; n < ceil_div(COUNT, STEP); ++n)
      if (const int row = first + n * STEP + top; top < STEP && row < end && row < first + COUNT) visit(n, row);
  }

  template <int COUNT>
  using Swept = Pack<Pack<float, 8>, ceil_div(COUNT, STEP)>;

  // This thread's share of COUNT rows of an operand, if it is present.
  template <int COUNT>
  BL_INLINE Swept<COUNT> load_rows(Heads<const float> heads, int first = 0) const {
    Swept<COUNT> values;
    if (heads) sweep<COUNT>(first, rows, [&](int n, int row) { values[n] = load<8>(row_in(heads, row) + column); });
    return values;
  }

  // ---- The ring. Even turns are keys, and odd turns their values.

  // Keys are read in whole runs. When decoding, most of a batch may lie past the last token, so runs are shorter.
  static constexpr int RUN = ROWS > TILE ? BATCH : lesser(BATCH, SIZE > 128 ? 32 : SIZE > 64 ? 64 : 128);
  static constexpr int LEAST_RUNS = ROWS > TILE ? 4 : SIZE > 128 ? 2 : 1;  // that are worth merging one more part

  BL_INLINE int first_key(u32 turn) const { return begin + turn / 2 * BATCH; }
  BL_INLINE bool has(int turn) const { return first_key(turn) < end; }
  BL_INLINE int keys_in(int turn) const { return RUN == BATCH ? BATCH : lesser(BATCH, end - first_key(turn)); }

  // Fills the ring, unless this split has no work.
  BL_INLINE bool start(int first_position) {
    position = first_position;
    const u32 length = position + token_of(rows - 1) + 1;
    u32 share = length;
    splits = 1;
    if (length > MOST_UNSPLIT) {
      share = greater<u32>(LEAST_RUNS, ceil_div(length, gridDim.z * RUN)) * RUN;
      splits = ceil_div(length, share);
    }
    if (blockIdx.z >= splits) return false;
    begin = blockIdx.z * share, end = lesser(length, begin + share);
#pragma unroll 1
    for (int turn = 0; turn < SLOTS; ++turn) fetch(turn);
    return true;
  }

  BL_INLINE void fetch(u32 turn) const {
    if (has(turn)) {
      const f16* cached = (turn % 2 ? io.values[blockIdx.x] : io.keys[blockIdx.x]) + threadIdx.x * 8;
      Batch& slot = ring[turn % SLOTS];
#pragma unroll 1
      for (int first = 0; first < keys_in(turn); first += RUN) {
        const f16* from = element(cached, (first_key(turn) + first) * SIZE);
        sweep<RUN>(0, RUN,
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

  template <int TILES>
  BL_INLINE void mask(Sums (&scores)[TILES], int first_key, int first_row) const {
    const int seen[2] = {position + token_of(first_row + Sums::row_of(0)) - first_key,
                         position + token_of(first_row + Sums::row_of(2)) - first_key};
    for_each_sum(scores, [&](float& score, int half, int key) { score = key > seen[half] ? MASKED : score; });
  }

  // ---- The result

  // The blocks that own the same rows.
  BL_INLINE int team() const { return blockIdx.y * gridDim.x + blockIdx.x; }
  BL_INLINE Part<SIZE>* team_parts() const { return io.parts + team() * gridDim.z * ROWS; }
  BL_INLINE Part<SIZE>* own_parts() const { return team_parts() + blockIdx.z * ROWS; }
  BL_INLINE bool is_last_of_team() const { return is_last_to_arrive(io.arrivals + team(), splits); }

  // Merges, gates and stores COUNT rows from `first` on.
  template <int COUNT, int PARTS_AT_ONCE>
  BL_INLINE void finish(int first, const Swept<COUNT>& gates, const Part<SIZE>* parts, int count) const {
    sweep<COUNT>(first, rows, [&](int n, int row) {
      Merged<PARTS_AT_ONCE> merged(parts + row, count, ROWS, column);
      merged.scale(fast_reciprocal(merged.total));
      if (io.gate)
#pragma unroll
        for (int i = 0; i < 8; ++i) merged.sums[i] *= sigmoid(gates[n][i]);
      store(row_in(io.out, row) + column, merged.sums);
    });
  }
};

}  // namespace bitlane
