// The activation in 16 bits, once for all the blocks that multiply it.
#include "gpu/intrinsics/slabs.h"
#include "gpu/mul_mat/halves.h"

namespace bitlane {

// For float_batch, in batches of `size` tokens. A warp owns a step of token blockIdx.y.
template <class Half, class X>
__global__ void narrow_steps(HalfStep* out, int size, const Activation<AlignedRows<X> > activation) {
  release_next_kernel();
  const int step = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP, token = blockIdx.y;
  const int steps = ceil_div<int>(activation.k, TILE_WIDTH);
  if (blockIdx.x == 0) activation.prefetch_norm();
  wait_for_previous_kernel();
  if (step >= steps) return;
  const HalfOctet mine = HalfOctet::of<Half>(activation, token, step);
  HalfStep& to = out[(i64(token / size) * steps + step) * size + token % size];
  to.octets[lane_index()] = mine.halves, to.scale = mine.scale, to.squares = mine.squares;
}

// Lane c of four gives its pairs 0 to 3, and gets pair c of each.
BL_INLINE Halves transposed(Halves pairs) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int bit = 1 + i / 2, low = i % 2 * (3 - bit), high = low + bit;
    const bool is_high = lane_index() & bit;
    const u32 got = shuffle_xor(is_high ? pairs[low] : pairs[high], bit);
    pairs[low] = is_high ? got : pairs[low], pairs[high] = is_high ? pairs[high] : got;
  }
  return pairs;
}

// For mat_mat, with one scale for a row. A block owns a row, for all the pairs that share it, and a warp EACH steps.
// Tensor cores take a lane's pair n from the group's octet n, so x is stored in the order in which they meet weights.
template <class X, int EACH>
__global__ void __launch_bounds__(1024)
    narrow_rows(const HalfBatches batches, const Activation<AlignedRows<X> > activation, const Routing routing) {
  const int token = blockIdx.x, octets = ceil_div<int>(activation.k, TILE_WIDTH) * WARP;
  if (token == 0) activation.prefetch_norm();
  release_next_kernel();
  wait_for_previous_kernel();

  Floats values[EACH];
  float squares = 0, largest = 1e-30f;
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    values[i] = activation.x.get_eight(token, OCTET * (i * blockDim.x + threadIdx.x), activation.k);
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    values[i] = activation.activated(values[i], token, OCTET * (i * blockDim.x + threadIdx.x), squares);
#pragma unroll
    for (int j = 0; j < OCTET; ++j) largest = fmaxf(largest, fabsf(values[i][j]));
  }
  const float scale = half_scale(block_max(largest)), inverse = fast_reciprocal(scale);
  Halves halves[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const Floats& x = values[i];
    halves[i] = transposed(to_halves<f16>({x[0], x[2], x[1], x[3], x[4], x[6], x[5], x[7]}, inverse));
  }
  const u32 size = batches.size, pairs = routing.pairs_per_x;
  for (u32 pair = token * pairs; pair < (token + 1) * pairs; ++pair) {
    const u32 slot = batches.slot_of_pair ? batches.slot_of_pair[pair] : pair;
    Halves* batch = batches.x + i64(slot / size) * size * octets;
#pragma unroll
    for (u32 i = 0, octet = threadIdx.x; i < EACH; ++i, octet += blockDim.x)
      if (octet < octets)
        batch[place_in_slab(octet / SLAB_PIECES * size + slot % size, octet % SLAB_PIECES)] = halves[i];
  }
  if (activation.normalizes_rows()) squares = block_sum(squares);
  if (threadIdx.x == 0) batches.scales[token] = scale * activation.row_factor(squares);
}

}  // namespace bitlane
