// What the two kernels of flash attention (Dao, 2023) share.
//
// A span's queries of one key head are the rows of a matrix, token by token. A block works on ROWS of these, which lie
// in one page, and on a run of the parts of their keys. These come in batches through a ring of SLOTS buffers. What
// each part gives is left for attention_merge.cu.
#pragma once

#include "common/q8_cache.h"
#include "gpu/layers/attention_part.h"
#include "gpu/layers/tiles.h"

namespace bitlane {

template <int SIZE, int UNIT>
struct AttentionOperands {
  Heads<const float> q;
  Cache<const f16> keys, values;
  Batch batch;
  Parts<SIZE, UNIT> parts;
  float scale;
};

// A head of more than 256 has two sides of whole strips, each of which a prompt gives to warps of its own.
template <int SIZE>
constexpr int SIDES = SIZE > 256 ? 2 : 1;
template <int SIZE>
constexpr int PADDED = SIZE > 256 ? (SIZE + 127) / 128 * 128 : SIZE;

// A batch of an 8-bit cache arrives as it is stored, and is decoded into a matrix that all slots share.
template <int SIZE, int BATCH, int SLOTS, bool Q8_KEYS, bool Q8_VALUES>
struct alignas(16) Ring {
  using Keys = Matrix<BATCH, PADDED<SIZE> >;
  struct Codes {
    u8 codes[BATCH][SIZE];
    f16 scales[BATCH][q8_blocks(SIZE)];
  };
  static constexpr int DECODED = Q8_KEYS || Q8_VALUES, SLOT_BYTES = Q8_KEYS && Q8_VALUES ? sizeof(Codes) : sizeof(Keys);
  static constexpr int MATRICES = DECODED ? 1 : SLOTS;  // that lie at the start, and hold nothing else

  u8 bytes[DECODED * sizeof(Keys) + SLOTS * SLOT_BYTES];

  static BL_INLINE bool is_q8(u32 turn) { return Q8_KEYS == Q8_VALUES ? Q8_KEYS : turn % 2 == Q8_VALUES; }
  BL_INLINE Keys* matrices() { return reinterpret_cast<Keys*>(bytes); }

  template <class T>
  BL_INLINE T& slot(u32 turn) {
    return *reinterpret_cast<T*>(bytes + DECODED * sizeof(Keys) + turn % SLOTS * SLOT_BYTES);
  }
};

// A code under the byte 0x64 is the float16 1024 + code, from which its level is one exact subtraction away.
BL_INLINE Pack<u32, 4> decode_q8(Pack<u32, 2> codes, f16 scale) {
  const u32 scales = 0x10001u * bit_cast<u16>(scale), ones = pack_pair<f16>(1, 1);
  const u32 offsets = pack_pair<f16>(-1024 - Q8_ZERO, -1024 - Q8_ZERO);
  Pack<u32, 4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 raised = permute_bytes(codes[i / 2], 0x64, i % 2 ? 0x4342 : 0x4140);
    pairs[i] = fma_pairs(fma_pairs(raised, ones, offsets), scales, 0);
  }
  return pairs;
}

// Keys are read in whole runs of RUN. A batch of them never reaches into the next part.
template <int SIZE, int GROUP, int ROWS, int THREADS, int BATCH, int SLOTS, int RUN, int UNIT, class Ring>
struct AttentionBlock {
  static_assert(PAGE % RUN == 0, "a run is one piece of memory");
  static_assert(BATCH % RUN == 0 && UNIT % RUN == 0);
  using Keys = typename Ring::Keys;
  using Codes = typename Ring::Codes;
  // In a sweep over a matrix, a thread owns the same eight columns of every STEP-th row.
  static constexpr int ACROSS = SIZE / 8, STEP = THREADS / ACROSS;

  const AttentionOperands<SIZE, UNIT>& io;
  Ring& ring;
  const Span span;  // as the window has narrowed it
  const int key_head, first_row, first_part, last_part;
  const int top = threadIdx.x % THREADS / ACROSS, column = threadIdx.x % ACROSS * 8;
  const int rows = lesser(ROWS, (span.length * GROUP) - first_row);
  const int part_keys = io.parts.keys_in_part(position_of(0));
  const int end = lesser(position_of(rows - 1) + 1, (last_part * part_keys));

  BL_INLINE float score_scale() const { return LOG2_E * io.scale; }

  BL_INLINE int token_of(int row) const { return span.first + u32(first_row + row) / GROUP; }
  BL_INLINE int position_of(int row) const { return span.position + u32(first_row + row) / GROUP; }
  BL_INLINE int head_of(int row) const { return key_head * GROUP + u32(first_row + row) % GROUP; }

  template <class T>
  BL_INLINE T* row_in(Heads<T> heads, int row) const {
    return heads[token_of(row)][head_of(row)];
  }

  BL_INLINE const f16* cell(Cache<const f16> cache, int key) const {
    return cache.cell(io.batch.pages(span.table), key_head, key, SIZE);
  }

  // Calls `visit(n, row)` for this thread's share of the first `count` rows, which is at most MOST.
  template <int MOST, class Visit>
  BL_INLINE void sweep(int count, Visit visit) const {
#pragma unroll
    for (int n = 0; n < ceil_div(MOST, STEP); ++n)
      if (const int row = n * STEP + top; top < STEP && row < count) visit(n, row);
  }

