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

template <int SIZE, int PAIRS, bool ADJACENT>
__global__ void prepare_attention(Heads<float> out, Heads<f16> keys, Heads<f16> values, Source q, Source k, Source v,
                                  const float* frequencies, const int* first_position, float eps) {
  constexpr int OWNED = ceil_div(SIZE, WARP);
  const int token = blockIdx.x, lane = lane_index();
  int head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
  const bool is_query = head < q.heads, is_value = head >= q.heads + k.heads;
  const Source source = is_query ? q : is_value ? v : k;
  head -= is_query ? 0 : is_value ? q.heads + k.heads : q.heads;

  release_next_kernel();
  if (token == 0 && lane * WARP < SIZE && source.norm) prefetch_to_l2(source.norm + lane * WARP);
  if (token == 0 && lane * WARP < PAIRS) prefetch_to_l2(frequencies + lane * WARP);
  wait_for_previous_kernel();
  if (head >= source.heads) return;

  const float* x = source.x[token][head];
  const auto weighted = [&](int dimension) { return x[dimension] * (source.norm ? source.norm[dimension] : 1); };
  const auto is_turned = [&](int dimension) { return dimension < 2 * PAIRS && !is_value; };
  const int position = *first_position + token;
  float own[OWNED], partner[OWNED], frequency[OWNED], squares = 0;
#pragma unroll
  for (int i = 0; i < OWNED; ++i) {
    const int dimension = i * WARP + lane;
    if (dimension >= SIZE) break;
    squares += x[dimension] * x[dimension];
    own[i] = weighted(dimension);
    if (!is_turned(dimension)) continue;
    const bool is_second = ADJACENT ? dimension % 2 : dimension >= PAIRS;
    const int distance = ADJACENT ? 1 : PAIRS;
    partner[i] = weighted(is_second ? dimension - distance : dimension + distance) * (is_second ? 1 : -1);
    frequency[i] = frequencies[ADJACENT ? dimension / 2 : dimension - is_second * PAIRS];
  }

  const float scale = source.norm ? fast_rsqrt(warp_sum(squares) * (1.0f / SIZE) + eps) : 1;
#pragma unroll
  for (int i = 0; i < OWNED; ++i) {
    const int dimension = i * WARP + lane;
    if (dimension >= SIZE) break;
    if (is_turned(dimension)) {
      const float angle = within_one_turn(position * frequency[i]);
      own[i] = own[i] * fast_cos(angle) + partner[i] * fast_sin(angle);
    }
    if (is_query)
      out[token][head][dimension] = own[i] * scale;
    else
      (is_value ? values : keys)[head][position][dimension] = from_float<f16>(own[i] * scale);
  }
}

}  // namespace bitlane
