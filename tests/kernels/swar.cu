// Applies the byte tricks that GPU decoders use to pairs of words.
#include "gpu/intrinsics.h"

namespace bitlane {

__global__ void swar(Pack<u32, 4>* results, const u32* a, const u32* b) {
  wait_for_previous_kernel();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 negative = spread_top_bits(b[i]) & vcmpne4(a[i], 0u);
  results[i] = {vcmpne4(a[i], b[i]), vsub4(a[i], b[i]), spread_top_bits(b[i]), negate_bytes(a[i], negative)};
}

}  // namespace bitlane
