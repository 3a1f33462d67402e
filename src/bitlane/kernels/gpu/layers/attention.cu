// Flash attention (Dao, 2023) on tensor cores, for prompts and for decoding.
//
// The queries that share a key head are the rows of one matrix, token by token. A block owns some of these rows and one
// split of the keys. Its warps are ROW_WARPS down, with 16 rows each, by KEY_WARPS across, with WARP_KEYS keys of each
// batch. A prompt wants them all down, and a single token all across. Batches of keys and of values take turns in a
// ring of SLOTS buffers.
//
// Each warp ends with a part: the result over its keys alone, and the logarithm of their total weight. Parts are merged
// in a fixed order, first within the block and then, if several splits had work, by the last block to finish.
#include "gpu/layers/arrivals.h"
#include "gpu/layers/tiles.h"

namespace bitlane {

// Scores are powers of two. This one weighs nothing, and unlike an infinity it can be subtracted from itself.
constexpr float NO_SCORE = -1e30f, MASKED = 2 * NO_SCORE;

// A part is an average of float16 values, so it fits that type too. Its log weight rides in the row's padding.
template <int SIZE>
BL_INLINE float& log_weight(PaddedRow<SIZE>& part) {
  return part.spare[0];
}

// Eight columns of the weighted average of `count` parts, which are loaded AT_ONCE.
template <int AT_ONCE>
struct Merged {
  Pack<float, 8> sums = {};
  float highest = NO_SCORE, total = 0;

  template <int SIZE>
  BL_INLINE Merged(PaddedRow<SIZE>* parts, int count, int stride, int column) {
#pragma unroll 1
    for (int first = 0; first < count; first += AT_ONCE) {
      Pack<f16, 8> values[AT_ONCE];
      float scores[AT_ONCE], raised = highest;
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        PaddedRow<SIZE>& part = parts[lesser(first + n, count - 1) * stride];
        values[n] = load<8>(part.at + column);
        scores[n] = first + n < count ? log_weight(part) : MASKED;
        raised = fmaxf(raised, scores[n]);
      }
      scale(fast_exp2(highest - raised));
      highest = raised;
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        const float weight = fast_exp2(scores[n] - highest);
        total += weight;
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i] += weight * to_float(values[n][i]);
      }
    }
  }

  BL_INLINE void scale(float factor) {
    total *= factor;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] *= factor;
  }
};

// The running softmax of a warp's 16 rows. A lane has a share in two of them, one in each half of a tile.
template <int SIZE>
struct Softmax {
  Sums results[SIZE / TILE] = {};
  float highest[2] = {NO_SCORE, NO_SCORE}, totals[2] = {};

  // Turns scores into weights, and rescales what came before if a row has a new highest.
  template <int TILES>
  BL_INLINE void weigh(Sums (&scores)[TILES]) {
    float raised[2] = {highest[0], highest[1]};
    for_each_sum(scores, [&](float score, int half, int) { raised[half] = fmaxf(raised[half], score); });
    if (ballot(raised[0] > highest[0] || raised[1] > highest[1])) {
      float kept[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        raised[half] = warp_max<4>(raised[half]);
        kept[half] = fast_exp2(highest[half] - raised[half]);
        highest[half] = raised[half], totals[half] *= kept[half];
      }
      for_each_sum(results, [&](float& result, int half, int) { result *= kept[half]; });
    }
    for_each_sum(scores,
                 [&](float& score, int half, int) { totals[half] += score = fast_exp2(score - highest[half]); });
  }

  BL_INLINE void write_parts(PaddedRow<SIZE>* parts) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      PaddedRow<SIZE>& part = parts[Sums::row_of(2 * half)];
      // The highest score has weight one, so the bound acts only on a row that saw no key.
      const float total = fmaxf(warp_sum<4>(totals[half]), 0.5f), scale = fast_reciprocal(total);
      if (lane_index() % 4 == 0) log_weight(part) = highest[half] + fast_log2(total);
#pragma unroll
      for (int side = 0; side < SIZE / 8; ++side) {
        const float* pair = results[side / 2].sides[side % 2] + 2 * half;
        store(part.at + side * 8 + Sums::column_of(0), to_halves<2>({pair[0], pair[1]}, scale));
      }
    }
  }
};

