// A warp's running sums of a band of weights times a few int8 tokens.
//
// start(range, token_range) begins a band, from the range of the lane's row. add(strip, x, book) adds a tile, where
// x(token) is that token's step. flush(take) calls take(token, gain) for the lane's share of its row.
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
  static constexpr int BIAS = TOKENS > 2 ? INTEGER_BIAS_BITS : 0;  // it takes more to set up than two results save
  // A lane gives a part of column `row`, and gets columns 2 * part and 2 * part + 1.
  const int row = lane_index() / PARTS, part = lane_index() % PARTS;
  const int given_slot = row / 2 % SLOTS, given_token = row / 2 / SLOTS * 2 + row % 2;
  const int slot = part % SLOTS, first_token = part / SLOTS * 2;
  ExactSum sums[PASSES * MINE];

  BL_INLINE int token_of(int sum) const { return sum / MINE * AT_ONCE + first_token + sum % MINE; }

  template <class Ranges>
  BL_INLINE void start(float range, Ranges token_range) {
#pragma unroll
    for (int i = 0; i < PASSES * MINE; ++i) sums[i].start(range, token_range(token_of(i)));
  }

  template <class Tokens, class Book>
  BL_INLINE void add(const Strip<F>& strip, Tokens x, const Book& book) {
    Pack<float, CHUNKS> x_scales[PASSES * MINE];
#pragma unroll
    for (int i = 0; i < PASSES * MINE; ++i) {
      const float* first = &x(token_of(i)).scales[TokenStep<>::scale_place(slot / HALVES)];
      x_scales[i] = *reinterpret_cast<const Pack<float, CHUNKS>*>(first);
    }
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int first_octet = chunk * 2 * MMAS;
      const auto group = Group<F>::of(strip, chunk * SLOTS, slot);
      Octet levels[2 * MMAS];
#pragma unroll
      for (int i = 0; i < 2 * MMAS; ++i) levels[i] = strip.levels(first_octet + i, part, book);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        int dots[4] = {BIAS, BIAS, BIAS, BIAS}, of_ones[4] = {};
#pragma unroll
        for (int m = 0; m < MMAS; ++m) {
          const bool gives = given_slot / HALVES / 2 == m && given_slot % HALVES == Strip<F>::half_of(part);
          const int place = TokenStep<>::level_place(first_octet + given_slot / HALVES, part);
          const Octet given = gives ? x(pass * AT_ONCE + given_token).levels[place] : Octet{};
          mma_16x8x32(dots, {levels[2 * m][0], levels[2 * m + 1][0], levels[2 * m][1], levels[2 * m + 1][1]}, given.at);
          if constexpr (Strip<F>::HAS_MIN) mma_16x8x32(of_ones, {LOW_BITS, LOW_BITS, LOW_BITS, LOW_BITS}, given.at);
        }
#pragma unroll
        for (int t = 0, i = pass * MINE; t < MINE; ++t, ++i)
          sums[i].add(group.template product<BIAS != 0>(slot / HALVES % 2 ? dots[2 + t] : dots[t], of_ones[t]),
                      x_scales[i][TokenStep<>::scale_place(first_octet)]);
      }
    }
  }

  template <class Take>
  BL_INLINE void flush(Take take) const {
#pragma unroll
    for (int i = 0; i < PASSES * MINE; ++i) take(token_of(i), sums[i].gain());
  }
};

#else

// With dot products, where a lane sums its own octets.
template <class F, int TOKENS>
struct Sums {
  static constexpr int PASSES = TOKENS;
  const int row = lane_index() / PARTS, part = lane_index() % PARTS;
  ExactSum sums[TOKENS];

  template <class Ranges>
  BL_INLINE void start(float range, Ranges token_range) {
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) sums[token].start(range, token_range(token));
  }

  template <class Tokens, class Book>
  BL_INLINE void add(const Strip<F>& strip, Tokens x, const Book& book) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const auto group = Group<F>::of(strip, octet * Layout<F>::HALVES, Strip<F>::half_of(part));
      const Octet levels = strip.levels(octet, part, book);
#pragma unroll
      for (int token = 0; token < TOKENS; ++token) {
        const Octet given = x(token).levels[TokenStep<>::level_place(octet, part)];
        const auto dot = [&](Octet with, int sum) { return dot4(with[1], given[1], dot4(with[0], given[0], sum)); };
        sums[token].add(group.product(dot(levels, INTEGER_BIAS_BITS), dot({LOW_BITS, LOW_BITS}, 0)),
                        x(token).scales[TokenStep<>::scale_place(octet)]);
      }
    }
  }

  template <class Take>
  BL_INLINE void flush(Take take) const {
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) take(token, sums[token].gain());
  }
};

#endif

}  // namespace bitlane
