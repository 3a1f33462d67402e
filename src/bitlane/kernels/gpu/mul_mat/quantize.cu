// The activation as int8, once for all the blocks that multiply it. A warp owns a step of row blockIdx.y.
#include "gpu/mul_mat/known.h"
#include "gpu/mul_mat/panels.h"

namespace bitlane {

// Waits for the previous kernel, and returns the warp's step.
template <class Source>
BL_INLINE int begin_step(const Source& activation, int row) {
  release_next_kernel();
  const int step = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
  if (blockIdx.x == 0) activation.prefetch_norm();
  activation.prefetch(row, TokenStep<>::own_column(step));
  wait_for_previous_kernel();
  return step;
}

// For mat_vec, where a token's steps follow each other.
template <class X, u32 HAS>
__global__ void quantize_steps(u8* out, int row_bytes, const Activation<AlignedRows<X> > given, int steps) {
  const auto activation = Known<HAS>::activation(given);
  const int row = blockIdx.y, step = begin_step(activation, row);
  if (step >= steps) return;
  auto& mine = reinterpret_cast<TokenStep<>*>(out + row * row_bytes)[step];
  mine.fill(activation, activation.x.get_eight(row, mine.own_column(step), activation.k), row, step);
}

// For mat_batch, where blockIdx.y is a pair.
template <class X, u32 HAS>
__global__ void quantize_batches(const Int8Batches batches, const Activation<AlignedRows<X> > given,
                                 const Routing routing) {
  const auto activation = Known<HAS>::activation(given);
  const int pair = blockIdx.y, row = routing.x_row(pair), step = begin_step(activation, row);
  if (step >= batches.steps) return;
  const Floats x = activation.x.get_eight(row, TokenStep<>::own_column(step), activation.k);
  const u32 slot = batches.slot_of_pair ? batches.slot_of_pair[pair] : pair, size = batches.size;
  auto& mine = batches.step_of(slot / size, step)[slot % size];
  batches.measures_of(slot)[step] = mine.fill(activation, x, row, step);
}

}  // namespace bitlane
