// Mamba's recurrence. A task owns a run of channels, and takes them block by block through all spans.
//
// A state is used where it lies, with lanes along each channel's own row. Time steps and outputs have a lane for each
// channel, so the products of LANES channels are summed together. A block lies within one group, and BY_HEADS one head.
#include "cpu/layers/views.h"

namespace bitlane {
namespace {

constexpr i64 BLOCK_VALUES = 2048;  // of the state, which stay in the first-level cache with their rates
constexpr i64 TOKENS_AHEAD = 2;

struct SelectiveScan {
  Rows<float> out;
  Heads<float> states;
  Batch batch;
  Rows<const float> x, dt, a, gate;
  Heads<const float> b, c;
  const float *dt_bias, *d;
  i64 channels, size, head_size, group_size;

  // One token, for the `count` channels from `first` on.
  template <bool BY_HEADS>
  BL_INLINE void step(i64 token, i64 group, i64 head, i64 first, i64 count, Rows<float> before,
                      Rows<float> after) const {
    const auto each = [&](const float* values) { return BY_HEADS ? splat(values[head]) : load(values + first, count); };
    const Floats input = load(x[token] + first, count), steps = softplus(each(dt[token]) + each(dt_bias));
    const Floats writes = steps * input, shared_decay = BY_HEADS ? exp(steps * *a[head]) : Floats{};
    const float *b_row = b[token][group], *c_row = c[token][group];
    Floats products[LANES] = {};
    for_each_vector(size, [&](i64 at, i64 used) BL_INLINE_LAMBDA {
      const Floats into = load(b_row + at, used), from = load(c_row + at, used);
      for (i64 lane = 0; lane < count; ++lane) {
        const Floats decay = BY_HEADS ? shared_decay : exp(steps[lane] * load(a[first + lane] + at, used));
        const Floats updated = decay * load(before[first + lane] + at, used) + writes[lane] * into;
        store(after[first + lane] + at, updated, used);
        products[lane] += updated * from;
      }
    });
    const Floats result = sums_of(products) + each(d) * input;
    store(out[token] + first, gate ? result * silu(load(gate[token] + first, count)) : result, count);
  }

  template <bool BY_HEADS>
  BL_INLINE void scan(Span span, i64 first, i64 count) const {
    const i64 group = first / group_size, head = first / head_size;
    Rows<float> before = states[span.source], after = states[span.target];
    for (i64 token = span.first; token < span.first + span.length; ++token, before = after) {
      if (const i64 ahead = token + TOKENS_AHEAD; ahead < batch.rows) {
        prefetch_row(x[ahead] + first, count), prefetch_row(out[ahead] + first, count);
        prefetch_row(b[ahead][group], size), prefetch_row(c[ahead][group], size);
        prefetch_row(dt[ahead] + head, BY_HEADS ? 1 : count);
        if (gate) prefetch_row(gate[ahead] + first, count);
      }
      for_each_vector(count, [&](i64 at, i64 lanes) BL_INLINE_LAMBDA {
        step<BY_HEADS>(token, group, head, first + at, lanes, before, after);
      });
      if (const i32 slot = batch.checkpoint(token)) convert_row(states[slot][first], after[first], count * size);
    }
  }
};

template <bool BY_HEADS>
void selective_scan(Task task, SelectiveScan op) {
  const i64 segment = BY_HEADS ? op.head_size : op.group_size, segment_lines = ceil_div(segment, LINE_FLOATS);
  const i64 lines = op.channels / segment * segment_lines, block_lines = ceil_div(BLOCK_VALUES, LINE_FLOATS * op.size);
  for (i64 line = task.begin(lines), end = task.end(lines); line < end;) {
    const i64 offset = line % segment_lines * LINE_FLOATS, first = line / segment_lines * segment + offset;
    const i64 count = lesser(lesser(block_lines, end - line) * LINE_FLOATS, segment - offset);
    for (int index = 0; index < op.batch.spans; ++index) op.scan<BY_HEADS>(op.batch.span(index), first, count);
    line += ceil_div(count, LINE_FLOATS);
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(selective_scan, bitlane::selective_scan<false>)
BL_ENTRY(selective_heads, bitlane::selective_scan<true>)
