// Encoding a token as int8 records, each run with a scale of its own or one that SHARED_RUNS share.
#pragma once

#include "cpu/mul_mat/scheme.h"

namespace bitlane {

// As integers, magnitudes keep their order and a NaN is the greatest, so it reaches the scale and the token's output.
BL_INLINE float peak_of(const float* x, int count) {
  constexpr i32 LEAST = 9 << 23;  // 2^-118, so that the scale of zeros and its inverse are ordinary floats
  i32 peak = LEAST;
  BL_ROLLED_FOR (int i = 0; i < count; ++i) peak = greater(peak, bit_cast<i32>(x[i]) & 0x7FFFFFFF);
  return bit_cast<float>(peak);
}

using RunPairs = Vector<i16, RUN / 2>;  // a run of bytes, two by two

// From the sums of each quad's two halves, those over each QUADS quads.
template <int QUADS>
BL_INLINE RunPairs sums_of_halves(RunPairs halves) {
  if constexpr (QUADS == 1) {
    return halves;
  } else {
    constexpr int H = QUADS / 2;
    using RunQuads = Vector<u32, RUN_QUADS>;
    const RunQuads s = RunQuads(sums_of_halves<H>(halves));
    return RunPairs(s) + RunPairs(RunQuads{s[H], s[1 ^ H], s[2 ^ H], s[3 ^ H], s[4 ^ H], s[5 ^ H], s[6 ^ H], s[7 ^ H]});
  }
}

// What the magnitudes of the activations in one 16-bit sum may add up to, for levels up to +-peak; 0 if any will do.
template <class S>
constexpr int magnitude_limit(int peak) {
  return Dot<S::WIDE>::IN_PAIRS && S::DEPTH > pairs_in_16_bits(peak, ACTIVATION_PEAK) ? 0x7FFF / peak : 0;
}

// `peak` becomes the integer `top`. Returns the greatest sum of magnitudes that a half of a Dot gets.
template <class S, int ZERO, Order ORDER>
BL_INLINE int quantize_run(typename S::Record& record, const float* x, float peak, int top) {
  constexpr float ROUNDER = 0x1.8p23f;  // adding it rounds to an integer, and leaves that in the low bits
  const float inverse = top / peak;
  i8 rounded[RUN], slots[RUN];
  BL_ROLLED_FOR (int i = 0; i < RUN; ++i) rounded[i] = i8(bit_cast<i32>(x[i] * inverse + ROUNDER));
  BL_UNROLLED_FOR (int slot = 0; slot < RUN; ++slot) slots[slot] = rounded[weight_in_slot<ORDER>(slot)];
  const RunPairs bytes = load_as<RunPairs>(slots), even = bytes << 8 >> 8, odd = bytes >> 8;
  store_as(record.quads[0], S::WIDE ? even : bytes);
  if constexpr (S::WIDE) store_as(record.quads[1], odd);
  record.scale = peak * (1.0f / top);

  constexpr int SUMMED_QUADS = RUN_QUADS / S::SUMS, DOT_ZERO = ZERO - S::LOWERING;
  const RunPairs halves = sums_of_halves<SUMMED_QUADS>(even + odd);
  BL_UNROLLED_FOR (int sum = 0; sum < S::SUMS; ++sum) {
    const int first = halves[2 * sum * SUMMED_QUADS], second = halves[2 * sum * SUMMED_QUADS + 1];
    record.sums[sum] =
        S::MINS ? bit_cast<u32>(float(first + second)) : Dot<S::WIDE>::worth(-DOT_ZERO * first, -DOT_ZERO * second);
  }
  const RunPairs magnitudes = sums_of_halves<S::DEPTH>((even < 0 ? -even : even) + (odd < 0 ? -odd : odd));
  int greatest = 0;
  BL_UNROLLED_FOR (int half = 0; half < 2 * RUN_QUADS; half += 2 * S::DEPTH)
    greatest = greater<int>(greatest, greater(magnitudes[half], magnitudes[half + 1]));
  return greatest;
}

template <class S, int ZERO, Order ORDER, bool SHARED, int LIMIT>
void quantize(u8* bytes, const float* x, i64 runs, i64 width, bool share_scales) {
  auto* records = reinterpret_cast<typename S::Record*>(bytes);
  const int together = SHARED && share_scales ? SHARED_RUNS : 1;
  for (i64 first = 0; first < runs; first += together) {
    const float peak = together > 1 ? peak_of(x + first * RUN, SHARED_RUNS * RUN) : peak_of(x + first * RUN, RUN);
    for (int top = ACTIVATION_PEAK;;) {
      int greatest = 0;
      for (i64 run = first; run < first + together; ++run)
        greatest = greater(greatest, quantize_run<S, ZERO, ORDER>(records[run * width], x + run * RUN, peak, top));
      if (!LIMIT || greatest <= LIMIT || top < ACTIVATION_PEAK) break;
      // Each of the 2 * DEPTH roundings may have taken a half away, and may now add one.
      top = ACTIVATION_PEAK * (LIMIT - S::DEPTH) / (greatest + S::DEPTH);
    }
  }
}

}  // namespace bitlane
