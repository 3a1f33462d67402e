// A batch of up to 64 tokens times packed weights, on f16 tensor cores. Each weight is decoded once, in registers.
//
// A warp owns 32 rows and all the tokens of batch blockIdx.y, which the block stages in shared memory a step ahead.
// Where that is too few blocks, gridDim.z of them split k, and out has their sums one above the other.
#include "gpu/mul_mat/operands.h"
#include "gpu/mul_mat/strip.h"

namespace bitlane {

constexpr int WARPS = 4, BANDS = 4, BLOCK_ROWS = WARPS * BANDS * TILE_ROWS, MMA_TOKENS = 8;

using Halves = Pack<u32, 4>;  // an octet in f16

// What `activate` wrote, with rows of whole steps, and how its rows are dealt into batches.
struct Batches {
  const Halves* x;
  const float* scales;
  const i32 *pair_of_slot, *expert_of_batch;  // from sort_pairs; without them, slots are tokens
  i64 slots;

  BL_INLINE int pair(int slot) const { return pair_of_slot ? pair_of_slot[slot] : slot < slots ? slot : -1; }
};

// Levels shrink and scales grow by this, which keeps the scales of small weights clear of f16's subnormals.
template <class F>
constexpr float HEADROOM = 32 << Layout<F>::LEVEL_SHIFT;

template <class F, class Book>
BL_INLINE Halves decode(const Strip<F>& strip, int octet, int part, const Book& book) {
  const auto twice = [](float value) { return pack_pair<f16>(value, value); };
  const int group = octet * Layout<F>::HALVES, half = Strip<F>::half_of(part);
  const u32 scale = twice(strip.unit() * HEADROOM<F> * strip.scale(group, half));
  u32 min = 0;
  if constexpr (Strip<F>::HAS_MIN) min = twice(strip.min_unit() * strip.min(group, half));
  // Under the exponent of 1024, a byte reads as 1024 plus its value. Signed levels first have 128 added.
  constexpr u32 ADDED = Strip<F>::HAS_MIN ? 0 : 128;
  const u32 shrink = twice(1 / HEADROOM<F>), lower = twice(-(1024.0f + ADDED) / HEADROOM<F>);
  const Octet levels = strip.levels(octet, part, book);
  Halves weights;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 raised = permute_bytes(levels[i / 2] ^ ADDED * LOW_BITS, 0x64, i % 2 ? 0x4342 : 0x4140);
    weights[i] = fma_pairs(fma_pairs(raised, shrink, lower), scale, min);
  }
  return weights;
}

template <class F, int TOKENS>
struct Staged {
  union {
    Halves x[2][TOKENS][OCTETS * PARTS];  // an odd token's groups trade places in pairs, to fall in other banks
    Floats sums[TOKENS][BLOCK_ROWS / 8 + 1];
  };
  u8 tiles[WARPS][BANDS][Layout<F>::BYTES];
  int pairs[TOKENS];
  float scales[TOKENS];
};

template <class F, int TOKENS, class Book>
BL_INLINE void multiply(float (&sums)[TOKENS / MMA_TOKENS][BANDS / 2][4], const Strip<F> (&strips)[BANDS],
                        const Halves (&x)[TOKENS][OCTETS * PARTS], const Book& book) {
  const int token = lane_index() / PARTS, part = lane_index() % PARTS;
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    Halves weights[BANDS];
#pragma unroll
    for (int band = 0; band < BANDS; ++band) weights[band] = decode(strips[band], octet, part, book);
#pragma unroll
    for (int t = 0; t < TOKENS / MMA_TOKENS; ++t) {
      const Halves given = x[t * MMA_TOKENS + token][octet / 2 * 2 * PARTS + (octet + token) % 2 * PARTS + part];
      // Both sides take k in the same order, so it does not matter which.
#pragma unroll
      for (int i = 0; i < BANDS; ++i) {
        const Halves &top = weights[i % 2 * 2], &bottom = weights[i % 2 * 2 + 1];
        const int k = i / 2 * 2;
        mma_16x8x16(sums[t][i % 2], {top[k], bottom[k], top[k + 1], bottom[k + 1]}, {given[k], given[k + 1]});
      }
    }
  }
}

