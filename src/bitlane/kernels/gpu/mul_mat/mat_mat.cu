// A batch of up to 64 tokens times packed weights, on int8 tensor cores. Each weight is decoded once, in registers.
//
// A warp owns 32 rows and all the tokens of batch blockIdx.y. `splits` warps share those rows, take their tiles in
// turn, and add up through shared memory at the end.
#include "gpu/mul_mat/int8.h"

namespace bitlane {

constexpr int BANDS = 4, WARP_ROWS = BANDS * TILE_ROWS;

// What quantize_tokens wrote.
struct Batches {
  const TokenTile* tiles;
  const float* squares;
  const i32* pairs;
  i64 slots, runs;  // of squares, in each slot
};

// Adds one group of weights times eight tokens. sums[band][token % 2] is for tokens 2 * part and 2 * part + 1.
template <class F>
BL_INLINE void multiply(float (&sums)[BANDS][2], const Octet (&levels)[BANDS], const float (&scales)[BANDS],
                        const float (&mins)[BANDS], Octet x, const float (&x_scales)[2]) {
  // Sums that start at the bits of INTEGER_BIAS end as floats, and one fma both scales them and takes it off.
  const auto scaled_products = [&](Octet top, Octet bottom) {
    const int bias = bit_cast<int>(INTEGER_BIAS);
    int products[4] = {bias, bias, bias, bias};
    mma_16x8x32(products, {top[0], bottom[0], top[1], bottom[1]}, x.at);
    Pack<float, 4> scaled;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scaled[i] = fmaf(bit_cast<float>(products[i]), x_scales[i % 2], -INTEGER_BIAS * x_scales[i % 2]);
    return scaled;
  };
#pragma unroll
  for (int top = 0; top < BANDS; top += 2) {
    const Pack<float, 4> products = scaled_products(levels[top], levels[top + 1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[top + i / 2][i % 2] += scales[top + i / 2] * products[i];
  }
  if constexpr (Strip<F>::HAS_MIN) {
    const Pack<float, 4> x_sums = scaled_products({LOW_BITS, LOW_BITS}, {LOW_BITS, LOW_BITS});
#pragma unroll
    for (int i = 0; i < 2 * BANDS; ++i) sums[i / 2][i % 2] += mins[i / 2] * x_sums[i % 2];
  }
}

// Adds a tile's width. Token tile t is x[t * steps].
template <class F, int TOKEN_TILES, class Book>
BL_INLINE void multiply_step(float (&sums)[TOKEN_TILES][BANDS][2], const Strip<F> (&strips)[BANDS], const TokenTile* x,
                             int steps, int x_lane, const Book& book) {
  const int part = lane_index() % PARTS;
#pragma unroll
  for (int pair = 0; pair < OCTETS / 2; ++pair) {
    Pack<Octet, 2> x_levels[TOKEN_TILES];
    Pack<float, 4> x_scales[TOKEN_TILES];
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t)
      x_levels[t] = x[t * steps].levels[pair][x_lane], x_scales[t] = x[t * steps].scales[pair][part];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int group = 2 * pair + which;
      Octet levels[BANDS];
#pragma unroll
      for (int band = 0; band < BANDS; ++band) levels[band] = strips[band].levels(group, part, book);
#pragma unroll
      for (int half = 0; half < Layout<F>::HALVES; ++half) {
        float scales[BANDS], mins[BANDS];
#pragma unroll
        for (int band = 0; band < BANDS; ++band) {
          scales[band] = strips[band].unit() * strips[band].scale(group, half);
          if constexpr (Strip<F>::HAS_MIN) mins[band] = strips[band].min_unit() * strips[band].min(group, half);
        }
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; ++t) {
          const Octet of_half = Strip<F>::half_of(part) == half ? x_levels[t][which] : Octet{};
          multiply<F>(sums[t], levels, scales, mins, of_half, {x_scales[t][2 * which], x_scales[t][2 * which + 1]});
        }
      }
    }
  }
}

