// Merges the parts of attention by their weights, and applies the sink and the gate.
//
// LANES neighbouring threads own eight columns of one query, and share out its parts. This is a launch of its own
// because that costs less than a hand-over between blocks, and reads the parts through every multiprocessor.
#include "gpu/layers/attention_part.h"

namespace bitlane {

template <int SIZE, int UNIT, int HEADS, int LANES, int THREADS, int FEWEST_PARTS>
__global__ void __launch_bounds__(THREADS, 1)
    attention_merge(Heads<float> out, Heads<const float> gate, const float* sinks, Batch batch,
                    Parts<SIZE, UNIT> parts) {
  constexpr int AT_ONCE = 5;  // parts that a thread has in flight
  const u32 row = blockIdx.x, pack = (blockIdx.y * THREADS + threadIdx.x) / LANES, lane = threadIdx.x % LANES;
  const u32 head = lesser<u32>(pack / (SIZE / 8), HEADS - 1), column = pack % (SIZE / 8) * 8;
  const u32 query = row * HEADS + head, queries = batch.rows * HEADS;
  release_next_kernel();
  const float sink = sinks ? sinks[head] * LOG2_E : MASKED;
  const int position = parts.window.local(batch.position(row));
  const int count = position < 0 ? 0 : position / parts.keys_in_part(position) + 1;
  wait_for_previous_kernel();
  if (count < FEWEST_PARTS) return;

  const auto gates = gate ? load<8>(gate[row][head] + column) : Pack<float, 8>{};
  Pack<float, 8> sums = {};
  float highest = NO_SCORE, total = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += AT_ONCE * LANES) {
    Pack<u32, 4> pairs[AT_ONCE] = {};
    float scores[AT_ONCE], raised = highest;
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      const int index = first + n * LANES + lane;
      const Part<SIZE>* part = element(parts.of_queries, index * queries + query);
      scores[n] = MASKED;
      if (index < count) pairs[n] = load<4>(part->pairs + column / 2), scores[n] = part->log_weight;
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

  const float scale = fast_reciprocal(warp_sum<LANES>(total) + fast_exp2(sink - highest));
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = warp_sum<LANES>(sums[i]) * scale * (gate ? sigmoid(gates[i]) : 1);
  if (lane == 0 && pack / (SIZE / 8) < HEADS) store(out[row][head] + column, sums);
}

}  // namespace bitlane
