// The activation as int8 token tiles. A block owns a slot's row, or every gridDim.y-th run of it; a thread owns octets.
#include "gpu/mul_mat/int8.h"

namespace bitlane {

// `pairs` gives each slot's pair, or -1 for an empty slot. Without it, slots are tokens.
// A row's norm is left to the product, which finds the squares of each run in `squares`.
template <class X>
__global__ void quantize_tokens(TokenTile* tiles, float* squares, const Activation<AlignedRows<X> > activation,
                                const Routing routing, const i32* pairs, int steps) {
  activation.prefetch();
  wait_for_previous_kernel();
  release_next_kernel();
  const int slot = blockIdx.x, pair = pairs ? pairs[slot] : slot, warps = blockDim.x / WARP;
  if (pair < 0) return;
  const int token = slot % TokenTile::TOKENS, group = lane_index() / PARTS, part = lane_index() % PARTS;
  float my_squares = 0;
  for (int step = blockIdx.y * warps + threadIdx.x / WARP; step < steps; step += gridDim.y * warps) {
    const int first = step * TILE_WIDTH + lane_index() * OCTET;
    const Quantized mine = quantize<1>(activation.eight(routing.x_row(pair), first, my_squares));
    TokenTile& tile = tiles[i64(slot / TokenTile::TOKENS) * steps + step];
    tile.levels[group / 2][token * PARTS + part][group % 2] = mine.levels;
    if (part == 0) tile.scales[group / 2][token / 2][group % 2 * 2 + token % 2] = mine.scale;
  }
  if (!activation.normalizes_rows()) return;
  my_squares = block_sum(my_squares);
  if (threadIdx.x == 0) squares[slot * gridDim.y + blockIdx.y] = my_squares;
}

}  // namespace bitlane
