// One token times packed weights, in one launch: norm, gate, int8 quantizing, the products and the residual.
//
// A block owns a run of rows, whose tiles are one run of memory, and each of its warps an equal run of those tiles.
// A warp asks for its first tiles before the previous kernel ends, so memory stays busy while every block quantizes
// the activation for itself. blockIdx.y is the pair.
#include "gpu/mul_mat/int8.h"

namespace bitlane {

// A token over a tile's width. A scale is for four octets of one part, so that a lane sums them as integers.
struct TokenStep {
  Pack<Octet, 2> levels[OCTETS / 2][PARTS];
  Pack<float, 2> scales[PARTS];
};

template <class F, class Book>
BL_INLINE float dot(const Strip<F>& strip, const TokenStep& x, int part, const Book& book) {
  const int half = Strip<F>::half_of(part);
  decltype(strip.scale(0, 0)) sums[2] = {}, min_sums[2] = {};
#pragma unroll
  for (int pair = 0; pair < OCTETS / 2; ++pair) {
    const Pack<Octet, 2> both = x.levels[pair][part];
#pragma unroll
    for (int octet = 2 * pair; octet < 2 * pair + 2; ++octet) {
      const Octet levels = strip.levels(octet, part, book), token = both[octet % 2];
      sums[octet / 4] += strip.scale(octet, half) * dot4(levels[1], token[1], dot4(levels[0], token[0], 0));
      if constexpr (Strip<F>::HAS_MIN)
        min_sums[octet / 4] += strip.min(octet, half) * dot4(LOW_BITS, token[1], dot4(LOW_BITS, token[0], 0));
    }
  }
  const Pack<float, 2> scales = x.scales[part];
  float sum = strip.unit() * (scales[0] * sums[0] + scales[1] * sums[1]);
  if constexpr (Strip<F>::HAS_MIN) sum += strip.min_unit() * (scales[0] * min_sums[0] + scales[1] * min_sums[1]);
  return sum;
}

// Returns the thread's share of the sum of squares.
template <class X>
BL_INLINE float quantize_token(TokenStep* steps, int count, const Activation<AlignedRows<X> >& activation, int row) {
  const int octet = lane_index() / PARTS, part = lane_index() % PARTS;
  float squares = 0;
  for (int step = threadIdx.x / WARP; step < count; step += blockDim.x / WARP) {
    const Quantized mine = quantize<PARTS>(activation.eight(row, step * TILE_WIDTH + lane_index() * OCTET, squares));
    steps[step].levels[octet / 2][part][octet % 2] = mine.levels;
    if (octet % 4 == 0) steps[step].scales[part][octet / 4] = mine.scale;
  }
  return squares;
}

// Each warp holds DEPTH tiles in registers, and has asked for `ahead` more to be in L2.
template <class F, class X, int COPIES, int WARPS, int DEPTH>
__global__ void __launch_bounds__(WARPS* WARP, 2)
    mat_vec(const __grid_constant__ Products products, const Activation<AlignedRows<X> > activation,
            const Routing routing, const StoredCodebook* codebook, int steps, int ahead) {
  constexpr int TILE_BYTES = Layout<F>::BYTES;
  const Product& product = products.of_this_block();
  const int warp = warp_index(), lane = lane_index(), pair = blockIdx.y;
  // Neighbours share a part, which halves the cost of their 16-byte reads of the activation.
  const int row = lane / 8 * 2 + lane % 2, part = lane / 2 % PARTS;

  const u32 bands = ceil_div<u32>(product.rows, TILE_ROWS), blocks = product.blocks,
            block = blockIdx.x - product.first_block;
  const int first_band = bands / blocks * block + lesser(block, bands % blocks);
  const int my_bands = bands / blocks + (block < bands % blocks);
  const int share = ceil_div(my_bands * steps, WARPS), first = warp * share,
            count = lesser(share, my_bands * steps - first);

  const Codebook<F, COPIES> book(codebook);
  TokenStep* x = reinterpret_cast<TokenStep*>(dynamic_shared<u32>() + book.WORDS);
  float* squares = reinterpret_cast<float*>(x + steps);
  float* partial_sums = squares + WARPS;  // of band b by warp w at row b + w, which no other pair of them has
  activation.prefetch();

  if (routing.ids || !products.constant) wait_for_previous_kernel();
  const int expert = routing.expert(pair);
  const u8* tiles = product.weights + (routing.knows(expert) ? expert : 0) * product.expert_stride +
                    first_band * product.row_stride + first * TILE_BYTES;
  Strip<F> strips[DEPTH];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i)
    if (i < count) strips[i].load(tiles + i * TILE_BYTES, row, part);
  const auto prefetch = [&](int tile) {
    if (tile < count)
      prefetch_to_l2(reinterpret_cast<const u8*>(u64(tiles + tile * TILE_BYTES) & ~15ull), TILE_BYTES & ~15);
  };
  if (lane < ahead) prefetch(DEPTH + lane);

  wait_for_previous_kernel();
  release_next_kernel();
  const int first_row = first_band * TILE_ROWS, my_rows = lesser<int>(my_bands * TILE_ROWS, product.rows - first_row);
  const float residual =
      products.residual && threadIdx.x < my_rows ? products.residual.get(pair, first_row + threadIdx.x) : 0;
  float my_squares = quantize_token(x, steps, activation, routing.x_row(pair));
  if (activation.normalizes_rows()) my_squares = warp_sum(my_squares);
  if (lane == 0) squares[warp] = my_squares;
  __syncthreads();

  float sum = 0;
  int step = first % steps, slot = first / steps + warp;
  for (int done = 0; done < count; done += DEPTH) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      const int tile = done + i;
      if (tile >= count) break;
      sum += dot(strips[i], x[step], part, book);
      if (tile + DEPTH < count) strips[i].load(tiles + (tile + DEPTH) * TILE_BYTES, row, part);
      if (lane == 0 && ahead) prefetch(tile + DEPTH + ahead);
      if (++step == steps || tile + 1 == count) {
        sum += shuffle_xor(sum, 2);
        sum += shuffle_xor(sum, 4);
        if (part == 0) partial_sums[slot * TILE_ROWS + row] = sum;
        sum = 0, step = 0, ++slot;
      }
    }
  }

  // The plan gives a block no more rows than threads.
  const int band = threadIdx.x / TILE_ROWS, first_warp = band * steps / share,
            last_warp = ((band + 1) * steps - 1) / share;
  const float factor =
      routing.knows(expert) ? activation.row_factor(warp_sum<WARPS>(squares[lane % WARPS])) : not_a_number();
  __syncthreads();
  if (threadIdx.x >= my_rows) return;
  for (int w = first_warp; w <= last_warp; ++w) sum += partial_sums[w * TILE_ROWS + threadIdx.x];
  product.out.set(pair, first_row + threadIdx.x, sum * factor + residual);
}

}  // namespace bitlane
