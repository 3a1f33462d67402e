// clamped_swiglu. A thread owns VECTOR neighbours of one row.
#include "gpu/layers/operands.h"

namespace bitlane {

template <int VECTOR>
__global__ void clamped_swiglu(Rows<float> out, Rows<const float> gate, Rows<const float> x, const i32* ids,
                               Rows<const float> gate_biases, Rows<const float> x_biases, float limit, float steepness,
                               int width) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int row = blockIdx.x, column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
  if (column >= width) return;
  const auto gates = load<VECTOR>(gate[row] + column);
  auto values = load<VECTOR>(x[row] + column);
  Pack<float, VECTOR> gate_bias = {}, x_bias = {};
  if (ids) gate_bias = load<VECTOR>(gate_biases[ids[row]] + column), x_bias = load<VECTOR>(x_biases[ids[row]] + column);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    // Unlike fminf and fmaxf, these keep a NaN.
    const float opening = lesser(gates[i] + gate_bias[i], limit);
    values[i] = opening * sigmoid(steepness * opening) * (greater(lesser(values[i] + x_bias[i], limit), -limit) + 1);
  }
  store(out[row] + column, values);
}

}  // namespace bitlane
