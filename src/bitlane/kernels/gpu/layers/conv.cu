// conv_update and causal_conv, which differ in where the inputs before a span lie.
//
// A thread owns one channel, and keeps its window in registers. For prompts, a block takes one run of a span. Only the
// first run reaches back into the state, so that one also replaces it, with no race. For decoding, a block takes a
// whole span, in short runs.
#include "gpu/layers/operands.h"

namespace bitlane {

struct ConvOperands {
  Rows<float> out;
  Heads<float> states;
  Heads<const float> histories;  // of each span, if they are not to be read from the states
  Rows<const float> x;
  alignas(8) int channel_stride;
  Rows<const float> taps;
  const float* bias;
  Rows<const float> input_gate, output_gate;
  Batch batch;
  alignas(8) int channels;
};

template <int WIDTH, int RUN, bool WHOLE_SPAN, bool SILU, bool INPUT_GATE, bool OUTPUT_GATE>
__global__ void conv(const __grid_constant__ ConvOperands io) {
  constexpr int HISTORY = WIDTH - 1;
  static_assert(WHOLE_SPAN || (RUN >= HISTORY && PAGE % RUN == 0), "a checkpoint ends a run");
  const int channel = lesser<int>(blockIdx.x * blockDim.x + threadIdx.x, io.channels - 1);
  release_next_kernel();
  const auto piece =
      WHOLE_SPAN ? Batch::Piece{io.batch.span(blockIdx.y), int(blockIdx.y), 0} : io.batch.piece(blockIdx.y, RUN);
  const Span span = piece.span;
  const float* history = (io.histories ? io.histories[piece.span_index][channel] : io.states[span.source][channel]);
  if (piece.start == 0) prefetch_to_l2(history);
  float weights[WIDTH];
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) weights[i] = io.taps[channel][i];
  const float offset = io.bias ? io.bias[channel] : 0;
  wait_for_previous_kernel();
  if (!span.length || blockIdx.x * blockDim.x + threadIdx.x >= io.channels) return;

  const auto input = [&](int at) {
    const int row = span.first + at;
    return io.x[row][i64(channel) * io.channel_stride] * (INPUT_GATE ? io.input_gate[row][channel] : 1);
  };
  const auto input_or_history = [&](int at) { return at < 0 ? history[HISTORY + at] : input(at); };
  const auto save = [&](int slot, const float* latest) {
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) io.states[slot][channel][i] = latest[i];
  };

  // Every load of a run comes before its first store, which the compiler would not move them past.
  float window[HISTORY + RUN], gates[RUN], latest[HISTORY];
#pragma unroll
  for (int i = 0; i < HISTORY; ++i) window[i] = input_or_history(piece.start - HISTORY + i);
  if (RUN > 1 && piece.start == 0)
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) latest[i] = input_or_history(span.length - HISTORY + i);

  int start = piece.start;
  do {
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const int at = lesser(start + i, span.length - 1);
      window[HISTORY + i] = input(at), gates[i] = OUTPUT_GATE ? io.output_gate[span.first + at][channel] : 1;
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      float sum = offset;
#pragma unroll
      for (int tap = 0; tap < WIDTH; ++tap) sum += weights[tap] * window[i + tap];
      if (start + i < span.length) io.out[span.first + start + i][channel] = (SILU ? silu(sum) : sum) * gates[i];
    }
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) window[i] = window[RUN + i];
    start += RUN;
  } while (WHOLE_SPAN && start < span.length);

  if (piece.start == 0) save(span.target, RUN > 1 ? latest : window);
  if (!WHOLE_SPAN && start <= span.length)
    if (const int slot = io.batch.checkpoint(span.first + start - 1)) save(slot, window);
}

}  // namespace bitlane
