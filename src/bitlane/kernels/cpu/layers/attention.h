// What the attention kernels share.
//
// A span's queries of one key head are numbered token by token, and within a token through the heads of their group,
// so that all of them share each key and value that is read.
#pragma once

#include "common/window.h"
#include "cpu/layers/cache.h"

namespace bitlane {

struct Attention {
  Heads<float> out;
  Heads<const float> q, gate;
  AnyCache keys, values;
  const float* sinks;
  Batch batch;
  Window window;
  i64 group, size;
  float scale;
};

// The queries of one span, as the window has narrowed it, and one key head.
struct Queries {
  const Attention& op;
  Span span;
  i64 key_head;

  BL_INLINE i64 count() const { return span.length * op.group; }

  template <class T>
  BL_INLINE T* row(Heads<T> operand, i64 query) const {
    return operand[span.first + query / op.group][key_head * op.group + query % op.group];
  }

  // The keys up to a query's own. It sees the last of them that fit the window.
  BL_INLINE i64 seen_by(i64 query) const { return span.position + query / op.group + 1; }

  // The cells from here to the end of the page are neighbours. Those of an 8-bit cache are good only for prefetching.
  BL_INLINE const f16* cell(AnyCache from, i64 position) const {
    const i32* pages = op.batch.pages(span.table);
    if (!from.is_q8) return from.cache.cell(pages, key_head, position, op.size);
    return reinterpret_cast<const f16*>(Q8Cells::at(from.cache, pages, key_head, position, op.size).codes);
  }

  template <class T>
  BL_INLINE void read(Rows<T> to, AnyCache from, i64 position, i64 count) const {
    from.read(to, op.batch.pages(span.table), key_head, position, count, op.size);
  }

  // From a query's sum of weighted values and the total of its weights, which are relative to the score `peak`.
  void finish(i64 query, const float* sums, float total, float peak) const {
    if (op.sinks) total += exp(splat(op.sinks[key_head * op.group + query % op.group] - peak))[0];
    float* result = row(op.out, query);
    const float* gates = op.gate ? row(op.gate, query) : nullptr;
    for_each_vector(op.size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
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
