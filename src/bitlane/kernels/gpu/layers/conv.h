// The arithmetic of a causal convolution, for conv.cu and for the kernels that take a conv_chain.
#pragma once

#include "common/batch.h"
#include "gpu/math.h"

namespace bitlane {

// `window` is the WIDTH latest inputs, oldest first.
template <int WIDTH, bool SILU>
BL_INLINE float convolved(const float* window, const float* taps, float bias) {
#pragma unroll
  for (int tap = 0; tap < WIDTH; ++tap) bias = fmaf(taps[tap], window[tap], bias);
  return SILU ? silu(bias) : bias;
}

// conv_update of one token. Channels are independent, so the thread that makes an input has all that its channel needs.
template <int WIDTH, bool SILU>
struct ChainedConv {
  static constexpr int HISTORY = WIDTH - 1;
  float *out, *states;
  const float *x, *taps, *bias;
  Batch batch;
  i64 channels;

  struct Channel {
    int index, target;  // the index is negative where there is nothing to do
    float window[WIDTH], taps[WIDTH], bias;
  };

  BL_INLINE float* state(int slot, int channel) const { return states + (slot * channels + channel) * HISTORY; }

  // For the value that will go to `place`, which may be none of x. No other kernel of a program writes what this reads.
  BL_INLINE Channel fetch(const void* place) const {
    const u64 index = (u64(place) - u64(x)) / sizeof(float);
    const Span span = index < channels ? batch.span(0) : Span{};
    if (!span.length) return {-1};
    Channel mine{int(index), span.target};
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) mine.taps[i] = taps[index * WIDTH + i];
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) mine.window[i] = state(span.source, index)[i];
    if (bias) mine.bias = bias[index];
    return mine;
  }

  BL_INLINE void finish(Channel mine, float value) const {
    if (mine.index < 0) return;
    mine.window[HISTORY] = value;
    out[mine.index] = convolved<WIDTH, SILU>(mine.window, mine.taps, mine.bias);
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) state(mine.target, mine.index)[i] = mine.window[i + 1];
  }
};

struct NoConv {
  i64 unused;
  struct Channel {};

  BL_INLINE Channel fetch(const void*) const { return {}; }
  BL_INLINE void finish(Channel, float) const {}
};

}  // namespace bitlane
