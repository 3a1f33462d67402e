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
  static_assert(TOKENS % COLUMNS == 0 && SIDES % 2 == 0, "an mma is whole");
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
      for (int first = 0; first < TOKENS; first += COLUMNS) {
        const auto given = two(x[first + given_token].levels[TokenStep<true>::level_place(octet, part)]);
        const Pack<float, 2> scales[2] = {two(x[first + part].scales[octet]),
                                          two(x[first + PARTS + part].scales[octet])};
#pragma unroll
        for (int i = 0; i < 2; ++i) multiply(decoded[i], first / PARTS, given[i], {scales[0][i], scales[1][i]});
      }
    }
  }

 private:
  struct Decoded {
    Octet levels[SIDES];
    Group<F> groups[SIDES];
  };

  template <class T>
  static BL_INLINE Pack<T, 2> two(const T& first) {
    return *reinterpret_cast<const Pack<T, 2>*>(&first);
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

  BL_INLINE void multiply(const Decoded& weights, int first_sum, Octet given, const float (&scales)[2]) {
    int of_ones[4] = {};
    const u32 top_ones = on_side(0, LOW_BITS), bottom_ones = on_side(1, LOW_BITS);
    if constexpr (Strip<F>::HAS_MIN) mma_16x8x32(of_ones, {top_ones, bottom_ones, top_ones, bottom_ones}, given.at);
#pragma unroll
    for (int side = 0; side < SIDES; side += 2) {
      const Octet &top = weights.levels[side], &bottom = weights.levels[side + 1];
      int dots[4] = {INTEGER_BIAS_BITS, INTEGER_BIAS_BITS, INTEGER_BIAS_BITS, INTEGER_BIAS_BITS};
      mma_16x8x32(dots, {top[0], bottom[0], top[1], bottom[1]}, given.at);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float product = weights.groups[side + i / 2].product(dots[i], of_ones[i % (2 * HALVES)]);
        sums[(side + i / 2) / HALVES][first_sum + i % 2].add(product, scales[i % 2]);
      }
    }
  }
};

}  // namespace bitlane
