// mix_experts. A thread owns VECTOR neighbouring columns of one token, and has all its experts' loads in flight at
// once.
#include "gpu/layers/operands.h"

namespace bitlane {

// What each expert's result is multiplied by and what is then added, where those are given.
struct ExpertTerms {
  Rows<const i32> ids;
  Rows<const float> scales, biases;
  i64 experts;
};

template <int USED, int VECTOR, int MOST_THREADS, bool SCALES, bool BIASES>
__global__ void __launch_bounds__(MOST_THREADS, 1)
    mix_experts(Rows<float> out, Heads<const float> routed, Rows<const float> shares, Rows<const float> shared,
                Rows<const float> shared_gate, Rows<const float> residual, ExpertTerms terms, int width) {
  release_next_kernel();
  const int token = blockIdx.x, column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
  if (gridDim.x == 1 && column < width) {  // the first use of an operand is slow, even if it lies in L2
    // The ids are most likely there, and a wrong guess does no harm.
    const volatile i32* ids = terms.ids[0];
#pragma unroll
    for (int place = 0; place < BIASES * USED; ++place)
      prefetch_to_l2(terms.biases[lesser<u32>(ids[place], terms.experts - 1)] + column);
    prefetch_to_l2(routed[0][0] + column), prefetch_to_l2(shares[0]);
    if (residual) prefetch_to_l2(residual[0] + column);
    if (shared) prefetch_to_l2(shared[0] + column);
    if (shared_gate) prefetch_to_l2(shared_gate[0]);
  }
  wait_for_previous_kernel();
  if (column >= width) return;

  using Values = Pack<float, VECTOR>;
  Values sums = residual ? load<VECTOR>(residual[token] + column) : Values{};
  const Values common = shared ? load<VECTOR>(shared[token] + column) : Values{};
  const float common_gate = shared_gate ? *shared_gate[token] : 0;
  const auto add = [&](float share, const Values& values) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sums[i] += share * values[i];
  };
#pragma unroll
  for (int place = 0; place < USED; ++place) {
    const float share = shares[token][place];
    const int expert = SCALES || BIASES ? terms.ids[token][place] : 0;
    add(SCALES ? share * *terms.scales[expert] : share, load<VECTOR>(routed[token][place] + column));
    if (BIASES) add(share, load<VECTOR>(terms.biases[expert] + column));
  }
  add(shared_gate ? sigmoid(common_gate) : 1, common);
  store(out[token] + column, sums);
}

}  // namespace bitlane
