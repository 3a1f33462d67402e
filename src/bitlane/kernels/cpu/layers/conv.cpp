// A short causal convolution over time. A task owns a run of channels, and takes each block of them through all spans.
//
// Lanes run along the channels. A block's taps and latest inputs are turned into planes, one for each step in time. The
// inputs in use slide along a window of planes, and go back to its start after RUN rows.
#include "cpu/layers/views.h"

namespace bitlane {
namespace {

constexpr i64 BLOCK = 256;  // channels
constexpr i64 RUN = 16;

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
  float* states;
  Batch batch;
  i64 silu, channels, width;

  // `read_history(planes, span, index, first, size)` gives the inputs before a span, and `read_input(plane, row, first,
  // size)` those of a row, for a block of channels. A task's share of the channels is whole cache lines.
  template <class ReadHistory, class ReadInput>
  BL_INLINE void run(const Task& task, ReadHistory read_history, ReadInput read_input) const {
    Scratch scratch(task);
    Plane *tap_planes = scratch.take<Plane>(width), *window = scratch.take<Plane>(width - 1 + RUN);
    const i64 lines = ceil_div(channels, LINE_FLOATS), end = lesser(channels, task.end(lines) * LINE_FLOATS);
    for (i64 first = task.begin(lines) * LINE_FLOATS; first < end; first += BLOCK) {
      const i64 size = lesser(BLOCK, end - first), kept = width - 1;
      const auto save = [&](i64 slot, const Plane* latest) {
        from_planes(states + (slot * channels + first) * kept, latest, size, kept);
      };
      to_planes(tap_planes, taps + first * width, size, width);
      for (int index = 0; index < batch.spans && batch.span(index).length; ++index) {
        const Span span = batch.span(index);
        read_history(window, span, index, first, size);
        i64 oldest = 0;
        for (i64 row = span.first; row < span.first + span.length; ++row) {
          if (oldest == RUN) __builtin_memmove(window, window + RUN, kept * sizeof(Plane)), oldest = 0;
          read_input(window[oldest + kept], row, first, size);
          convolve(row, first, size, tap_planes, window + oldest++);
          if (batch.checkpoint(row)) save(batch.checkpoint(row), window + oldest);
        }
        save(span.target, window + oldest);
      }
    }
  }

  // One row's outputs for a block of channels.
  void convolve(i64 row, i64 first, i64 size, const Plane* tap_planes, const Plane* inputs) const {
    const Convolution op = *this;  // a copy that no store can alias
    for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      Floats sum = op.bias ? load(op.bias + first + at, count) : Floats{};
      for (i64 step = 0; step < op.width; ++step) sum += load(tap_planes[step] + at) * load(inputs[step] + at);
      if (op.silu) sum = bitlane::silu(sum);
      if (op.output_gate) sum *= load(op.output_gate[row] + first + at, count);
      store(op.out[row] + first + at, sum, count);
    });
  }
};

void causal_conv(Task task, Convolution op, Rows<const float> window) {
  const i64 kept = op.width - 1;
  const auto read_column = [&](float* plane, i64 column, i64 first, i64 size) {
    for (i64 channel = 0; channel < size; ++channel) plane[channel] = window[first + channel][column];
  };
  op.run(
      task,
      [&](Plane* planes, Span, i64 index, i64 first, i64 size) {
        for (i64 step = 0; step < kept; ++step) read_column(planes[step], index * kept + step, first, size);
      },
      [&](float* plane, i64 row, i64 first, i64 size) {
        read_column(plane, op.batch.spans * kept + row, first, size);
      });
}

void conv_update(Task task, Convolution op, Rows<const float> x, Rows<const float> input_gate) {
  constexpr i64 ROWS_AHEAD = 2;
  const i64 kept = op.width - 1;
  op.run(
      task,
      [&](Plane* planes, Span span, i64, i64 first, i64 size) {
        to_planes(planes, op.states + (span.source * op.channels + first) * kept, size, kept);
      },
      [&](float* plane, i64 row, i64 first, i64 size) {
        if (row + ROWS_AHEAD < op.batch.rows) {
          prefetch_row(x[row + ROWS_AHEAD] + first, size);
          prefetch_row(op.out[row + ROWS_AHEAD] + first, size);
        }
        for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
          const Floats input = load(x[row] + first + at, count);
          store(plane + at, input_gate ? input * load(input_gate[row] + first + at, count) : input);
        });
      });
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(causal_conv, bitlane::causal_conv)
BL_ENTRY(conv_update, bitlane::conv_update)
