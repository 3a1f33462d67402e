// What the attention kernels share.
//
// The queries of one key head are numbered token by token, and within a token through the heads of its group, so
// that all of them share each key and value that is read.
#pragma once

#include "cpu/layers/views.h"

namespace bitlane {

struct Attention {
  Heads<float> out;
  Heads<const float> q, gate;
  Heads<const f16> keys, values;
  const i32* position;
  i64 key_heads, group, queries, size;
  float scale;

  template <class T>
  BL_INLINE T* row(Heads<T> operand, i64 key_head, i64 query) const {
    return operand[query / group][key_head * group + query % group];
  }

  // How many keys a query sees.
  BL_INLINE i64 seen_by(i64 query) const { return *position + query / group + 1; }

  // From a query's sum of weighted values and the total of its weights.
  void finish(i64 key_head, i64 query, const float* sums, float total) const {
    float* result = row(out, key_head, query);
    const float* gates = gate ? row(gate, key_head, query) : nullptr;
    for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      const Floats mean = load(sums + at, count) * (1 / total);
      store(result + at, gates ? mean * sigmoid(load(gates + at, count)) : mean, count);
    });
  }
};

// The softmax of each lane, as its scores arrive tile by tile. Weights are relative to the greatest score so far.
struct RunningSoftmax {
  Floats peak = splat(-__FLT_MAX__);  // finite, so that a lane that has seen no key has weights of zero
  Floats total = {};

  // Hides the scores of keys that a lane does not see.
  static BL_INLINE Floats masked(Floats scores, Ints seen) { return seen ? scores : splat(-__builtin_inff()); }

  // Returns the factor that brings earlier sums to the new peak.
  BL_INLINE Floats raise(Floats tile_peak) {
    const Floats raised = max(peak, tile_peak), factor = exp(peak - raised);
    peak = raised;
    total *= factor;
    return factor;
  }

  BL_INLINE Floats weigh(Floats scores) {
    const Floats weights = exp(scores - peak);
    total += weights;
    return weights;
  }
};

}  // namespace bitlane
