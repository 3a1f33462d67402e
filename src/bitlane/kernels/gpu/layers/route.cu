// route. A warp owns one token, and lane n experts n, n + 32 and so on. Round r finds the best that is left, for lane
// r.
#include "gpu/layers/operands.h"
#include "gpu/layers/ranking.h"

namespace bitlane {

template <int EXPERTS>
__global__ void route(Rows<int> ids, Rows<float> shares, Rows<const float> logits, int used) {
  constexpr int OWNED = ceil_div(EXPERTS, WARP);
  release_next_kernel();
  wait_for_previous_kernel();
  const int token = blockIdx.x, lane = lane_index();

  u32 left[OWNED];
#pragma unroll
  for (int i = 0; i < OWNED; ++i) left[i] = i * WARP + lane < EXPERTS ? ordered(logits[token][i * WARP + lane]) : 0;

  float logit = 0;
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
    if (lane == round) logit = score_of(best), id = holder;
  }

  const float highest = shuffle(logit, 0), weight = lane < used ? fast_exp(logit - highest) : 0;
  const float share = weight * fast_reciprocal(warp_sum(weight));
  if (lane < used) ids[token][lane] = id, shares[token][lane] = share;
}

}  // namespace bitlane
