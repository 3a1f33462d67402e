// Many tokens times bfloat16 weights with short rows, at any stride and alignment, in one launch.
//
// All of k fits in shared memory, so there is no pipeline: a block stages SIDE rows of each operand once, padded with
// zeros, and makes a square of the result. A warp owns 16 tokens and 32 rows of it.
#include "gpu/mul_mat/operands.h"

namespace bitlane {

constexpr int SIDE = 64, MOST_K = 128, WARPS = 8;
using Staged = u32[SIDE][MOST_K / 2 + 4];  // pairs; the padding puts eight neighbouring rows in different banks

// Row i of `staged` gets the matrix's row first + order(i). Rows past the end repeat the last one.
template <class T, class Order>
BL_INLINE void stage(Staged& staged, const u8* matrix, i64 stride, int first, int rows, int k, Order order) {
#pragma unroll
  for (int turn = 0; turn < SIDE / WARPS; ++turn) {
    const int i = turn * WARPS + threadIdx.x / WARP;
    const T* row = reinterpret_cast<const T*>(matrix + lesser(first + order(i), rows - 1) * stride);
    const auto value = [&](int column) { return column < k ? to_float(row[column]) : 0.0f; };
#pragma unroll
    for (int run = 0; run < MOST_K / 2 / WARP; ++run) {
      const int pair = run * WARP + lane_index();
      staged[i][pair] = pack_pair<bf16>(value(2 * pair), value(2 * pair + 1));
    }
  }
}

template <class X>
__global__ void __launch_bounds__(WARPS* WARP, 3)
    short_mat_mat(const __grid_constant__ Products products, const Rows x, int tokens, int k) {
  alignas(16) __shared__ Staged staged_x, staged_weights;
  const Products::Place place = products.of_this_block();
  const Product& product = place.product;
  const int first_row = place.block * SIDE, first_token = blockIdx.y * SIDE, lane = lane_index();
  const int my_tokens = threadIdx.x / WARP / 2 * 16, my_rows = threadIdx.x / WARP % 2 * 32;

  // Lane c of a quad gets columns 2c and 2c + 1 of each of four products. In this order those are eight rows in a run.
  const auto interleaved = [](int i) { return i / 32 * 32 + i % 8 / 2 * 8 + i % 32 / 8 * 2 + i % 2; };
  if (!products.constant) wait_for_previous_kernel();
  stage<bf16>(staged_weights, product.weights, product.row_stride, first_row, product.rows, k, interleaved);
  wait_for_previous_kernel();
  release_next_kernel();
  stage<X>(staged_x, x.bytes, x.stride, first_token, tokens, k, [](int i) { return i; });
  __syncthreads();

  float sums[4][4] = {};
  for (int pair = 0; 2 * pair < k; pair += 8) {
    u32 a[4], left[4], right[4];
    load_pieces(a, &staged_x[my_tokens + lane % 16][pair + lane / 16 * 4]);
    load_pieces(left, &staged_weights[my_rows + lane][pair]);
    load_pieces(right, &staged_weights[my_rows + lane][pair + 4]);
#pragma unroll
    for (int j = 0; j < 4; ++j) mma_16x8x16<bf16>(sums[j], a, {left[j], right[j]});
  }

  const int row = first_row + my_rows + lane % 4 * 8;
#pragma unroll
  for (int bottom = 0; bottom < 2; ++bottom) {
    const int token = first_token + my_tokens + 8 * bottom + lane / 4;
    if (token >= tokens) return;
    Floats values = products.residual ? products.residual.get_eight(token, row, product.rows) : Floats{};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += sums[i / 2][2 * bottom + i % 2];
    product.out.set_eight(token, row, product.rows, values);
  }
}

}  // namespace bitlane