template <class F, int TOKENS, int COPIES>
__global__ void __launch_bounds__(WARPS* WARP, TOKENS > 32   ? 2
                                               : TOKENS > 16 ? 3
                                                             : 4)
    mat_mat(const __grid_constant__ Products products, const Batches batches, const Routing routing,
            const StoredCodebook* codebook, int steps) {
  auto& staged = *reinterpret_cast<Staged<F, TOKENS>*>(dynamic_shared<u8>() + Codebook<F, COPIES>::BYTES);
  const Products::Place place = products.of_this_block();
  const Product& product = place.product;
  const int warp = warp_index(), lane = lane_index(), first_row = place.block * BLOCK_ROWS;
  const int first_step = steps * blockIdx.z / gridDim.z, last_step = steps * (blockIdx.z + 1) / gridDim.z - 1;

  const Codebook<F, COPIES, WARPS * WARP> book(codebook);
  if (routing.ids || !products.constant) wait_for_previous_kernel();
  const int expert = routing.ids ? batches.expert_of_batch[blockIdx.y] : 0;
  if (expert < 0) return;

  const u8* tiles[BANDS];
#pragma unroll
  for (int band = 0; band < BANDS; ++band) {  // those past the end repeat the last
    const int index = lesser<int>(first_row / TILE_ROWS + warp * BANDS + band, int(product.rows - 1) / TILE_ROWS);
    tiles[band] = product.weights + routing.known_or_first(expert) * product.expert_stride + index * product.row_stride;
  }
  const auto ask_for_tiles = [&](u32 step) {
#pragma unroll
    for (int band = 0; band < BANDS; ++band)
      copy_tile<F>(staged.tiles[warp][band], tiles[band] + step * Layout<F>::BYTES);
  };
  ask_for_tiles(first_step);
  book.share();
  wait_for_previous_kernel();
  release_next_kernel();

  // Eight threads copy a token. Empty slots keep what they hold, which reaches no other token's sums.
  constexpr int COPIERS = 8, AT_ONCE = WARPS * WARP / COPIERS, ROUNDS = TOKENS / AT_ONCE;
  const u32 first_token = threadIdx.x / COPIERS, piece = threadIdx.x % COPIERS;
  int x_rows[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const int pair = staged.pairs[first_token + i * AT_ONCE] =
        batches.pair(blockIdx.y * TOKENS + first_token + i * AT_ONCE);
    x_rows[i] = pair < 0 ? -1 : routing.x_row(pair);
  }
  const auto ask_for_x = [&](u32 step) {
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
      Halves* to = &staged.x[step % 2][first_token + i * AT_ONCE][piece ^ first_token % 2 * PARTS];
      const Halves* from = batches.x + (i64(x_rows[i]) * steps + step) * WARP + piece;
#pragma unroll
      for (int at = 0; at < WARP; at += COPIERS) copy_async_if(x_rows[i] >= 0, to + at, from + at);
    }
    commit_copies();
  };
  ask_for_x(first_step);
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i)
    staged.scales[first_token + i * AT_ONCE] =
        x_rows[i] >= 0 && routing.knows(expert) ? batches.scales[x_rows[i]] : not_a_number();

  float sums[TOKENS / MMA_TOKENS][BANDS / 2][4] = {};
#pragma unroll 1
  for (int step = first_step; step <= last_step; ++step) {
    wait_for_copies<0>();
    __syncthreads();
    Strip<F> strips[BANDS];
#pragma unroll
    for (int band = 0; band < BANDS; ++band) strips[band].load(staged.tiles[warp][band], lane / PARTS, lane % PARTS);
    sync_warp();
    if (step < last_step) ask_for_tiles(step + 1), ask_for_x(step + 1);
    multiply(sums, strips, staged.x[step % 2], book);
  }

  // Through shared memory, after which a thread owns runs of eight rows.
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TOKENS; ++i) {
    const int t = i / 8, band = i / 2 % BANDS, token = t * MMA_TOKENS + lane % PARTS * 2 + i % 2;
    staged.sums[token][warp * BANDS + band][lane / PARTS] = sums[t][band / 2][band % 2 * 2 + i % 2];
  }
  __syncthreads();
  constexpr int RUNS = BLOCK_ROWS / 8;
#pragma unroll 1
  for (int i = threadIdx.x; i < TOKENS * RUNS; i += WARPS * WARP) {
    const int token = i / RUNS, pair = staged.pairs[token], row = first_row + i % RUNS * 8;
    if (pair < 0) continue;
    Floats out = products.residual && blockIdx.z == 0 ? products.residual.get_eight(pair, row, product.rows) : Floats{};
#pragma unroll
    for (int j = 0; j < 8; ++j) out[j] += staged.scales[token] * staged.sums[token][i % RUNS][j];
    product.out.set_eight(blockIdx.z * batches.slots + pair, row, product.rows, out);
  }
}

}  // namespace bitlane
