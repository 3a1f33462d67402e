// The first half of the chunked delta rule; see delta_chunks.h. A block owns one chunk of one key head.
//
// Its warps normalize q and k, and multiply out K K' and Q K'. Then each warp takes a value head, with a lane for each
// column of that head's matrices.
#include "gpu/layers/delta_chunks.h"

namespace bitlane {

constexpr int WARPS = 2 * CHUNK_TILES;  // one for each row of tiles of the two products
constexpr int THREADS = WARPS * WARP;

using Products = float[2 * CHUNK][CHUNK];  // K K', and Q K' below it

// Eight lanes share a row.
template <int SIZE>
BL_INLINE void normalize(KeyChunk<SIZE>& nearby, KeyChunk<SIZE>& record, Heads<const float> q, Heads<const float> k,
                         int first, int end, float eps) {
  constexpr int ROW_LANES = 8, PACKS = SIZE / 4 / ROW_LANES, ROWS_AT_ONCE = THREADS / ROW_LANES;
  constexpr int PASSES = 2 * CHUNK / ROWS_AT_ONCE;
  const auto is_query = [](int pass) { return pass >= PASSES / 2; };
  const auto row_of = [](int pass) { return pass % (PASSES / 2) * ROWS_AT_ONCE + int(threadIdx.x) / ROW_LANES; };
  const auto column_of = [](int pack) { return (pack * ROW_LANES + int(threadIdx.x) % ROW_LANES) * 4; };

  Pack<float, 4> values[PASSES][PACKS];
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const int token = lesser(first + row_of(pass), end - 1);
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack)
      values[pass][pack] = load<4>((is_query(pass) ? q : k)[token][blockIdx.y] + column_of(pack));
  }
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const int row = row_of(pass);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4 * PACKS; ++i) squares += values[pass][i / 4][i % 4] * values[pass][i / 4][i % 4];
    const float scale = unit_scale(warp_sum<ROW_LANES>(squares), eps) * (first + row < end);
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
      const auto halves = to_halves(values[pass][pack], scale);
      store(nearby.at(is_query(pass) * CHUNK + row, column_of(pack)), halves);
      store(record.at(is_query(pass) * CHUNK + row, column_of(pack)), halves);
    }
  }
}

// One row of tiles of the products.
template <int SIZE>
BL_INLINE void multiply_out(Products& products, const KeyChunk<SIZE>& units, int row) {
  Sums sums[CHUNK_TILES] = {};
#pragma unroll
  for (int column = 0; column < SIZE; column += TILE) {
    const Factor factor = load_factor(units, row, column);
#pragma unroll
    for (int tile = 0; tile < CHUNK_TILES; ++tile)
      multiply_tile<TRANSPOSED>(sums[tile], factor, units, tile * TILE, column);
  }
#pragma unroll
  for (int tile = 0; tile < CHUNK_TILES; ++tile)
#pragma unroll
    for (int i = 0; i < Sums::OWNED; ++i)
      products[row + Sums::row_of(i)][tile * TILE + Sums::column_of(i)] = sums[tile][i];
}

// Without decay, `solve` is the inverse of I + diag(strength) (K K' below its diagonal), times diag(strength). Decay
// only conjugates that by diag(g), so it is applied afterwards, and as differences of logarithms, which cannot
// overflow.
BL_INLINE void make_matrices(HeadChunk& record, const Products& products, float strength, float log2_decay) {
  const int lane = lane_index();
#pragma unroll
  for (int distance = 1; distance < CHUNK; distance *= 2) {
    const float earlier = shuffle(log2_decay, lane - distance);
    if (lane >= distance) log2_decay += earlier;
  }
  record.decay_from_start[lane] = fast_exp2(log2_decay);
  record.decay_to_end[lane] = fast_exp2(shuffle(log2_decay, CHUNK - 1) - log2_decay);

  float solved[CHUNK] = {};  // by forward substitution
#pragma unroll
  for (int row = 0; row < CHUNK; ++row) {
    hold_back_loads();
    float rest = row == lane;
#pragma unroll
    for (int before = 0; before < row; before += 4) {
      const auto overlaps = load<4>(&products[row][before]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (before + i < row) rest -= overlaps[i] * solved[before + i];
    }
    solved[row] = rest * shuffle(strength, row);
    const float between = shuffle(log2_decay, row) - log2_decay, decay = lane <= row ? fast_exp2(between) : 0;
    *record.triangles.at(row, HeadChunk::SOLVE + lane) = from_float<f16>(decay * solved[row]);
    *record.triangles.at(row, HeadChunk::MIX + lane) = from_float<f16>(decay * products[CHUNK + row][lane]);
  }
}

template <int SIZE>
__global__ void __launch_bounds__(THREADS, 4)
    delta_prepare(KeyChunk<SIZE>* key_chunks, HeadChunk* head_chunks, Heads<const float> q, Heads<const float> k,
                  DeltaGates gates, Batch batch, int heads, float eps) {
  __shared__ KeyChunk<SIZE> units;
  alignas(16) __shared__ Products products;
  const int chunk = blockIdx.x, chunks = gridDim.x, key_head = blockIdx.y, key_heads = gridDim.y;
  release_next_kernel();
  const auto piece = batch.piece(chunk, CHUNK);
  const int first = piece.span.first + piece.start, end = piece.span.first + piece.span.length;
  const int warp = threadIdx.x / WARP, token = first + lane_index();
  wait_for_previous_kernel();
  if (!piece.span.length) return;

  normalize(units, key_chunks[key_head * chunks + chunk], q, k, first, end, eps);
  __syncthreads();
  multiply_out(products, units, warp * TILE);
  __syncthreads();
  for (int head = key_head + warp * key_heads; head < heads; head += WARPS * key_heads) {
    float strength = 0, log2_decay = 0;  // past the last token, the state stays as it is
    if (token < end) strength = gates.strength(token, head), log2_decay = gates.log2_decay(token, head);
    make_matrices(head_chunks[head * chunks + chunk], products, strength, log2_decay);
  }
}

}  // namespace bitlane
