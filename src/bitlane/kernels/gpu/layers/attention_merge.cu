// Merges the parts of attention by their weights, and applies the gate.
//
// LANES neighbouring threads own eight columns of one query, and share out its parts. This is a launch of its own
// because that costs less than a hand-over between blocks, and reads the parts through every multiprocessor.
#include "gpu/layers/attention_part.h"

namespace bitlane {

template <int SIZE, int HEADS, int LANES, int THREADS>
__global__ void __launch_bounds__(THREADS, 1)
    attention_merge(Heads<float> out, Heads<const float> gate, Parts<SIZE> parts, int tokens) {
  constexpr int AT_ONCE = 5;  // parts that a thread has in flight
  const u32 pack = (blockIdx.x * THREADS + threadIdx.x) / LANES, queries = tokens * HEADS;
  const u32 query = lesser(pack / (SIZE / 8), queries - 1), column = pack % (SIZE / 8) * 8, lane = threadIdx.x % LANES;
  release_next_kernel();
  wait_for_previous_kernel();

  const int count = *parts.count;
  const auto gates = gate ? load<8>(gate[query / HEADS][query % HEADS] + column) : Pack<float, 8>{};
  Pack<float, 8> sums = {};
  float highest = NO_SCORE, total = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += AT_ONCE * LANES) {
    Pack<u32, 4> pairs[AT_ONCE] = {};
    float scores[AT_ONCE], raised = highest;
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      const int split = first + n * LANES + lane;
      const Part<SIZE>* part = element(parts.of_splits, split * queries + query);
      scores[n] = MASKED;
      if (split < count) pairs[n] = load<4>(part->pairs + column / 2), scores[n] = part->log_weight;
    }
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) raised = fmaxf(raised, scores[n]);
    raised = warp_max<LANES>(raised);
    const float kept = fast_exp2(highest - raised);
    highest = raised, total *= kept;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] *= kept;
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      if (first + n * LANES >= count) break;
      const float weight = fast_exp2(scores[n] - highest);
      total += weight;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += weight * unpack_pair<f16>(pairs[n][i / 2], i % 2);
    }
  }

  const float scale = fast_reciprocal(warp_sum<LANES>(total));
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = warp_sum<LANES>(sums[i]) * scale * (gate ? sigmoid(gates[i]) : 1);
  if (lane == 0 && pack / (SIZE / 8) < queries) store(out[query / HEADS][query % HEADS] + column, sums);
}

}  // namespace bitlane
