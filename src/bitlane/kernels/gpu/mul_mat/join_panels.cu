// Finishes the panels that several blocks of mat_batch shared.
//
// A warp owns 256 rows of product blockIdx.z for token blockIdx.y, and a lane eight of them.
#include "gpu/mul_mat/panels.h"

namespace bitlane {

// `products` counts the blocks that mat_batch had.
__global__ void join_panels(const __grid_constant__ Products products, const __grid_constant__ Deal deal,
                            const Int8Batches batches, const Partials partials, const Norm norm) {
  release_next_kernel();
  const Product& product = products.of[blockIdx.z];
  const int first_block = products.first_blocks[blockIdx.z], pair = blockIdx.y;
  const u32 row = 8 * (blockIdx.x * blockDim.x + threadIdx.x), panel_rows = partials.panel_rows;
  const u32 first = deal.block_of(blockIdx.z, row / panel_rows, 0);
  const u32 last = deal.block_of(blockIdx.z, row / panel_rows, deal.turns - 1);
  const bool shared = row < product.rows && first < last;

  // mat_batch let this start only after its own wait, so all that it reads is there already.
  Floats residual = {};
  Pack<u8, 8> ranges;
  if (shared) {
    ranges = *reinterpret_cast<const Pack<u8, 8>*>(product.ranges(1, 0) + row);
    if (products.residual) residual = products.residual.get_eight(pair, row, product.rows);
  }
  const Token token =
      Token::of(norm, sum_of_measures(batches.steps, [&](int step) { return batches.measures_of(pair)[step]; }));
  wait_for_previous_kernel();
  if (!shared) return;

  constexpr int AT_ONCE = 4;
  Gains total = {};
#pragma unroll 1
  for (u32 block = first; block <= last; block += AT_ONCE) {
    Gains gains[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      gains[i] = block + i <= last
                     ? partials.of(first_block + block + i, block + i == first, pair)[row % panel_rows / 8]
                     : Gains{};
#pragma unroll
    for (int i = 0; i < 8 * AT_ONCE; ++i) total[i % 8] += u32(gains[i / 8][i % 8]);
  }
  write_rows(product, pair, row, token, total, ranges, residual);
}

}  // namespace bitlane
