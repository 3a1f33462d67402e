// A short causal convolution over time. A task owns a run of channels, and takes each block of them through all tokens.
//
// Lanes run along the channels. A block's taps and latest inputs are turned into planes, one for each step in time; the
// input planes are a ring, in which each token replaces the oldest.
#include "cpu/layers/views.h"

namespace bitlane {
namespace {

constexpr i64 BLOCK = 256;  // channels
constexpr int MAX_WIDTH = 16;

using Plane = float[BLOCK];

// Calls move(channel, step, index) for each element of dense rows of `width`. The usual widths are constants, for
// which the compiler makes shuffles of the loop.
template <class Move>
BL_INLINE void for_each_element(i64 channels, i64 width, Move move) {
  const auto loop = [&](i64 steps) BL_INLINE_LAMBDA {
    for (i64 channel = 0; channel < channels; ++channel)
      for (i64 step = 0; step < steps; ++step) move(channel, step, channel * steps + step);
  };
  width == 2 ? loop(2) : width == 3 ? loop(3) : width == 4 ? loop(4) : loop(width);
}

[[gnu::noinline]] void to_planes(Plane* __restrict planes, const float* __restrict rows, i64 channels, i64 width) {
  for_each_element(channels, width, [&](i64 channel, i64 step, i64 index) { planes[step][channel] = rows[index]; });
}

[[gnu::noinline]] void from_planes(float* __restrict rows, const Plane* __restrict planes, i64 channels, i64 width) {
  for_each_element(channels, width, [&](i64 channel, i64 step, i64 index) { rows[index] = planes[step][channel]; });
}

struct Convolution {
  Rows<float> out;
  Rows<const float> output_gate;
  const float *taps, *bias;
  i64 silu, tokens, channels, width;

  // Calls visit(first, channels) for each block of the task, whose share is whole cache lines.
  template <class Visit>
  BL_INLINE void for_each_block(const Task& task, Visit visit) const {
    const i64 lines = ceil_div(channels, LINE_FLOATS), end = lesser(channels, task.end(lines) * LINE_FLOATS);
    for (i64 first = task.begin(lines) * LINE_FLOATS; first < end; first += BLOCK)
      visit(first, lesser(BLOCK, end - first));
  }

  // Input number i of the window, in which the state comes first, lives in plane (i + start) % width. The start is such
  // that the last token leaves the next state in the first planes.
  i64 plane_of(i64 input) const { return (input + width - tokens % width) % width; }

  // One token's outputs for a block of channels.
  void convolve(i64 token, i64 first, i64 size, const Plane* tap_planes, const Plane* ring) const {
    const float* inputs[MAX_WIDTH];
    for (i64 step = 0, plane = plane_of(token); step < width; ++step, plane = plane + 1 < width ? plane + 1 : 0)
      inputs[step] = ring[plane];
    const Convolution op = *this;  // a copy that no store can alias
    for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      Floats sum = op.bias ? load(op.bias + first + at, count) : Floats{};
      for (i64 step = 0; step < op.width; ++step) sum += load(tap_planes[step] + at) * load(inputs[step] + at);
      if (op.silu) sum = bitlane::silu(sum);
      if (op.output_gate) sum *= load(op.output_gate[token] + first + at, count);
      store(op.out[token] + first + at, sum, count);
    });
  }
};

void causal_conv(Task task, Convolution op, Rows<const float> window) {
  Scratch scratch(task);
  Plane *taps = scratch.take<Plane>(op.width), *ring = scratch.take<Plane>(op.width);
  op.for_each_block(task, [&](i64 first, i64 size) {
    to_planes(taps, op.taps + first * op.width, size, op.width);
    for (i64 input = 0; input < op.width - 1 + op.tokens; ++input) {
      float* plane = ring[op.plane_of(input)];
      for (i64 channel = 0; channel < size; ++channel) plane[channel] = window[first + channel][input];
      if (input >= op.width - 1) op.convolve(input - (op.width - 1), first, size, taps, ring);
    }
  });
}

void conv_update(Task task, Convolution op, float* state, Rows<const float> x, Rows<const float> input_gate) {
  constexpr i64 TOKENS_AHEAD = 2;
  const i64 kept = op.width - 1;
  Scratch scratch(task);
  Plane *taps = scratch.take<Plane>(op.width), *ring = scratch.take<Plane>(op.width), *old = scratch.take<Plane>(kept);
  op.for_each_block(task, [&](i64 first, i64 size) {
    to_planes(taps, op.taps + first * op.width, size, op.width);
    to_planes(old, state + first * kept, size, kept);
    for (i64 input = 0; input < kept; ++input) convert_row(ring[op.plane_of(input)], old[input], size);
    for (i64 token = 0; token < op.tokens; ++token) {
      if (token + TOKENS_AHEAD < op.tokens) {
        prefetch_row(x[token + TOKENS_AHEAD] + first, size);
        prefetch_row(op.out[token + TOKENS_AHEAD] + first, size);
      }
      float* plane = ring[op.plane_of(kept + token)];
      for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
        const Floats input = load(x[token] + first + at, count);
        store(plane + at, input_gate ? input * load(input_gate[token] + first + at, count) : input);
      });
      op.convolve(token, first, size, taps, ring);
    }
    from_planes(state + first * kept, ring, size, kept);
  });
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(causal_conv, bitlane::causal_conv)
BL_ENTRY(conv_update, bitlane::conv_update)
