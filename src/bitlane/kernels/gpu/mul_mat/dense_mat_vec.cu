// A few tokens at a time times dense weights of any k, stride and alignment, in one launch and in float32.
//
// A block owns ROWS rows for TOKENS pairs; with routing, for one. A thread owns runs of eight columns, and works out
// their activation itself. The order of a token's sums depends on k alone.
#include "gpu/mul_mat/known.h"

namespace bitlane {

// warp_sum of COUNT values, each of which ends in a run of WARP / COUNT lanes. Lanes trade halves, so it takes few
// shuffles.
template <int COUNT, int MASK = WARP / 2>
BL_INLINE float warp_sums(const Pack<float, COUNT>& values) {
  if constexpr (COUNT == 1) {
    return warp_sum<2 * MASK>(values[0]);
  } else {
    const bool is_high = lane_index() & MASK;
    Pack<float, COUNT / 2> kept;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      const float low = values[i], high = values[COUNT / 2 + i];
      kept[i] = (is_high ? high : low) + shuffle_xor(is_high ? low : high, MASK);
    }
    return warp_sums<COUNT / 2, MASK / 2>(kept);
  }
}

// With AlignedRows, the weights are aligned too.
template <class W, class Matrix, int ROWS, int TOKENS, int MOST_WARPS, u32 HAS>
__global__ void __launch_bounds__(MOST_WARPS* WARP, is_same<Matrix, Rows> ? 1
                                                    : TOKENS > 1          ? 2
                                                    : sizeof(W) == 2      ? 4
                                                                          : 3)
    dense_mat_vec(const __grid_constant__ Products products, const Activation<Matrix> given_activation,
                  const Routing given_routing, int pairs) {
  const auto activation = Known<HAS>::activation(given_activation);
  const Routing routing = Known<HAS>::routing(given_routing);
  using Piece = Pack<u32, lesser<int>(2 * sizeof(W), 4)>;  // of a run, for one load
  constexpr int PIECES = 8 * sizeof(W) / sizeof(Piece);
  const Products::Place place = Known<HAS>::place(products, blockIdx.x);
  const Product& product = place.product;
  const int first_row = place.block * ROWS, k = activation.k;
  const int first_pair = (blockIdx.z * gridDim.y + blockIdx.y) * TOKENS;
  const auto pair_of = [&](int token) { return lesser(first_pair + token, pairs - 1); };
  activation.prefetch_norm();
  if (routing.ids || !products.constant) wait_for_previous_kernel();
  const int expert = routing.expert(pair_of(0));
  const u8* matrix = product.weights + routing.known_or_first(expert) * product.expert_stride;

  Pack<Piece, PIECES> weights[ROWS];
  const auto row_start = [&](int r) {  // rows past the end repeat the last one
    return reinterpret_cast<const W*>(matrix + lesser<int>(first_row + r, product.rows - 1) * product.row_stride);
  };
  const auto load = [&](int column) {
    const auto from = [&](int r) { return row_start(r) + column; };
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
  if (const int next = column + 8 * blockDim.x; next < k)
#pragma unroll
    for (int r = 0; r < ROWS; ++r) prefetch_to_l2(row_start(r) + next);
  wait_for_previous_kernel();
  release_next_kernel();

  Pack<float, TOKENS * ROWS> sums = {};
  Pack<float, TOKENS> squares = {};
#pragma unroll 1
  for (;;) {
    Floats x[TOKENS];
#pragma unroll
    for (int token = 0; token < TOKENS; ++token)
      x[token] = activation.x.get_eight(routing.x_row(pair_of(token)), column, k);
#pragma unroll
    for (int token = 0; token < TOKENS; ++token)
      x[token] = activation.activated(x[token], routing.x_row(pair_of(token)), column, squares[token]);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const Floats row = to_floats(bit_cast<Pack<W, 8> >(weights[r]));
#pragma unroll
      for (int i = 0; i < 8 * TOKENS; ++i)
        sums[i / 8 * ROWS + r] = fmaf(row[i % 8], x[i / 8][i % 8], sums[i / 8 * ROWS + r]);
    }
    column += 8 * blockDim.x;
    if (column - 8 * lane_index() >= k) break;
    load(column);
  }

  static_assert(TOKENS * ROWS <= WARP, "a thread of the first warp writes each result");
  __shared__ float sums_of[MOST_WARPS][TOKENS * ROWS], squares_of[MOST_WARPS][TOKENS];
  sums_of[threadIdx.x / WARP][lane_index() * TOKENS * ROWS / WARP] = warp_sums(sums);
  squares_of[threadIdx.x / WARP][lane_index() * TOKENS / WARP] = warp_sums(squares);
  __syncthreads();
  const int token = threadIdx.x / ROWS, pair = first_pair + token, row = first_row + threadIdx.x % ROWS;
  if (token >= TOKENS || pair >= pairs || row >= product.rows) return;
  float sum = 0, all_squares = 0;
#pragma unroll
  for (int warp = 0; warp < MOST_WARPS; ++warp)
    if (warp < blockDim.x / WARP) sum += sums_of[warp][threadIdx.x], all_squares += squares_of[warp][token];
  const float factor = routing.knows(expert) ? activation.row_factor(all_squares) : not_a_number();
  const Rows residual = Known<HAS>::residual(products);
  Known<HAS>::out(product.out).set(pair, row, fmaf(sum, factor, residual ? residual.get(pair, row) : 0));
}

}  // namespace bitlane
