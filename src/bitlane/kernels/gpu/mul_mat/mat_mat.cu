// A batch of up to 64 tokens times packed weights, on f16 tensor cores. Each weight is decoded once, in registers.
//
// A warp owns 32 rows and all the tokens of batch blockIdx.y, which the block stages in shared memory a step ahead.
// Where that is too few blocks, gridDim.z of them split k, and the last to finish adds their sums in a fixed order.
#include "gpu/layers/arrivals.h"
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

// For blocks that split k. The counters start at zero.
struct Meeting {
  Floats* sums;
  int* arrivals;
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
  int pairs[TOKENS], x_rows[TOKENS];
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
__global__ void __launch_bounds__(WARPS* WARP, TOKENS > 32 ? 2 : 3)
    mat_mat(const __grid_constant__ Products products, const Batches batches, const Routing routing,
            const Meeting meeting, const StoredCodebook* codebook, int steps) {
  auto& staged = *reinterpret_cast<Staged<F, TOKENS>*>(dynamic_shared<u8>() + Codebook<F, COPIES>::BYTES);
  const Product& product = products.of_this_block();
  const int warp = warp_index(), lane = lane_index(), first_row = (blockIdx.x - product.first_block) * BLOCK_ROWS;
  const int first_step = steps * blockIdx.z / gridDim.z, last_step = steps * (blockIdx.z + 1) / gridDim.z - 1;

  const Codebook<F, COPIES, WARPS * WARP> book(codebook);
  if (routing.ids || !products.constant) wait_for_previous_kernel();
  const int expert = routing.ids ? batches.expert_of_batch[blockIdx.y] : 0;
  if (expert < 0) return;
  const auto ask_for_tiles = [&](int step) {
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {  // those past the end repeat the last
      const int index = lesser<int>(first_row / TILE_ROWS + warp * BANDS + band, int(product.rows - 1) / TILE_ROWS);
      const u8* tiles =
          product.weights + (routing.knows(expert) ? expert : 0) * product.expert_stride + index * product.row_stride;
      copy_tile<F>(staged.tiles[warp][band], tiles + step * Layout<F>::BYTES);
    }
  };
  const auto ask_for_x = [&](int step) {
#pragma unroll
    for (int token = warp; token < warp + TOKENS; token += WARPS) {
      const int row = staged.x_rows[token];
      copy_async(&staged.x[step % 2][token][lane ^ warp % 2 * PARTS],
                 batches.x + (i64(greater(row, 0)) * steps + step) * WARP + lane, row >= 0);
    }
    commit_copies();
  };

  ask_for_tiles(first_step);
  if (threadIdx.x < TOKENS) {
    const int pair = staged.pairs[threadIdx.x] = batches.pair(blockIdx.y * TOKENS + threadIdx.x);
    staged.x_rows[threadIdx.x] = pair < 0 ? -1 : routing.x_row(pair);
  }
  book.share();
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();
  ask_for_x(first_step);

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
  constexpr int RUNS = BLOCK_ROWS / 8, ALL = TOKENS * RUNS;
  const int block = blockIdx.y * gridDim.x + blockIdx.x, splits = gridDim.z;
  Floats* shares = meeting.sums + i64(block) * splits * ALL;
  if (splits > 1) {
    for (int i = threadIdx.x; i < ALL; i += WARPS * WARP)
      shares[blockIdx.z * ALL + i] = staged.sums[i / RUNS][i % RUNS];
    if (!is_last_to_arrive(meeting.arrivals + block, splits)) return;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < ALL; i += WARPS * WARP) {
    const int pair = staged.pairs[i / RUNS], row = first_row + i % RUNS * 8;
    if (pair < 0) continue;
    const float scale = routing.knows(expert) ? batches.scales[staged.x_rows[i / RUNS]] : not_a_number();
    Floats out = products.residual ? products.residual.get_eight(pair, row, product.rows) : Floats{};
#pragma unroll 8
    for (int split = 0; split < splits; ++split) {
      const Floats share = splits > 1 ? shares[split * ALL + i] : staged.sums[i / RUNS][i % RUNS];
#pragma unroll
      for (int j = 0; j < 8; ++j) out[j] += scale * share[j];
    }
    product.out.set_eight(pair, row, product.rows, out);
  }
}

}  // namespace bitlane
