// prepare_attention, and rope and store_cache, which are the same with only queries or only values.
//
// A warp owns one head of one row, numbered through the queries, the keys and the values. Lane n owns dimensions
// n, n + 32 and so on, and reads their partners in the rotation for itself, from L1.
#include "common/q8_cache.h"
#include "gpu/layers/operands.h"

namespace bitlane {

constexpr u16 NAN_BITS = 0x7E00;

struct Source {
  Heads<const float> x;
  const float *bias, *norm;  // or null
  alignas(8) int heads;
};

struct Temperature {
  float growth;
  alignas(8) int period;

  BL_INLINE float at(int position) const { return 1 + growth / LOG2_E * fast_log2(1 + position / period); }
};

template <int SIZE, int PAIRS, bool ADJACENT, bool BIASES, int WARPS, bool Q8_KEYS, bool Q8_VALUES>
__global__ void __launch_bounds__(WARPS* WARP, 1)
    prepare_attention(Heads<float> out, Cache<f16> keys, Cache<f16> values, Source q, Source k, Source v,
                      const float* frequencies, float magnitude, Temperature temperature, Batch batch, float eps) {
  constexpr int OWNED = ceil_div(SIZE, WARP);
  const int row = blockIdx.x, lane = lane_index();
  int head = blockIdx.y * WARPS + threadIdx.x / WARP;
  const bool is_query = head < q.heads, is_value = head >= q.heads + k.heads;
  const Source source = is_query ? q : is_value ? v : k;
  head -= is_query ? 0 : is_value ? q.heads + k.heads : q.heads;

  release_next_kernel();
  if (row == 0 && lane * WARP < SIZE && source.norm) prefetch_to_l2(source.norm + lane * WARP);
  if (BIASES && source.bias && head < source.heads && lane * WARP < SIZE)
    prefetch_to_l2(source.bias + head * SIZE + lane * WARP);
  if (row == 0 && lane * WARP < PAIRS) prefetch_to_l2(frequencies + lane * WARP);
  const int position = batch.position(row);
  const bool has_work = head < source.heads && position >= 0;
  const i32* pages = batch.pages(batch.table(row));
  f16* const cell = has_work && !is_query ? (is_value ? values : keys).cell(pages, head, position, SIZE) : nullptr;
  const float sharpening = is_query && temperature.growth ? temperature.at(position) : 1;
  wait_for_previous_kernel();
  if (!has_work) return;

  const float* x = source.x[row][head];
  const float* norm = source.norm ? source.norm : x;  // read all the same, so that no branch holds loads back
  const float* bias = source.bias ? source.bias + head * SIZE : x;
  const auto biased = [&](int dimension) {
    if constexpr (!BIASES) return x[dimension];
    const float offset = bias[dimension];
    return x[dimension] + (source.bias ? offset : 0);
  };
  const auto weighted = [&](int dimension) {
    const float weight = norm[dimension];
    return biased(dimension) * (source.norm ? weight : 1);
  };
  float own[OWNED], squares = 0;
#pragma unroll
  for (int i = 0; i < OWNED; ++i) {
    const int dimension = lesser(i * WARP + lane, SIZE - 1);
    squares += i * WARP + lane < SIZE ? biased(dimension) * biased(dimension) : 0;
    own[i] = weighted(dimension);
    if (i * WARP >= 2 * PAIRS) continue;
    const int turned = lesser(dimension, 2 * PAIRS - 1), distance = ADJACENT ? 1 : PAIRS;
    const bool is_second = ADJACENT ? turned % 2 : turned >= PAIRS;
    const float partner = weighted(is_second ? turned - distance : turned + distance) * (is_second ? 1 : -1);
    const float angle = within_one_turn(position * frequencies[ADJACENT ? turned / 2 : turned - is_second * PAIRS]);
    const float rotated = magnitude * (own[i] * fast_cos(angle) + partner * fast_sin(angle));
    own[i] = dimension == turned && !is_value ? rotated : own[i];
  }

  squares = warp_sum(squares);
  const float scale = sharpening * (source.norm ? fast_rsqrt(squares * (1.0f / SIZE) + eps) : 1);
#pragma unroll
  for (int i = 0; i < OWNED; ++i) {
    const float value = own[i] * scale;
    if (!is_query && (is_value ? Q8_VALUES : Q8_KEYS)) {
      static_assert(Q8_BLOCK == WARP, "the lanes hold one block at a time");
      const Q8Cells to = Q8Cells::at(is_value ? values : keys, pages, head, position, SIZE);
      const f16 step = q8_scale(warp_max_unsigned(magnitude_bits(value)));  // lanes past the head repeat its last
      if (lane == 0) to.scales[i] = step;
      if (i * WARP + lane < SIZE) to.codes[i * WARP + lane] = q8_code(value, to_float(step));
      continue;
    }
    if (i * WARP + lane >= SIZE) break;
    if (is_query)
      out[row][head][i * WARP + lane] = value;
    else
      cell[i * WARP + lane] = fabsf(value) < LEAST_PAST_F16 ? from_float<f16>(value) : f16{NAN_BITS};
  }
}

}  // namespace bitlane
