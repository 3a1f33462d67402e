// A warp's running sums of BANDS bands of weights times TOKENS int8 tokens, on tensor cores.
//
// An mma has eight tokens as its columns, and as its rows two sides of eight. Those are two bands; or, where scales
// come every 16 weights, one band twice, with zeros for the other half of the octets. Every result takes two
// instructions: one for the weights' scale and one for the token's.
#pragma once

#include "gpu/mul_mat/int8.h"

namespace bitlane {

template <class F, int TOKENS, int BANDS>
struct BatchSums {
  static constexpr int COLUMNS = 8, HALVES = Layout<F>::HALVES, SIDES = BANDS * HALVES;
  // The mmas that take the same weights in a row. With fewer, more registers spill.
  static constexpr int RUN = lesser(4, TOKENS / COLUMNS);
  static_assert(TOKENS % (RUN * COLUMNS) == 0 && SIDES % 2 == 0, "an mma is whole");
  // Column 2 * part + j is token part + 4 * j. With steps 304 bytes apart, no load then meets a bank twice.
  const int row = lane_index() / PARTS, part = lane_index() % PARTS, given_token = row / 2 + row % 2 * PARTS;
  ExactSum sums[BANDS][TOKENS / PARTS];

  // Calls visit(sum, its row among the warp's, its token).
  template <class Visit>
  BL_INLINE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < BANDS * TOKENS / PARTS; ++i)
      visit(sums[i % BANDS][i / BANDS], i % BANDS * TILE_ROWS + row, i / BANDS * PARTS + part);
  }

  template <class Book>
  BL_INLINE void add(const Strip<F> (&strips)[BANDS], const TokenStep<true>* x, const Book& book) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet += 2) {
      const Decoded decoded[2] = {decode(strips, octet, book), decode(strips, octet + 1, book)};
#pragma unroll
      for (int first = 0; first < TOKENS; first += RUN * COLUMNS) {
        const Tokens tokens = load(x + first, octet);
#pragma unroll
        for (int which = 0; which < 2; ++which) multiply(decoded[which], first / PARTS, tokens, which);
      }
    }
  }

 private:
  struct Decoded {
    Octet levels[SIDES];
    Group<F> groups[SIDES];
  };

  // Two octets of a run of tokens.
  struct Tokens {
    Pack<Octet, 2> given[RUN];
    Pack<float, 2> scales[2 * RUN];
  };

  template <class T>
  static BL_INLINE Pack<T, 2> two(const T& first) {
    return *reinterpret_cast<const Pack<T, 2>*>(&first);
  }

  BL_INLINE Tokens load(const TokenStep<true>* x, int octet) const {
    Tokens tokens;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      tokens.given[i] = two(x[i * COLUMNS + given_token].levels[TokenStep<true>::level_place(octet, part)]);
      tokens.scales[2 * i] = two(x[i * COLUMNS + part].scales[octet]);
      tokens.scales[2 * i + 1] = two(x[i * COLUMNS + PARTS + part].scales[octet]);
    }
    return tokens;
  }

  BL_INLINE u32 on_side(int side, u32 word) const { return Strip<F>::half_of(part) == side % HALVES ? word : 0; }

  template <class Book>
  BL_INLINE Decoded decode(const Strip<F> (&strips)[BANDS], int octet, const Book& book) const {
    Decoded decoded;
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      const Octet levels = strips[band].levels(octet, part, book);
#pragma unroll
      for (int half = 0, side = band * HALVES; half < HALVES; ++half, ++side) {
        decoded.levels[side] = {on_side(side, levels[0]), on_side(side, levels[1])};
        decoded.groups[side] = Group<F>::of(strips[band], octet * HALVES + half, 0);
      }
    }
    return decoded;
  }

  BL_INLINE void multiply(const Decoded& weights, int first_sum, const Tokens& tokens, int which) {
    float products[SIDES][2 * RUN];
    int of_ones[RUN][4] = {};
    const u32 top_ones = on_side(0, LOW_BITS), bottom_ones = on_side(1, LOW_BITS);
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      if constexpr (Strip<F>::HAS_MIN)
        mma_16x8x32(of_ones[i], {top_ones, bottom_ones, top_ones, bottom_ones}, tokens.given[i][which].at);
#pragma unroll
    for (int side = 0; side < SIDES; side += 2) {
      const Octet &top = weights.levels[side], &bottom = weights.levels[side + 1];
      int dots[RUN][4];
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        dots[i][0] = dots[i][1] = dots[i][2] = dots[i][3] = INTEGER_BIAS_BITS;
        mma_16x8x32(dots[i], {top[0], bottom[0], top[1], bottom[1]}, tokens.given[i][which].at);
      }
#pragma unroll
      for (int i = 0; i < 4 * RUN; ++i) {
        const int lower = i / (2 * RUN), token = i % (2 * RUN), result = 2 * lower + token % 2;
        products[side + lower][token] =
            weights.groups[side + lower].product(dots[token / 2][result], of_ones[token / 2][result % (2 * HALVES)]);
      }
    }
#pragma unroll
    for (int i = 0; i < SIDES * 2 * RUN; ++i) {
      const int side = i % SIDES, token = i / SIDES;
      sums[side / HALVES][first_sum + token].add(products[side][token], tokens.scales[token][which]);
    }
  }
};

}  // namespace bitlane
