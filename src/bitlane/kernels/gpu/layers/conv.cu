// conv_update and causal_conv, which differ in where the inputs before a span lie.
//
// A thread owns one channel, and keeps its window in registers. A block takes one run of a span. Only the first run
// reaches back into the state, so that one also replaces it, with no race.
#include "gpu/layers/conv.h"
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

// A step of replies has a block for each row, and those of the rows that start a run take it.
BL_INLINE Batch::Piece piece_at_row(const Batch& batch, int row, int run) {
  if (const int index = lesser(row, batch.spans - 1); batch.span(index).first == row && batch.span(index).length)
    return {batch.span(index), index, 0};  // as where all spans have one row
  for (int index = 0; index < batch.spans; ++index) {
    const Span span = batch.span(index);
    const u32 start = row - span.first;
    if (start < span.length || !span.length) return {start % run ? Span{} : span, index, int(start)};
  }
  return {};
}

// RUN is at least the history, or all the rows.
template <int WIDTH, int RUN, bool REPLIES, bool SILU, bool INPUT_GATE, bool OUTPUT_GATE>
__global__ void conv(const __grid_constant__ ConvOperands io) {
  constexpr int HISTORY = WIDTH - 1;
  static_assert(REPLIES || (RUN >= HISTORY && PAGE % RUN == 0), "a checkpoint ends a run");
  const int channel = lesser<int>(blockIdx.x * blockDim.x + threadIdx.x, io.channels - 1);
  release_next_kernel();
  const auto piece = REPLIES ? piece_at_row(io.batch, blockIdx.y, RUN) : io.batch.piece(blockIdx.y, RUN);
  const Span span = piece.span;
  if (!span.length && blockIdx.y) return;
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

#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    const int at = lesser(piece.start + i, span.length - 1);
    window[HISTORY + i] = input(at), gates[i] = OUTPUT_GATE ? io.output_gate[span.first + at][channel] : 1;
  }
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    const float result = convolved<WIDTH, SILU>(window + i, weights, offset);
    if (piece.start + i < span.length) io.out[span.first + piece.start + i][channel] = result * gates[i];
  }

  if (piece.start == 0) save(span.target, RUN > 1 ? latest : window + RUN);
  if (!REPLIES && piece.start + RUN <= span.length)
    if (const int slot = io.batch.checkpoint(span.first + piece.start + RUN - 1)) save(slot, window + RUN);
}

}  // namespace bitlane