  // ---- The ring. Even turns are keys, and odd turns their values.

  BL_INLINE u32 batches_in_part() const { return ceil_div<u32>(part_keys, BATCH); }
  BL_INLINE int part_of(u32 turn) const { return first_part + turn / 2 / batches_in_part(); }
  BL_INLINE int first_key(u32 turn) const {
    if constexpr (UNIT % BATCH == 0) return first_part * part_keys + turn / 2 * BATCH;
    return part_of(turn) * part_keys + turn / 2 % batches_in_part() * BATCH;
  }
  BL_INLINE bool has(int turn) const { return first_key(turn) < end; }
  BL_INLINE int keys_in(int turn) const {
    return RUN == BATCH ? BATCH : lesser(BATCH, lesser(end, (part_of(turn) + 1) * part_keys) - first_key(turn));
  }

  BL_INLINE void fill_ring() const {
#pragma unroll 1
    for (int turn = 0; turn < SLOTS; ++turn) fetch(turn);
  }

  // Cells past the end become zeros: they may hold NaN, which a weight of zero would not hide.
  BL_INLINE void fetch(u32 turn) const {
    if (has(turn) && Ring::is_q8(turn)) {
      fetch_codes(turn);
    } else if (has(turn)) {
      Keys& slot = ring.template slot<Keys>(turn);
#pragma unroll 1
      for (int first = 0; first < keys_in(turn); first += RUN) {
        const int key = first_key(turn) + first;
        const f16* from = cell(turn % 2 ? io.values : io.keys, key) + threadIdx.x * 8;
        sweep<RUN>(RUN, [&](int n, int row) {
          copy_async(slot.below(top, column, first + n * STEP), from + n * STEP * SIZE, row < end - key);
        });
      }
    }
    commit_copies();
  }

  template <int BYTES>
  static BL_INLINE void copy_run(void* to, const void* from) {
#pragma unroll
    for (int n = 0; n < ceil_div(BYTES, 16 * THREADS); ++n) {
      const int at = 16 * (n * THREADS + threadIdx.x);
      copy_async_if(at < BYTES, static_cast<u8*>(to) + at, static_cast<const u8*>(from) + at);
    }
  }

  BL_INLINE void fetch_codes(u32 turn) const {
    Codes& slot = ring.template slot<Codes>(turn);
#pragma unroll 1
    for (int first = 0; first < keys_in(turn); first += RUN) {
      const auto cache = turn % 2 ? io.values : io.keys;
      const Q8Cells from = Q8Cells::at(cache, io.batch.pages(span.table), key_head, first_key(turn) + first, SIZE);
      copy_run<RUN * sizeof *slot.codes>(slot.codes[first], from.codes);
      copy_run<RUN * sizeof *slot.scales>(slot.scales[first], from.scales);
    }
  }

  // Here a scale of zero clears the cells past the end.
  BL_INLINE void decode(u32 turn) const {
    const Codes& slot = ring.template slot<Codes>(turn);
    const int count = keys_in(turn), known = end - first_key(turn);
#pragma unroll 1
    for (int first = 0; first < count; first += RUN) {
      sweep<RUN>(RUN, [&](int n, int row) {
        const f16 scale = slot.scales[first + row][column / Q8_BLOCK];
        const auto codes = load<2>(reinterpret_cast<const u32*>(slot.codes[first + row] + column));
        f16* const to = ring.matrices()->below(top, column, first + n * STEP);
        store(reinterpret_cast<u32*>(to), decode_q8(codes, first + row < known ? scale : f16{}));
      });
    }
  }

  // Each call must be followed by a refill.
  BL_INLINE const Keys& take(u32 turn) const {
    wait_for_copies<SLOTS - 2>();
    if (Ring::is_q8(turn)) __syncthreads(), decode(turn);
    if constexpr (ROWS > TILE) publish_to_warpgroups();
    __syncthreads();
    return Ring::is_q8(turn) ? *ring.matrices() : ring.template slot<Keys>(turn);
  }

  // Fetches into the slot that the turn before has left.
  BL_INLINE void refill(int turn) const {
    if (turn > 0) fetch(turn - 1 + SLOTS);
  }

  // ---- A warp's tiles, whose rows start at `warp_row`. A lane has a share in two rows, one in each half.

  template <int TILES>
  BL_INLINE void mask(Sums (&scores)[TILES], int warp_row, int first_key) const {
    const int seen[2] = {position_of(warp_row + Sums::row_of(0)) - first_key,
                         position_of(warp_row + Sums::row_of(2)) - first_key};
    for_each_sum(scores, [&](float& score, int half, int key) {
      score = io.parts.window.reaches(seen[half] - key) ? score : MASKED;
    });
  }

  // The tiles lie SPACING columns apart, from `first_column` on.
  template <int SPACING, int TILES>
  BL_INLINE void write_part(int index, const Sums (&results)[TILES], int warp_row, int first_column,
                            const float (&highest)[2], const float (&totals)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row + Sums::row_of(2 * half);
      if (row >= rows) continue;
      Part<SIZE>& part =
          io.parts.of_queries[(index * io.batch.rows + token_of(row)) * io.keys.heads * GROUP + head_of(row)];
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
