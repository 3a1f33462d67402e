// prepare_attention, and rope and store_cache, which are the same with only queries or only values.
//
// A warp owns one head of one token, numbered through the queries, the keys and the values. Lane n owns dimensions
// n, n + 32 and so on, and reads their partners in the rotation for itself, from L1.
#include "gpu/layers/operands.h"

namespace bitlane {

struct Source {
  Heads<const float> x;
  const float* norm;  // or null
  alignas(8) int heads;
};

template <int SIZE, int PAIRS, bool ADJACENT, int WARPS>
__global__ void __launch_bounds__(WARPS* WARP, 1)
    prepare_attention(Heads<float> out, Heads<f16> keys, Heads<f16> values, Source q, Source k, Source v,
                      const float* frequencies, const int* first_position, float eps) {
  constexpr int OWNED = ceil_div(SIZE, WARP);
  const int token = blockIdx.x, lane = lane_index();
  int head = blockIdx.y * WARPS + threadIdx.x / WARP;
  const bool is_query = head < q.heads, is_value = head >= q.heads + k.heads;
  const Source source = is_query ? q : is_value ? v : k;
  head -= is_query ? 0 : is_value ? q.heads + k.heads : q.heads;

  release_next_kernel();
  if (token == 0 && lane * WARP < SIZE && source.norm) prefetch_to_l2(source.norm + lane * WARP);
  if (token == 0 && lane * WARP < PAIRS) prefetch_to_l2(frequencies + lane * WARP);
  wait_for_previous_kernel();
  if (head >= source.heads) return;

  const float* x = source.x[token][head];
  const float* norm = source.norm ? source.norm : x;  // read all the same, so that no branch holds loads back
  const auto weighted = [&](int dimension) {
    const float weight = norm[dimension];
    return x[dimension] * (source.norm ? weight : 1);
  };
  const int position = *first_position + token;
  float own[OWNED], squares = 0;
#pragma unroll
  for (int i = 0; i < OWNED; ++i) {
    const int dimension = lesser(i * WARP + lane, SIZE - 1);
    squares += i * WARP + lane < SIZE ? x[dimension] * x[dimension] : 0;
    own[i] = weighted(dimension);
    if (i * WARP >= 2 * PAIRS) continue;
    const int turned = lesser(dimension, 2 * PAIRS - 1), distance = ADJACENT ? 1 : PAIRS;
    const bool is_second = ADJACENT ? turned % 2 : turned >= PAIRS;
    const float partner = weighted(is_second ? turned - distance : turned + distance) * (is_second ? 1 : -1);
    const float angle = within_one_turn(position * frequencies[ADJACENT ? turned / 2 : turned - is_second * PAIRS]);
    const float rotated = own[i] * fast_cos(angle) + partner * fast_sin(angle);
    own[i] = dimension == turned && !is_value ? rotated : own[i];
  }

  squares = warp_sum(squares);
  const float scale = source.norm ? fast_rsqrt(squares * (1.0f / SIZE) + eps) : 1;
  const auto write = [&]<class T>(T* to) {
#pragma unroll
    for (int i = 0; i < OWNED; ++i)
      if (i * WARP + lane < SIZE) to[i * WARP + lane] = from_float<T>(own[i] * scale);
  };
  if (is_query)
    write(out[token][head]);
  else
    write((is_value ? values : keys)[head][position]);
}

}  // namespace bitlane
