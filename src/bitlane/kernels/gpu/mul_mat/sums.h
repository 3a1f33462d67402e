// A warp's running sums of eight rows of weights times up to eight int8 tokens.
//
// add(strip, x, book) adds a tile, where x(token) is that token's step. flush(take) calls take(token, sum) for the
// lane's row, and starts again.
#pragma once

#include "gpu/mul_mat/int8.h"

namespace bitlane {

#if BL_ARCH

// On tensor cores. The 16 rows of an mma are a tile's eight twice, with two neighbouring octets. Its eight columns are
// pairs of tokens for each of SLOTS groups, and zero outside their group. So every lane ends with the sums of one row,
// one group and two tokens, which take one scale. More tokens take more passes over the decoded weights.
template <class F, int TOKENS>
struct Sums {
  static constexpr int HALVES = Layout<F>::HALVES, SLOTS = TOKENS <= 2 || HALVES == 2 ? 4 : 2;
  static constexpr int AT_ONCE = 8 / SLOTS, PASSES = (TOKENS + AT_ONCE - 1) / AT_ONCE, MINE = TOKENS == 1 ? 1 : 2;
  // A chunk is SLOTS groups, which take MMAS pairs of octets.
  static constexpr int CHUNKS = OCTETS * HALVES / SLOTS, MMAS = OCTETS / CHUNKS / 2;
  // A lane gives a part of column `row`, and gets columns 2 * part and 2 * part + 1.
  const int row = lane_index() / PARTS, part = lane_index() % PARTS;
  const int given_slot = row / 2 % SLOTS, given_token = row / 2 / SLOTS * 2 + row % 2;
  const int slot = part % SLOTS, first_token = part / SLOTS * 2;
  float sums[PASSES][MINE] = {};

  template <class Tokens, class Book>
  BL_INLINE void add(const Strip<F>& strip, Tokens x, const Book& book) {
    Pack<float, CHUNKS> x_scales[PASSES][MINE];
    float products[PASSES][MINE] = {}, mins[PASSES][MINE] = {};
#pragma unroll
    for (int i = 0; i < PASSES * MINE; ++i) {
      const float* first =
          &x(i / MINE * AT_ONCE + first_token + i % MINE).scales[TokenStep::scale_place(slot / HALVES)];
      x_scales[i / MINE][i % MINE] = *reinterpret_cast<const Pack<float, CHUNKS>*>(first);
    }
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int first_octet = chunk * 2 * MMAS;
      Octet levels[2 * MMAS];
#pragma unroll
      for (int i = 0; i < 2 * MMAS; ++i) levels[i] = strip.levels(first_octet + i, part, book);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        int of_levels[4] = {}, of_ones[4] = {};
#pragma unroll
        for (int m = 0; m < MMAS; ++m) {
          const bool gives = given_slot / HALVES / 2 == m && given_slot % HALVES == Strip<F>::half_of(part);
          const Octet given =
              gives ? x(pass * AT_ONCE + given_token).levels[first_octet + given_slot / HALVES][part] : Octet{};
          mma_16x8x32(of_levels, {levels[2 * m][0], levels[2 * m + 1][0], levels[2 * m][1], levels[2 * m + 1][1]},
                      given.at);
          if constexpr (Strip<F>::HAS_MIN) mma_16x8x32(of_ones, {LOW_BITS, LOW_BITS, LOW_BITS, LOW_BITS}, given.at);
        }
#pragma unroll
        for (int t = 0; t < MINE; ++t) {
          const float x_scale = x_scales[pass][t][TokenStep::scale_place(first_octet)];
          products[pass][t] +=
              x_scale * (strip.scale(chunk * SLOTS, slot) * (slot / HALVES % 2 ? of_levels[2 + t] : of_levels[t]));
          if constexpr (Strip<F>::HAS_MIN) mins[pass][t] += x_scale * (strip.min(chunk * SLOTS, slot) * of_ones[t]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < PASSES * MINE; ++i) {
      sums[i / MINE][i % MINE] += strip.unit() * products[i / MINE][i % MINE];
      if constexpr (Strip<F>::HAS_MIN) sums[i / MINE][i % MINE] += strip.min_unit() * mins[i / MINE][i % MINE];
    }
  }

  template <class Take>
  BL_INLINE void flush(Take take) {
#pragma unroll
    for (int i = 0; i < PASSES * MINE; ++i) {
      take(i / MINE * AT_ONCE + first_token + i % MINE, warp_sum<SLOTS>(sums[i / MINE][i % MINE]));
      sums[i / MINE][i % MINE] = 0;
    }
  }
};

#else

// With dot products, where a lane sums its own octets.
template <class F, int TOKENS>
struct Sums {
  static constexpr int PASSES = TOKENS;
  const int row = lane_index() / PARTS, part = lane_index() % PARTS;
  float sums[TOKENS] = {};

  template <class Tokens, class Book>
  BL_INLINE void add(const Strip<F>& strip, Tokens x, const Book& book) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const int group = octet * Layout<F>::HALVES, half = Strip<F>::half_of(part);
      const Octet levels = strip.levels(octet, part, book);
#pragma unroll
      for (int token = 0; token < TOKENS; ++token) {
        const Octet given = x(token).levels[octet][part];
        const auto dot = [&](Octet with) { return dot4(with[1], given[1], dot4(with[0], given[0], 0)); };
        float sum = strip.unit() * strip.scale(group, half) * dot(levels);
        if constexpr (Strip<F>::HAS_MIN) sum += strip.min_unit() * strip.min(group, half) * dot({LOW_BITS, LOW_BITS});
        sums[token] += x(token).scales[TokenStep::scale_place(octet)] * sum;
      }
    }
  }

  template <class Take>
  BL_INLINE void flush(Take take) {
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) take(token, warp_sum<PARTS>(sums[token])), sums[token] = 0;
  }
};

#endif

}  // namespace bitlane
