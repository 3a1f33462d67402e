// The weighted sum of a token's experts, the shared expert and the residual. A task owns a run of tokens.
#include "cpu/layers/views.h"

namespace bitlane {

// What each expert's result is multiplied by and what is then added, where those are given.
struct ExpertTerms {
  Rows<const i32> ids;
  Rows<const float> scales, biases;
};

void mix_experts(Task task, Rows<float> out, Heads<const float> routed, Rows<const float> shares,
                 Rows<const float> shared, Rows<const float> shared_gate, Rows<const float> residual, ExpertTerms terms,
                 i64 tokens, i64 used, i64 width) {
  for (i64 token = task.begin(tokens), end = task.end(tokens); token < end; ++token) {
    const Floats shared_share = shared_gate ? sigmoid(splat(*shared_gate[token])) : splat(1);
    for_each_vector(width, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      Floats sum = shared ? shared_share * load(shared[token] + at, count) : Floats{};
      for (i64 place = 0; place < used; ++place) {
        Floats values = load(routed[token][place] + at, count);
        if (terms.scales) values *= *terms.scales[terms.ids[token][place]];
        if (terms.biases) values += load(terms.biases[terms.ids[token][place]] + at, count);
        sum += shares[token][place] * values;
      }
      store(out[token] + at, residual ? sum + load(residual[token] + at, count) : sum, count);
    });
  }
}

}  // namespace bitlane

BL_ENTRY(mix_experts, bitlane::mix_experts)
