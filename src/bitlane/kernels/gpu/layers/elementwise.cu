// add, mul and silu_mul of two matrices. A thread owns VECTOR neighbours of one row.
#include "gpu/layers/operands.h"

namespace bitlane {

struct Add {
  static BL_INLINE float of(float a, float b) { return a + b; }
};

struct Mul {
  static BL_INLINE float of(float a, float b) { return a * b; }
};

struct SiluMul {
  static BL_INLINE float of(float a, float b) { return silu(a) * b; }
};

template <class Op, int VECTOR>
__global__ void elementwise(Rows<float> out, Rows<const float> a, Rows<const float> b, int width) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int row = blockIdx.x, column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
  if (column >= width) return;
  auto left = load<VECTOR>(a[row] + column);
  const auto right = load<VECTOR>(b[row] + column);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) left[i] = Op::of(left[i], right[i]);
  store(out[row] + column, left);
}

}  // namespace bitlane
