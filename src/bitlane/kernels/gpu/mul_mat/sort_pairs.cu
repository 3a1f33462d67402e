// Deals pairs into batches that each have one expert. Unknown ids share the expert after the last.
//
// A warp owns an expert's bin. Every block counts all the pairs, so none waits for another, and places only those of
// its own bins. The order within a bin varies from run to run, but no result depends on a pair's slot.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

// Batches that are left over get -1, and so do the slots that are left over in the others.
template <int WARPS>
__global__ void __launch_bounds__(WARPS* WARP) sort_pairs(i32* pair_of_slot, i32* expert_of_batch, i32* slot_of_pair,
                                                          const Routing routing, int pairs, int batches, u32 size) {
  constexpr int THREADS = WARPS * WARP;
  __shared__ int next_slot[WARPS];
  int* counts = dynamic_shared<int>();
  const int bins = routing.experts + 1, first_bin = blockIdx.x * WARPS, warp = warp_index();
  const auto bin_of = [&](int pair) { return lesser<u32>(routing.ids[pair], routing.experts); };
  for (int bin = threadIdx.x; bin < bins; bin += THREADS) counts[bin] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();

#pragma unroll 8
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) atomic_add(&counts[bin_of(pair)], 1);
  __syncthreads();

  if (const int bin = first_bin + warp; bin < bins) {
    int earlier = 0;
    for (int other = lane_index(); other < bin; other += WARP) earlier += ceil_div<u32>(counts[other], size);
    const int first = warp_sum(earlier), end = first + ceil_div<u32>(counts[bin], size);
    for (int batch = first + lane_index(); batch < (bin == bins - 1 ? batches : end); batch += WARP)
      expert_of_batch[batch] = batch < end ? bin : -1;
    for (u32 slot = first * size + counts[bin] + lane_index(); slot < end * size; slot += WARP) pair_of_slot[slot] = -1;
    next_slot[warp] = first * size;
  }
  __syncthreads();

#pragma unroll 8
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
    const u32 owner = bin_of(pair) - first_bin;
    if (owner >= WARPS) continue;
    const int slot = atomic_add(&next_slot[owner], 1);
    pair_of_slot[slot] = pair, slot_of_pair[pair] = slot;
  }
}

}  // namespace bitlane
