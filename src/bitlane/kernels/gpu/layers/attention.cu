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
constexpr float NO_SCORE = -1e30f;

// A part is an average of float16 values, so it fits that type too. Its log weight rides in the row's padding.
template <int SIZE>
BL_INLINE float& log_weight(PaddedRow<SIZE>& part) {
  return part.spare[0];
}

// Eight columns of the weighted average of `count` parts.
struct Merged {
  Pack<float, 8> sums = {};
  float highest = NO_SCORE, total = 0;

  template <int SIZE>
  BL_INLINE Merged(PaddedRow<SIZE>* parts, int count, int stride, int column) {
#pragma unroll 8
    for (int part = 0; part < count; ++part, parts += stride) {
      const auto values = load<8>(parts->at + column);
      const float score = log_weight(*parts), raised = fmaxf(highest, score);
      const float kept = fast_exp2(highest - raised), weight = fast_exp2(score - raised);
      highest = raised, total = total * kept + weight;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = sums[i] * kept + weight * to_float(values[i]);
    }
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

struct Cache {
  Rows<const f16> keys, values;  // a dense (capacity, SIZE) for each key head
};

template <int SIZE, int ROW_WARPS, int KEY_WARPS, int WARP_KEYS, int SLOTS>
__global__ void __launch_bounds__(ROW_WARPS * KEY_WARPS * WARP)
    attention(Heads<float> out, Heads<const float> q, Cache cache, const int* first_position, Heads<const float> gate,
              PaddedRow<SIZE>* split_parts, int* arrivals, int tokens, int group, int least_batches) {
  constexpr int THREADS = ROW_WARPS * KEY_WARPS * WARP, ROWS = ROW_WARPS * TILE, BATCH = KEY_WARPS * WARP_KEYS;
  constexpr int KEY_TILES = WARP_KEYS / TILE, ROW_PACKS = SIZE / 8;
  using Row = PaddedRow<SIZE>;
  Row *const queries = dynamic_shared<Row>(), *const ring = queries + ROWS;

  // The last rows see the most keys, so they start first.
  const int key_head = blockIdx.x, first_row = (gridDim.y - 1 - blockIdx.y) * ROWS, split = blockIdx.z;
  const int rows = lesser(ROWS, tokens * group - first_row);
  const int warp = threadIdx.x / WARP, warp_row = warp % ROW_WARPS * TILE, warp_key = warp / ROW_WARPS * WARP_KEYS;
  const auto token_of = [&](int row) -> int { return u32(first_row + row) / group; };
  const auto row_in = [&](auto heads, int row) {
    return heads[token_of(row)][key_head * group + u32(first_row + row) % group];
  };
  release_next_kernel();
  wait_for_previous_kernel();

  const int position = *first_position, batches = (position + token_of(rows - 1)) / BATCH + 1;
  const int splits = lesser<int>(gridDim.z, ceil_div(batches, least_batches));
  if (split >= splits) return;
  const int begin = batches * split / splits, end = batches * (split + 1) / splits;

  // Turn 2n is batch n of the keys, and turn 2n + 1 that of the values.
  const auto fetch = [&](int turn) {
    if (turn < 2 * end) {
      const f16* from = (turn % 2 ? cache.values : cache.keys)[key_head] + i64(turn / 2) * BATCH * SIZE;
      Row* const slot = ring + u32(turn) % SLOTS * BATCH;
#pragma unroll
      for (int first = 0; first < BATCH * ROW_PACKS; first += THREADS)
        if (const u32 pack = first + threadIdx.x; first + THREADS <= BATCH * ROW_PACKS || pack < BATCH * ROW_PACKS)
          copy_async(slot[pack / ROW_PACKS].at + pack % ROW_PACKS * 8, from + pack * 8);
    }
    commit_copies();
  };
  const auto take = [&](int turn) {
    wait_for_copies<SLOTS - 2>();
    __syncthreads();
    fetch(turn + SLOTS - 1);
    return ring + u32(turn) % SLOTS * BATCH + warp_key;
  };
#pragma unroll 1
  for (int ahead = 0; ahead < SLOTS - 1; ++ahead) fetch(2 * begin + ahead);

#pragma unroll 8
  for (int pack = threadIdx.x; pack < ROWS * ROW_PACKS; pack += THREADS) {
    const int row = pack / ROW_PACKS, column = pack % ROW_PACKS * 8;
    const auto values = load<8>(row_in(q, lesser(row, rows - 1)) + column);
    store(queries[row].at + column, to_halves(values, LOG2_E * fast_rsqrt(SIZE)));
  }

  Softmax<SIZE> softmax;
  const int last_seen[2] = {position + token_of(warp_row + Sums::row_of(0)),
                            position + token_of(warp_row + Sums::row_of(2))};
  const int seen_by_all = position + token_of(warp_row);
  for (int batch = begin; batch < end; ++batch) {
    const Row* keys = take(2 * batch);
    Sums scores[KEY_TILES] = {};
#pragma unroll
    for (int column = 0; column < SIZE; column += TILE) {
      const Factor query = load_factor(queries + warp_row, column);
#pragma unroll
      for (int tile = 0; tile < KEY_TILES; ++tile) multiply_transposed(scores[tile], query, keys + tile * TILE, column);
    }
    if (const int first_key = batch * BATCH + warp_key; first_key + WARP_KEYS - 1 > seen_by_all)
      for_each_sum(scores, [&](float& score, int half, int key) {
        if (first_key + key > last_seen[half]) score = 2 * NO_SCORE;
      });
    softmax.weigh(scores);

    const Row* values = take(2 * batch + 1);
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

  const auto finish = [&](Row* parts, int count) {
#pragma unroll 2
    for (int pack = threadIdx.x; pack < rows * ROW_PACKS; pack += THREADS) {
      const int row = pack / ROW_PACKS, column = pack % ROW_PACKS * 8;
      const auto gates = gate ? load<8>(row_in(gate, row) + column) : Pack<float, 8>{};
      Merged merged(parts + row, count, ROWS, column);
#pragma unroll
      for (int i = 0; i < 8; ++i) merged.sums[i] *= fast_reciprocal(merged.total) * (gate ? sigmoid(gates[i]) : 1);
      store(row_in(out, row) + column, merged.sums);
    }
  };
  if (splits == 1) return finish(warp_parts, KEY_WARPS);

  const int team = blockIdx.y * gridDim.x + blockIdx.x;  // the blocks that own the same rows
  split_parts += team * gridDim.z * ROWS;
  for (int pack = threadIdx.x; pack < rows * ROW_PACKS; pack += THREADS) {
    const int row = pack / ROW_PACKS, column = pack % ROW_PACKS * 8;
    const Merged merged(warp_parts + row, KEY_WARPS, ROWS, column);
    Row& part = split_parts[split * ROWS + row];
    store(part.at + column, to_halves(merged.sums, fast_reciprocal(merged.total)));
    if (column == 0) log_weight(part) = merged.highest + fast_log2(merged.total);
  }
  if (is_last_to_arrive(arrivals + team, splits)) finish(split_parts, splits);
}

}  // namespace bitlane
