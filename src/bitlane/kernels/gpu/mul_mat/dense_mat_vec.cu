// One token at a time times dense weights of any k, stride and alignment, in one launch and in float32.
//
// A block owns ROWS rows for one pair. A thread owns runs of eight columns, and works out their activation itself.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

// With AlignedRows, the weights are aligned too.
template <class W, class Matrix, int ROWS, int MOST_WARPS>
__global__ void __launch_bounds__(MOST_WARPS* WARP, is_same<Matrix, Rows> ? 1
                                                    : sizeof(W) == 2      ? 4
                                                                          : 3)
    dense_mat_vec(const __grid_constant__ Products products, const Activation<Matrix> activation, const Routing routing,
                  int pairs) {
  using Piece = Pack<u32, lesser<int>(2 * sizeof(W), 4)>;  // of a run, for one load
  constexpr int PIECES = 8 * sizeof(W) / sizeof(Piece);
  const Products::Place place = products.of_this_block();
  const Product& product = place.product;
  const int first_row = place.block * ROWS, k = activation.k;
  const int pair = lesser<int>(blockIdx.z * gridDim.y + blockIdx.y, pairs - 1), x_row = routing.x_row(pair);
  activation.prefetch_norm();
  if (routing.ids || !products.constant) wait_for_previous_kernel();
  const int expert = routing.expert(pair);
  const u8* matrix = product.weights + routing.known_or_first(expert) * product.expert_stride;

  Pack<Piece, PIECES> weights[ROWS];
  const auto load = [&](int column) {
    const auto from = [&](int r) {  // rows past the end repeat the last one
      return reinterpret_cast<const W*>(matrix + lesser<int>(first_row + r, product.rows - 1) * product.row_stride) +
             column;
    };
    if constexpr (!is_same<Matrix, Rows>) {
#pragma unroll
      for (int i = 0; i < ROWS * PIECES; ++i)
        weights[i / PIECES][i % PIECES] =
            column < k ? load_streaming(reinterpret_cast<const Piece*>(from(i / PIECES)) + i % PIECES) : Piece{};
    } else {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) weights[r] = bit_cast<Pack<Piece, PIECES> >(load_eight(from(r), k - column));
    }
  };
  int column = 8 * threadIdx.x;
  load(column);
  wait_for_previous_kernel();
  release_next_kernel();

  float sums[ROWS + 1] = {};  // the last is the sum of squares
#pragma unroll 1
  for (;;) {
    const Floats x = activation.eight(x_row, column, sums[ROWS]);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const Floats row = to_floats(bit_cast<Pack<W, 8> >(weights[r]));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[r] = fmaf(row[i], x[i], sums[r]);
    }
    column += 8 * blockDim.x;
    if (column - 8 * lane_index() >= k) break;
    load(column);
  }

  __shared__ float of_warp[MOST_WARPS][ROWS + 1];
#pragma unroll
  for (int i = 0; i <= ROWS; ++i) of_warp[threadIdx.x / WARP][i] = warp_sum(sums[i]);
  __syncthreads();
  const int row = first_row + threadIdx.x;
  if (threadIdx.x >= ROWS || row >= product.rows || pair != blockIdx.z * gridDim.y + blockIdx.y) return;
  float sum = 0, squares = 0;
  for (int warp = 0; warp < blockDim.x / WARP; ++warp)
    sum += of_warp[warp][threadIdx.x], squares += of_warp[warp][ROWS];
  sum *= routing.knows(expert) ? activation.row_factor(squares) : not_a_number();
  product.out.set(pair, row, sum + (products.residual ? products.residual.get(pair, row) : 0));
}

}  // namespace bitlane
