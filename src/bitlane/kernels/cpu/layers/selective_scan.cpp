// Mamba's recurrence. A task owns a run of channels, and takes them block by block through all spans.
//
// A state is used where it lies, with lanes along each channel's own row. Time steps and outputs have a lane for each
// channel, so the products of LANES channels are summed together.
#include "cpu/layers/views.h"

namespace bitlane {
namespace {

constexpr i64 BLOCK = 128;  // channels, whose states and rates stay in the first-level cache
constexpr i64 TOKENS_AHEAD = 2;

struct SelectiveScan {
  Rows<float> out;
  Heads<float> states;
  Batch batch;
  Rows<const float> x, dt, a, b, c;
  const float *dt_bias, *d;
  i64 channels, size;

  // One token, for the `count` channels from `first` on.
  BL_INLINE void step(i64 token, i64 first, i64 count, Rows<float> before, Rows<float> after) const {
    const Floats input = load(x[token] + first, count);
    const Floats steps = softplus(load(dt[token] + first, count) + load(dt_bias + first, count));
    const Floats writes = steps * input;
    Floats products[LANES] = {};
    for_each_vector(size, [&](i64 at, i64 used) BL_INLINE_LAMBDA {
      const Floats into = load(b[token] + at, used), from = load(c[token] + at, used);
      for (i64 lane = 0; lane < count; ++lane) {
        const Floats decay = exp(steps[lane] * load(a[first + lane] + at, used));
        const Floats updated = decay * load(before[first + lane] + at, used) + writes[lane] * into;
        store(after[first + lane] + at, updated, used);
        products[lane] += updated * from;
      }
    });
    store(out[token] + first, sums_of(products) + load(d + first, count) * input, count);
  }
};

void selective_scan(Task task, SelectiveScan op) {
  const i64 lines = ceil_div(op.channels, LINE_FLOATS), end = lesser(op.channels, task.end(lines) * LINE_FLOATS);
  for (i64 first = task.begin(lines) * LINE_FLOATS; first < end; first += BLOCK) {
    const i64 channels = lesser(BLOCK, end - first);
    for (int index = 0; index < op.batch.spans; ++index) {
      const Span span = op.batch.span(index);
      Rows<float> before = op.states[span.source], after = op.states[span.target];
      for (i64 token = span.first; token < span.first + span.length; ++token, before = after) {
        if (const i64 ahead = token + TOKENS_AHEAD; ahead < op.batch.rows) {
          prefetch_row(op.x[ahead] + first, channels);
          prefetch_row(op.dt[ahead] + first, channels);
          prefetch_row(op.out[ahead] + first, channels);
        }
        for_each_vector(channels,
                        [&](i64 at, i64 count) BL_INLINE_LAMBDA { op.step(token, first + at, count, before, after); });
        if (const i32 slot = op.batch.checkpoint(token))
          convert_row(op.states[slot][first], after[first], channels * op.size);
      }
    }
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(selective_scan, bitlane::selective_scan)