// How a block shares out a matrix: a thread owns the same eight columns of every STEP-th row.
template <int SIZE, int THREADS>
struct Sweep {
  static constexpr int ACROSS = SIZE / 8, STEP = THREADS / ACROSS;
  const int top = threadIdx.x % THREADS / ACROSS, column = threadIdx.x % ACROSS * 8;

  // Calls `visit(n, row)` for this thread's share of COUNT rows from `first` on, short of `end`.
  template <int COUNT, class Visit>
  BL_INLINE void over(int first, int end, Visit visit) const {
#pragma unroll
    for (int n = 0; n < ceil_div(COUNT, STEP); ++n)
      if (const int row = first + n * STEP + top; top < STEP && row < end) visit(n, row);
  }
};

struct Cache {
  Rows<const f16> keys, values;  // a dense (capacity, SIZE) for each key head
};

template <int SIZE, int GROUP, int ROW_WARPS, int KEY_WARPS, int WARP_KEYS, int SLOTS, int LEAST_BATCHES>
__global__ void __launch_bounds__(ROW_WARPS * KEY_WARPS * WARP)
    attention(Heads<float> out, Heads<const float> q, Cache cache, const int* first_position, Heads<const float> gate,
              PaddedRow<SIZE>* split_parts, int* arrivals, int tokens) {
  constexpr int THREADS = ROW_WARPS * KEY_WARPS * WARP, ROWS = ROW_WARPS * TILE, BATCH = KEY_WARPS * WARP_KEYS;
  constexpr int KEY_TILES = WARP_KEYS / TILE, STEP = Sweep<SIZE, THREADS>::STEP;
  const Sweep<SIZE, THREADS> sweep;
  using Row = PaddedRow<SIZE>;
  Row *const queries = dynamic_shared<Row>(), *const ring = queries + ROWS;

  // The last rows see the most keys, so they start first.
  const int key_head = blockIdx.x, first_row = (gridDim.y - 1 - blockIdx.y) * ROWS, split = blockIdx.z;
  const int rows = lesser(ROWS, tokens * GROUP - first_row);
  const int warp = threadIdx.x / WARP, warp_row = warp % ROW_WARPS * TILE, warp_key = warp / ROW_WARPS * WARP_KEYS;
  const auto token_of = [&](int row) -> int { return u32(first_row + row) / GROUP; };
  const auto row_in = [&](auto heads, int row) {
    return heads[token_of(row)][key_head * GROUP + u32(first_row + row) % GROUP];
  };
  if constexpr (ROW_WARPS == 1) {
    release_next_kernel();
    if (split == 0)
      sweep.template over<BATCH>(0, BATCH, [&](int n, int) {
        const int offset = n * STEP * SIZE + threadIdx.x * 8;
        prefetch_to_l2(cache.keys[key_head] + offset), prefetch_to_l2(cache.values[key_head] + offset);
      });
  }
  wait_for_previous_kernel();

  const int position = *first_position;
  Pack<float, 8> own_queries[ceil_div(ROWS, STEP)];
  sweep.template over<ROWS>(0, rows, [&](int n, int row) { own_queries[n] = load<8>(row_in(q, row) + sweep.column); });

  // The splits that have work deal out the batches in turn, which takes no division.
  const int length = position + token_of(rows - 1) + 1, batches = ceil_div<u32>(length, BATCH);
  const int splits = lesser<int>(gridDim.z, ceil_div<u32>(batches, LEAST_BATCHES));
  if (split >= splits) return;
  const auto batch_of = [&](u32 turn) -> int { return split + turn / 2 * splits; };

  // Even turns are keys, and odd turns their values.
  const auto fetch = [&](int turn) {
    if (batch_of(turn) < batches) {
      const f16* from =
          (turn % 2 ? cache.values : cache.keys)[key_head] + i64(batch_of(turn)) * BATCH * SIZE + threadIdx.x * 8;
      Row* const to = ring + u32(turn) % SLOTS * BATCH + sweep.top;
      sweep.template over<BATCH>(0, BATCH, [&](int n, int row) {
        copy_async(to[n * STEP].at + sweep.column, from + n * STEP * SIZE, batch_of(turn) * BATCH + row < length);
      });
    }
    commit_copies();
  };
  const auto take = [&](int turn) {
    wait_for_copies<SLOTS - 2>();
    __syncthreads();
    if (turn > 0) fetch(turn - 1 + SLOTS);  // into the slot that the turn before has left
    return ring + u32(turn) % SLOTS * BATCH + warp_key;
  };
#pragma unroll 1
  for (int ahead = 0; ahead < SLOTS; ++ahead) fetch(ahead);

  sweep.template over<ROWS>(0, rows, [&](int n, int row) {
    store(queries[row].at + sweep.column, to_halves(own_queries[n], LOG2_E * fast_rsqrt(SIZE)));
  });

  Softmax<SIZE> softmax;
  const int last_seen[2] = {position + token_of(warp_row + Sums::row_of(0)),
                            position + token_of(warp_row + Sums::row_of(2))};
  const int seen_by_all = position + token_of(warp_row);
  for (int turn = 0; batch_of(turn) < batches; turn += 2) {
    const Row* keys = take(turn);
    Sums scores[KEY_TILES] = {};
#pragma unroll
    for (int column = 0; column < SIZE; column += TILE) {
      const Factor query = load_factor(queries + warp_row, column);
#pragma unroll
      for (int tile = 0; tile < KEY_TILES; ++tile) multiply_transposed(scores[tile], query, keys + tile * TILE, column);
    }
    if (const int first_key = batch_of(turn) * BATCH + warp_key; first_key + WARP_KEYS - 1 > seen_by_all)
      for_each_sum(scores, [&](float& score, int half, int key) {
        if (first_key + key > last_seen[half]) score = MASKED;
      });
    softmax.weigh(scores);

    const Row* values = take(turn + 1);
#pragma unroll
    for (int tile = 0; tile < KEY_TILES; ++tile) {
      const Factor weights = scores[tile].rounded();
#pragma unroll
      for (int column = 0; column < SIZE; column += TILE)
        multiply(softmax.results[column / TILE], weights, values + tile * TILE, column);
    }
  }

  Row* const warp_parts = queries;  // and on into the ring
  __syncthreads();
  softmax.write_parts(warp_parts + warp * TILE);
  __syncthreads();

  // With many rows, a thread's loads are spread over its rows; with few, over the parts of each.
  constexpr int ROWS_AT_ONCE = ROW_WARPS > 1 ? 4 : 1, PARTS_AT_ONCE = ROW_WARPS > 1 ? 2 : 12;
  const auto finish = [&](auto merge) {
#pragma unroll 1
    for (int first = 0; first < rows; first += ROWS_AT_ONCE * STEP) {
      Pack<float, 8> gates[ROWS_AT_ONCE] = {};
      if (gate)
        sweep.template over<ROWS_AT_ONCE * STEP>(
            first, rows, [&](int n, int row) { gates[n] = load<8>(row_in(gate, row) + sweep.column); });
      sweep.template over<ROWS_AT_ONCE * STEP>(first, rows, [&](int n, int row) {
        auto merged = merge(row);
        merged.scale(fast_reciprocal(merged.total));
#pragma unroll
        for (int i = 0; i < 8; ++i) merged.sums[i] *= gate ? sigmoid(gates[n][i]) : 1;
        store(row_in(out, row) + sweep.column, merged.sums);
      });
    }
  };
  const auto merge_warps = [&](int row) { return Merged<KEY_WARPS>(warp_parts + row, KEY_WARPS, ROWS, sweep.column); };
  if (splits == 1) return finish(merge_warps);

  const int team = blockIdx.y * gridDim.x + blockIdx.x;  // the blocks that own the same rows
  split_parts += team * gridDim.z * ROWS;
#pragma unroll 1
  for (int first = 0; first < rows; first += STEP)
    sweep.template over<STEP>(first, rows, [&](int, int row) {
      const auto merged = merge_warps(row);
      Row& part = split_parts[split * ROWS + row];
      store(part.at + sweep.column, to_halves(merged.sums, fast_reciprocal(merged.total)));
      if (sweep.column == 0) log_weight(part) = merged.highest + fast_log2(merged.total);
    });
  if (is_last_to_arrive(arrivals + team, splits))
    finish([&](int row) { return Merged<PARTS_AT_ONCE>(split_parts + row, splits, ROWS, sweep.column); });
}

}  // namespace bitlane
