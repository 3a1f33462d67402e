// Two matrices, element by element. A thread owns VECTOR neighbours of one row. A SCALAR b has one number a row.
#include "gpu/layers/operands.h"

namespace bitlane {

struct Add {
  static BL_INLINE float of(float a, float b) { return a + b; }
};

struct Mul {
  static BL_INLINE float of(float a, float b) { return a * b; }
};

struct SoftCap {
  static BL_INLINE float of(float a, float b) { return b * (2 * sigmoid(2 * a * fast_reciprocal(b)) - 1); }
};

template <int CURVE>
struct Gated {
  static BL_INLINE float of(float a, float b) { return curved(Curve(CURVE), a) * b; }
};

template <class Op, int VECTOR, bool SCALAR>
__global__ void elementwise(Rows<float> out, Rows<const float> a, Rows<const float> b, int width) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int row = blockIdx.x, column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
  if (column >= width) return;
  auto left = load<VECTOR>(a[row] + column);
  const auto right = load<SCALAR ? 1 : VECTOR>(b[row] + (SCALAR ? 0 : column));
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) left[i] = Op::of(left[i], right[SCALAR ? 0 : i]);
  store(out[row] + column, left);
}

}  // namespace bitlane
