// Deals pairs into batches that each have one expert, in one block. Unknown ids share the expert after the last.
//
// The order within an expert varies from run to run, but no result depends on a pair's slot.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

// Slots and batches that are left over get -1.
__global__ void sort_pairs(i32* pair_of_slot, i32* expert_of_batch, i32* slot_of_pair, const Routing routing, int pairs,
                           int batches, int batch_size) {
  const int bins = routing.experts + 1;
  int* counts = dynamic_shared<int>();
  int* next_slot = counts + bins;
  const auto bin_of = [&](int pair) { return lesser<u32>(routing.ids[pair], routing.experts); };
  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) counts[bin] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();

  for (int slot = threadIdx.x; slot < batches * batch_size; slot += blockDim.x) pair_of_slot[slot] = -1;
  for (int batch = threadIdx.x; batch < batches; batch += blockDim.x) expert_of_batch[batch] = -1;
#pragma unroll 4
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) atomic_add(&counts[bin_of(pair)], 1);
  __syncthreads();

  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) counts[bin] = ceil_div(counts[bin], batch_size);
  __syncthreads();
  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
    int first = 0;
    for (int earlier = 0; earlier < bin; ++earlier) first += counts[earlier];
    for (int batch = first; batch < first + counts[bin]; ++batch) expert_of_batch[batch] = bin;
    next_slot[bin] = first * batch_size;
  }
  __syncthreads();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    const int slot = atomic_add(&next_slot[bin_of(pair)], 1);
    pair_of_slot[slot] = pair, slot_of_pair[pair] = slot;
  }
}

}  // namespace bitlane
