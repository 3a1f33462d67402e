// The activation as int8, once for all the blocks that multiply it. A warp owns a step of row blockIdx.y.
#include "gpu/mul_mat/int8.h"

namespace bitlane {

template <class X>
__global__ void quantize_steps(u8* out, int row_bytes, const Activation<AlignedRows<X> > activation, int steps) {
  release_next_kernel();
  const int step = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
  const int row = blockIdx.y, column = TokenStep::own_column(step);
  if (blockIdx.x == 0) activation.prefetch_norm();
  activation.prefetch(row, column);
  wait_for_previous_kernel();
  if (step >= steps) return;
  TokenStep& mine = reinterpret_cast<TokenStep*>(out + row * row_bytes)[step];
  mine.fill(activation, activation.x.get_eight(row, column, activation.k), row, step);
}

}  // namespace bitlane
