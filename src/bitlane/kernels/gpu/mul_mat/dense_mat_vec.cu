// A few tokens times dense weights of any k, stride and alignment, in one launch and in float32.
//
// A block owns ROWS rows for the pairs from blockIdx.y * TOKENS on. A thread owns runs of eight columns, and works the
// activation out for them itself. With routing, TOKENS is 1.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

template <class W, int ROWS, int TOKENS, int MOST_WARPS>
__global__ void __launch_bounds__(MOST_WARPS* WARP)
    dense_mat_vec(const __grid_constant__ Products products, const Activation<> activation, const Routing routing,
                  int pairs) {
  const Product& product = products.of_this_block();
  const int first_row = (blockIdx.x - product.first_block) * ROWS, k = activation.k;
  const int first_pair = (blockIdx.z * gridDim.y + blockIdx.y) * TOKENS;
  activation.prefetch();
  if (routing.ids || !products.constant || first_pair >= pairs) wait_for_previous_kernel();
  if (first_pair >= pairs) return;
  const int expert = routing.expert(first_pair);
  const u8* matrix = product.weights + (routing.knows(expert) ? expert : 0) * product.expert_stride;

  Pack<W, 8> weights[ROWS];
  const auto load = [&](int column) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {  // rows past the end repeat the last one
      const u8* row = matrix + lesser<int>(first_row + r, product.rows - 1) * product.row_stride;
      weights[r] = load_eight(reinterpret_cast<const W*>(row) + column, k - column);
    }
  };
  int column = 8 * threadIdx.x;
  load(column);
  wait_for_previous_kernel();
  release_next_kernel();

  float sums[TOKENS][ROWS + 1] = {};  // the last is the sum of squares
  while (column - 8 * lane_index() < k) {
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) {
      const Floats x = activation.eight(routing.x_row(lesser(first_pair + t, pairs - 1)), column, sums[t][ROWS]);
#pragma unroll
      for (int i = 0; i < 8 * ROWS; ++i) sums[t][i / 8] += to_float(weights[i / 8][i % 8]) * x[i % 8];
    }
    load(column += 8 * blockDim.x);
  }

  __shared__ float of_warp[MOST_WARPS][TOKENS][ROWS + 1];
#pragma unroll
  for (int i = 0; i < TOKENS * (ROWS + 1); ++i) {
    const float sum = warp_sum(sums[i % TOKENS][i / TOKENS]);
    if (lane_index() == 0) of_warp[threadIdx.x / WARP][i % TOKENS][i / TOKENS] = sum;
  }
  __syncthreads();
  const int t = threadIdx.x / ROWS, r = threadIdx.x % ROWS, pair = first_pair + t, row = first_row + r;
  if (t >= TOKENS || pair >= pairs || row >= product.rows) return;
  float sum = 0, squares = 0;
  for (int warp = 0; warp < blockDim.x / WARP; ++warp) sum += of_warp[warp][t][r], squares += of_warp[warp][t][ROWS];
  sum *= routing.knows(expert) ? activation.row_factor(squares) : not_a_number();
  product.out.set(pair, row, sum + (products.residual ? products.residual.get(pair, row) : 0));
}

}  // namespace bitlane
