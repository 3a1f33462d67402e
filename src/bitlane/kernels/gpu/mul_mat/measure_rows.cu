// The range of each row of packed weights, for exact.h. A warp owns a band.
#include "gpu/mul_mat/exact.h"
#include "gpu/mul_mat/operands.h"

namespace bitlane {

// `bands` counts those of every matrix in the stack.
template <class F>
__global__ void measure_rows(u8* tiles, const StoredCodebook* codebook, i64 bands, int rows, int steps,
                             int band_bytes) {
  // A product may cancel to nothing and still have its rounding. And Factor overflows on a scale past 2^104.
  constexpr float ROUNDING = 0x1p-8f, GREATEST = 0x1p96f;
  const Codebook<F, 1> book(codebook);
  wait_for_previous_kernel();
  const i64 band = i64(blockIdx.x) * (blockDim.x / WARP) + threadIdx.x / WARP;
  const int row = lane_index() / PARTS, part = lane_index() % PARTS;
  if (band >= bands) return;

  float largest = 0;
  for (int step = 0; step < steps; ++step) {
    Strip<F> strip;
    strip.load(tiles + band * band_bytes + step * Layout<F>::BYTES, row, part);
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const auto group = Group<F>::of(strip, octet * Layout<F>::HALVES, Strip<F>::half_of(part));
      const Octet levels = strip.levels(octet, part, book);
      float sum = ROUNDING * (fabsf(group.scale.value) + fabsf(group.min));
#pragma unroll 1
      for (u64 bytes = bit_cast<u64>(levels), left = OCTET; left; bytes >>= 8, --left)
        sum += fabsf(fmaf(group.scale.value, i8(bytes), group.min));
      largest = max_or_nan(largest, fabsf(warp_sum<PARTS>(sum)));
    }
  }
  const int bands_each = ceil_div(rows, TILE_ROWS);
  u8* ranges = tiles + bands * band_bytes + band / bands_each * ranges_each(rows);
  ranges[band % bands_each * TILE_ROWS + row] =
      stored_range(power_above(largest < GREATEST ? largest : not_a_number()));
}

}  // namespace bitlane
