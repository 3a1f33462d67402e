// Rows of dense weights in another type: those that `ids` names, or those from `first` on. A block owns a row.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

template <class W>
__global__ void pick_rows(const Rows out, const u8* table, i64 stride, const i32* ids, int first, int rows, int k) {
  wait_for_previous_kernel();
  release_next_kernel();
  const u32 row = ids ? ids[blockIdx.x] : first + blockIdx.x;
  const W* from = reinterpret_cast<const W*>(table + row * stride);
  for (int column = 8 * threadIdx.x; column < k; column += 8 * blockDim.x) {
    const float nan = not_a_number();
    out.set_eight(
        blockIdx.x, column, k,
        row < rows ? to_floats(load_eight(from + column, k - column)) : Floats{nan, nan, nan, nan, nan, nan, nan, nan});
  }
}

}  // namespace bitlane
