// Rows of packed weights as floats: those that `ids` names, or a run of them. A warp owns a tile's worth of out.
#include "gpu/mul_mat/operands.h"
#include "gpu/mul_mat/strip.h"

namespace bitlane {

// Without ids, out has `count` rows from row `first` on, counted through a stack of matrices of `rows` rows.
template <class F>
__global__ void decode_rows(const Rows out, const u8* tiles, const StoredCodebook* codebook, const i32* ids, int first,
                            int count, int rows, int k, int band_bytes) {
  const Codebook<F, 1> book(codebook);
  wait_for_previous_kernel();
  release_next_kernel();
  const u32 warp = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP, steps = ceil_div(k, TILE_WIDTH),
            step = warp % steps;
  const int out_row = warp / steps * TILE_ROWS + lane_index() / PARTS, part = lane_index() % PARTS;
  if (out_row >= count) return;
  const u32 wanted = ids ? ids[out_row] : first + out_row;
  const bool known = !ids || wanted < rows;
  const u32 matrix = known ? wanted / rows : 0, row = wanted % rows;

  Strip<F> strip;
  strip.load(tiles + i64(matrix * ceil_div(rows, TILE_ROWS) + row / TILE_ROWS) * band_bytes + step * Layout<F>::BYTES,
             row % TILE_ROWS, part);
  const int half = Strip<F>::half_of(part), column = step * TILE_WIDTH + part * OCTET;
  const float unit = known ? strip.unit() : not_a_number();
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    const Octet levels = strip.levels(octet, part, book);
    const float scale = unit * strip.scale(octet * Layout<F>::HALVES, half);
    float min = 0;
    if constexpr (Strip<F>::HAS_MIN) min = strip.min_unit() * strip.min(octet * Layout<F>::HALVES, half);
    Floats weights;
#pragma unroll
    for (int i = 0; i < OCTET; ++i) {
      // A byte that is offset by 128, under the exponent of 2^23, is that float plus 128 plus its level.
      const float level =
          bit_cast<float>(permute_bytes(levels[i / 4] ^ TOP_BITS, 0x4B00, 0x5440 + i % 4)) - (0x1p23f + 128);
      weights[i] = Strip<F>::HAS_MIN ? fmaf(scale, level, min) : scale * level;
    }
    if (column + octet * GROUP_WIDTH < k) out.set_eight(out_row, column + octet * GROUP_WIDTH, k, weights);
  }
}

}  // namespace bitlane
