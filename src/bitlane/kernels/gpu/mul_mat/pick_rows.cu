// Rows of dense weights in another type: those that `ids` names, or all. A block owns a row.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

__global__ void pick_rows(const Rows out, const Rows table, const i32* ids, int rows, int k) {
  wait_for_previous_kernel();
  release_next_kernel();
  const u32 row = ids ? ids[blockIdx.x] : blockIdx.x;
  for (int column = 8 * threadIdx.x; column < k; column += 8 * blockDim.x) {
    const float nan = not_a_number();
    out.set_eight(blockIdx.x, column, k,
                  row < rows ? table.get_eight(row, column, k) : Floats{nan, nan, nan, nan, nan, nan, nan, nan});
  }
}

}  // namespace bitlane
