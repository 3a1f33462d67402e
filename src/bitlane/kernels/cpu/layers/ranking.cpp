// The best few of many scores: a token's experts, and the candidates for the next token.
//
// The best so far are kept in order. Once that list is full, few scores beat its last, so most vectors
// are dismissed by one comparison.
#include "common/draws.h"
#include "cpu/layers/views.h"

namespace bitlane {
namespace {

// `load_scores(at, count)` gives a vector of them. A tie goes to the lower id.
template <bool NAN_FIRST, class LoadScores>
BL_INLINE void rank(float* best, i32* ids, i64 wanted, i64 size, LoadScores load_scores) {
  const auto beats = [](float a, float b) { return a > b || (NAN_FIRST ? a != a && b == b : a == a && b != b); };
  i64 kept = 0;
  for (i64 at = 0; at < size; at += LANES) {
    const Floats scores = load_scores(at, size - at);
    if (kept == wanted && all(scores <= best[wanted - 1])) continue;
    for (i64 lane = 0; lane < lesser<i64>(LANES, size - at); ++lane) {
      if (kept == wanted && !beats(scores[lane], best[wanted - 1])) continue;
      i64 place = kept < wanted ? kept++ : wanted - 1;
      for (; place && beats(scores[lane], best[place - 1]); --place)
        best[place] = best[place - 1], ids[place] = ids[place - 1];
      best[place] = scores[lane], ids[place] = at + lane;
    }
  }
}

struct Scoring {
  const float *logit_bias, *choice_bias;
  i64 sigmoids, normalized;
  float scale;
};

// A task owns a run of tokens.
void route(Task task, Rows<i32> ids, Rows<float> shares, Rows<const float> logits, Scoring rule, i64 tokens,
           i64 experts, i64 used) {
  constexpr float LEAST_TOTAL = 1e-20f;
  for (i64 token = task.begin(tokens), end = task.end(tokens); token < end; ++token) {
    const auto plus = [](Floats values, const float* bias, i64 at, i64 count) {
      return bias ? values + load(bias + at, count) : values;
    };
    const auto scores = [&](i64 at, i64 count) {
      const Floats biased = plus(load(logits[token] + at, count), rule.logit_bias, at, count);
      return rule.sigmoids ? sigmoid(biased) : biased;
    };
    float* best = shares[token];
    rank<false>(best, ids[token], used, experts,
                [&](i64 at, i64 count) { return plus(scores(at, count), rule.choice_bias, at, count); });
    for (i64 place = 0; place < used && rule.choice_bias; ++place) best[place] = scores(ids[token][place], 1)[0];
    const float first = best[0];
    float total = LEAST_TOTAL;
    for (i64 place = 0; place < used; ++place)
      total += best[place] = rule.sigmoids ? best[place] : __builtin_expf(best[place] - first);
    for (i64 place = 0; place < used; ++place)
      best[place] = best[place] / (!rule.sigmoids || rule.normalized ? total : 1) * rule.scale;
  }
}

i32 draw_token(const Draw* draws, i64 row, float* logits, i64 vocabulary) {
  const Draw& draw = draws[row];
  for (int i = 0; i < draw.adjustment_count; ++i) draw.adjustments(draws)[i].apply(logits);
  const u32* mask = draw.mask(draws);
  const int count = lesser<i64>(draw.top_k, vocabulary);
  float gaps[MAX_CANDIDATES], shares[MAX_CANDIDATES], weights[MAX_CANDIDATES];
  i32 ids[MAX_CANDIDATES];
  rank<true>(gaps, ids, count, vocabulary, [&](i64 at, i64 left) {
    Floats scores = load(logits + at, left);
    if (mask)
      for (int lane = 0; lane < LANES; ++lane) scores[lane] = masked(scores[lane], mask, at + lane);
    return scores;
  });
  const float best = gaps[0];
  if (!is_finite(best)) return NOT_FINITE;
  for (int i = 0; i < count; ++i)
    gaps[i] -= best, shares[i] = __builtin_expf(gaps[i]), weights[i] = __builtin_expf(gaps[i] / draw.temperature);
  return ids[draw.choose(gaps, shares, weights, count)];
}

// A task owns one row.
void sample(Task task, i32* out, Rows<float> logits, const Draw* draws, i64 vocabulary) {
  out[task.index] = draw_token(draws, task.index, logits[task.index], vocabulary);
}

void take_integers(Task, i32* out, const i32* values, const i32* places, const i32* others, i64 count) {
  for (i64 i = 0; i < count; ++i) out[i] = places[i] < 0 ? others[i] : values[places[i]];
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(route, bitlane::route)
BL_ENTRY(sample, bitlane::sample)
BL_ENTRY(take, bitlane::take_integers)
