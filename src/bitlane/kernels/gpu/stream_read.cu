// Reads memory as fast as it comes, to measure the device's bandwidth. A block owns one run of 16-byte packs.
#include "gpu/math.h"

namespace bitlane {

template <int THREADS, int PACKS_PER_THREAD>
__global__ void __launch_bounds__(THREADS) stream_read(int* checksums, const Pack<u32, 4>* packs) {
  wait_for_previous_kernel();
  packs += i64(blockIdx.x) * THREADS * PACKS_PER_THREAD + threadIdx.x;
  u32 sum = 0;
#pragma unroll 8
  for (int i = 0; i < PACKS_PER_THREAD; ++i) {
    const Pack<u32, 4> pack = load_streaming(packs + i * THREADS);
    sum += pack[0] + pack[1] + pack[2] + pack[3];
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) checksums[(blockIdx.x * THREADS + threadIdx.x) / WARP] = sum;
}

}  // namespace bitlane