// With routing, its ids are the experts of the batches, and -1 for a batch with no pairs.
template <class F, int COPIES, int TOKEN_TILES, int MOST_WARPS>
__global__ void __launch_bounds__(MOST_WARPS* WARP, 1)
    mat_mat(const __grid_constant__ Products products, const Activation<> activation, const Batches batches,
            const Routing routing, const StoredCodebook* codebook, int steps, int splits, int ahead) {
  constexpr int TILE_BYTES = Layout<F>::BYTES, TOKENS = TokenTile::TOKENS;
  const Product& product = products.of_this_block();
  const int warp = warp_index(), lane = lane_index(), row = lane / PARTS, part = lane % PARTS;
  const int split = warp % splits, teams = blockDim.x / WARP / splits;
  const int first_row = ((blockIdx.x - product.first_block) * teams + warp / splits) * WARP_ROWS;

  if (routing.ids || !products.constant) wait_for_previous_kernel();
  const int expert = routing.expert(blockIdx.y);
  if (expert < 0) return;
  const u8* weights = product.weights + (routing.knows(expert) ? expert : 0) * product.expert_stride;
  // Bands past the end repeat the last one.
  const auto tile = [&](int band, int step) {
    return weights +
           lesser<int>(first_row / TILE_ROWS + band, (int(product.rows) - 1) / TILE_ROWS) * product.row_stride +
           step * TILE_BYTES;
  };
  const auto prefetch = [&](int step) {
    if (step < steps)
      prefetch_to_l2(reinterpret_cast<const u8*>(u64(tile(lane % BANDS, step)) & ~15ull), TILE_BYTES & ~15);
  };
  Strip<F> strips[BANDS];
  const auto load = [&](int step) {
#pragma unroll
    for (int band = 0; band < BANDS; ++band) strips[band].load(tile(band, step), row, part);
  };
  load(split);
  if (lane < ahead * BANDS) prefetch(split + (1 + lane / BANDS) * splits);
  const Codebook<F, COPIES> book(codebook);
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();

  const int first_slot = blockIdx.y * TOKEN_TILES * TOKENS;
  const TokenTile* x = batches.tiles + i64(blockIdx.y) * TOKEN_TILES * steps;
  const int x_lane = lesser<i64>(lane, batches.slots * PARTS - 1);  // absent tokens cost no traffic
  float sums[TOKEN_TILES][BANDS][2] = {};
  for (int step = split;;) {
    if (lane < BANDS && ahead) prefetch(step + (1 + ahead) * splits);
    multiply_step(sums, strips, x + step, steps, x_lane, book);
    if ((step += splits) >= steps) break;
    load(step);
  }

  // A token tile at a time goes through shared memory, after which a warp owns tokens and a lane owns a row.
  constexpr int PADDED_ROWS = WARP_ROWS + 4;
  auto* partial_sums = reinterpret_cast<float (*)[TOKENS][PADDED_ROWS]>(dynamic_shared<u32>() + book.WORDS);
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t) {
    if (t) __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * BANDS; ++i)
      partial_sums[warp][2 * part + i % 2][i / 2 * TILE_ROWS + row] = sums[t][i / 2][i % 2];
    __syncthreads();
#pragma unroll 1
    for (int token = split; token < TOKENS; token += splits) {
      const int slot = first_slot + t * TOKENS + token;
      const int pair = batches.pairs ? batches.pairs[slot] : slot < batches.slots ? slot : -1;
      if (pair < 0 || first_row + lane >= product.rows) continue;
      float sum = 0, squares = 0;
      for (int run = 0; run < batches.runs; ++run) squares += batches.squares[slot * batches.runs + run];
      for (int other = 0; other < splits; ++other) sum += partial_sums[warp - split + other][token][lane];
      sum *= routing.knows(expert) ? activation.row_factor(squares) : not_a_number();
      product.out.set(pair, first_row + lane,
                      sum + (products.residual ? products.residual.get(pair, first_row + lane) : 0));
    }
  }
}

}  // namespace bitlane
