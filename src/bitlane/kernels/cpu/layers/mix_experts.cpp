// The weighted sum of a token's experts, the shared expert and the residual. A task owns a run of tokens.
#include "cpu/layers/views.h"

namespace bitlane {

void mix_experts(Task task, Rows<float> out, Heads<const float> routed, Rows<const float> shares,
                 Rows<const float> shared, Rows<const float> shared_gate, Rows<const float> residual, i64 tokens,
                 i64 used, i64 width) {
  for (i64 token = task.begin(tokens), end = task.end(tokens); token < end; ++token) {
    const Floats shared_share = sigmoid(splat(*shared_gate[token]));
    for_each_vector(width, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      Floats sum = shared_share * load(shared[token] + at, count);
      for (i64 expert = 0; expert < used; ++expert)
        sum += shares[token][expert] * load(routed[token][expert] + at, count);
      store(out[token] + at, residual ? sum + load(residual[token] + at, count) : sum, count);
    });
  }
}

}  // namespace bitlane

BL_ENTRY(mix_experts, bitlane::mix_experts)
