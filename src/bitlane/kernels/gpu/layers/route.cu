// route. A warp owns one token, and lane n experts n, n + 32 and so on. Round r finds the best that is left, for lane
// r.
#include "gpu/layers/operands.h"
#include "gpu/layers/ranking.h"

namespace bitlane {

constexpr float LEAST_TOTAL = 1e-20f;

template <int EXPERTS, bool SIGMOIDS>
__global__ void route(Rows<int> ids, Rows<float> shares, Rows<const float> logits, const float* logit_bias,
                      const float* choice_bias, int used, int normalized, float scale) {
  constexpr int OWNED = ceil_div(EXPERTS, WARP);
  const int token = blockIdx.x, lane = lane_index();
  const auto own = [&](int i) { return lesser(i * WARP + lane, EXPERTS - 1); };
  release_next_kernel();
  float scores[OWNED], choice_biases[OWNED];
#pragma unroll
  for (int i = 0; i < OWNED; ++i)
    scores[i] = logit_bias ? logit_bias[own(i)] : 0, choice_biases[i] = choice_bias ? choice_bias[own(i)] : 0;
  wait_for_previous_kernel();

  u32 left[OWNED];
#pragma unroll
  for (int i = 0; i < OWNED; ++i) scores[i] += logits[token][own(i)];
#pragma unroll
  for (int i = 0; i < OWNED; ++i) {
    if (SIGMOIDS) scores[i] = sigmoid(scores[i]);
    left[i] = i * WARP + lane < EXPERTS ? ordered(scores[i] + choice_biases[i]) : 0;
  }

  int id = 0;
#pragma unroll 1
  for (int round = 0; round < used; ++round) {
    u32 best = 0, holder = EXPERTS;
#pragma unroll
    for (int i = 0; i < OWNED; ++i) best = greater(best, left[i]);
    best = warp_max_unsigned(best);
#pragma unroll
    for (int i = OWNED - 1; i >= 0; --i) holder = left[i] == best ? i * WARP + lane : holder;
    holder = ~warp_max_unsigned(~holder);  // the lowest
#pragma unroll
    for (int i = 0; i < OWNED; ++i) left[i] = i * WARP + lane == holder ? 0 : left[i];
    if (lane == round) id = holder;
  }
  float score = 0;
#pragma unroll
  for (int i = 0; i < OWNED; ++i)
    if (const float held = shuffle(scores[i], id % WARP); i == id / WARP) score = held;

  const float first = shuffle(score, 0), weight = lane >= used ? 0 : SIGMOIDS ? score : fast_exp(score - first);
  const float share = weight * (!SIGMOIDS || normalized ? fast_reciprocal(warp_sum(weight) + LEAST_TOTAL) : 1);
  if (lane < used) ids[token][lane] = id, shares[token][lane] = share * scale;
}

}  // namespace bitlane
