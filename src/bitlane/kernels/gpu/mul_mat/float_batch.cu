// A batch of up to 64 tokens times weights of 16 or 8 bits, on tensor cores, straight from global memory.
//
// A block owns up to 16 * TILES rows for batch blockIdx.y, and its warps take the steps of k in turn. A warp adds its
// steps in order, and then the block its warps. So a token gets the same bits in a batch of any size.
#include "gpu/mul_mat/halves.h"

namespace bitlane {

constexpr int WARPS = 8, COLUMNS = 8;

// A lane's share of a step of one row: 16 bytes of every 64.
template <class W>
struct RowShare {
  static constexpr bool FLOAT8 = sizeof(W) == 1;
  static constexpr int PIECE = 16 / sizeof(W), PIECES = OCTETS * OCTET / PIECE;
  Pack<u32, 4> pieces[PIECES];

  BL_INLINE void load(const u8* row, int step, int k) {
    const int first = step * TILE_WIDTH + lane_index() % PARTS * PIECE;
    const auto* from = reinterpret_cast<const Pack<u32, 4>*>(row + first * sizeof(W));
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
      pieces[i] = first + i * PARTS * PIECE < k ? load_streaming(from + i * PARTS) : Pack<u32, 4>{};
  }

  // Which octet of the step is the lane's number n.
  static BL_INLINE int place(int n) {
    const int part = lane_index() % PARTS;
    return FLOAT8 ? n / 2 * 2 * PARTS + 2 * part + n % 2 : n * PARTS + part;
  }

  BL_INLINE u32 pair(int octet, int i) const {
    if constexpr (FLOAT8) return widen_float8(pieces[octet / 2][octet % 2 * 2 + i / 2] >> i % 2 * 16);
    return pieces[octet][i];
  }
};

// sums += the rows times eight tokens, each with its scale. A lane gives the octets of token lane / 4.
template <class Half, class W, int TILES>
BL_INLINE void multiply(float (&sums)[TILES][4], const RowShare<W> (&rows)[2 * TILES], const Halves (&given)[OCTETS],
                        const float (&scales)[2]) {
  float products[2][TILES][4] = {};  // two chains, as each mma waits for the one before
#pragma unroll
  for (int i = 0; i < 2 * OCTETS * TILES; ++i) {
    const int tile = i % TILES, chain = i / TILES % 2, octet = i / TILES / 2, k = 2 * chain;
    const RowShare<W>&top = rows[2 * tile], &bottom = rows[2 * tile + 1];
    mma_16x8x16<Half>(products[chain][tile],
                      {top.pair(octet, k), bottom.pair(octet, k), top.pair(octet, k + 1), bottom.pair(octet, k + 1)},
                      {given[octet][k], given[octet][k + 1]});
  }
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) {
    float& sum = sums[i / 4][i % 4];
    sum = fmaf(products[0][i / 4][i % 4] + products[1][i / 4][i % 4], scales[i % 2], sum);
  }
}

// A lone token's activation is worked out here. Those of more come from `narrowed`, in whole batches.
template <class W, class Half, class X, int TOKENS, int TILES>
__global__ void __launch_bounds__(WARPS* WARP, TILES == 1 ? 2 : 1)
    float_batch(const __grid_constant__ Products products, const Activation<AlignedRows<X> > activation,
                const HalfStep* narrowed, int tokens, int block_rows) {
  constexpr int EIGHTS = ceil_div(TOKENS, COLUMNS), ROWS = 16 * TILES, MINE = ceil_div(TOKENS, WARP);
  static_assert(ROWS * COLUMNS <= WARPS * WARP, "a thread writes one result of each eight tokens");
  const Products::Place place = products.of_this_block();
  const Product& product = place.product;
  const int warp = warp_index(), lane = lane_index(), row = lane / PARTS, part = lane % PARTS;
  const int k = activation.k, steps = ceil_div(k, TILE_WIDTH), first_row = place.block * block_rows;
  const int rows = lesser<int>(block_rows, product.rows - first_row);

  RowShare<W> weights[2 * TILES];
  const auto load = [&](int step) {
#pragma unroll
    for (int i = 0, mine = row; i < 2 * TILES; ++i, mine += 8)
      weights[i].load(product.weights + (first_row + mine) * product.row_stride, step, mine < rows ? k : 0);
  };
  if (TOKENS == 1) activation.prefetch_norm();
  if (!products.constant) wait_for_previous_kernel();
  load(warp);
  wait_for_previous_kernel();
  release_next_kernel();

  float sums[EIGHTS][TILES][4] = {}, squares[MINE] = {};  // the squares are of tokens lane, lane + WARP
#pragma unroll 1
  for (int step = warp; step < steps; load(step += WARPS)) {
    Halves given[OCTETS];
    if constexpr (TOKENS == 1) {
      const HalfOctet mine = HalfOctet::of<Half>(activation, blockIdx.y, step);
#pragma unroll
      for (int i = 0; i < 4 * OCTETS; ++i) given[i / 4][i % 4] = shuffle(mine.halves[i % 4], RowShare<W>::place(i / 4));
      squares[0] += mine.squares;
      multiply<Half>(sums[0], weights, given, {mine.scale, mine.scale});
    } else {
      const HalfStep* x = narrowed + (i64(blockIdx.y) * steps + step) * TOKENS;
#pragma unroll
      for (int i = 0; i < MINE; ++i) squares[i] += x[(i * WARP + lane) % TOKENS].squares;
#pragma unroll
      for (int eight = 0; eight < EIGHTS; ++eight, x += COLUMNS) {
#pragma unroll
        for (int i = 0; i < OCTETS; ++i) given[i] = x[row].octets[RowShare<W>::place(i)];
        multiply<Half>(sums[eight], weights, given, {x[2 * part].scale, x[2 * part + 1].scale});
      }
    }
  }

  __shared__ float warp_sums[2][WARPS][COLUMNS][ROWS + 4], warp_squares[WARPS][MINE * WARP];
#pragma unroll
  for (int i = 0; i < MINE; ++i) warp_squares[warp][i * WARP + lane] = squares[i];
  const int my_row = threadIdx.x % ROWS, my_column = threadIdx.x / ROWS;
#pragma unroll
  for (int eight = 0; eight < EIGHTS; ++eight) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i)
      warp_sums[eight % 2][warp][2 * part + i % 2][i / 2 * 8 + row] = sums[eight][i / 4][i % 4];
    __syncthreads();
    const int slot = eight * COLUMNS + my_column, token = blockIdx.y * TOKENS + slot;
    if (my_column >= lesser(TOKENS, COLUMNS) || token >= tokens || my_row >= rows) continue;
    const float residual = products.residual ? products.residual.get(token, first_row + my_row) : 0;
    float sum = 0, all_squares = 0;
#pragma unroll
    for (int i = 0; i < WARPS; ++i)
      sum += warp_sums[eight % 2][i][my_column][my_row], all_squares += warp_squares[i][slot];
    product.out.set(token, first_row + my_row, fmaf(sum, activation.row_factor(all_squares), residual));
  }
}

}  // namespace bitlane
