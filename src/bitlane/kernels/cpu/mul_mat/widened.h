// A codebook format with its lookups done once, at load: it takes more memory, and far fewer instructions.
//
// Each weight keeps the number that codebook.h gives it, a magnitude and a sign, as the code of a table format, or
// else of a linear one. The levels, their order and the scales stay as they were, so a product has the same bits either
// way.
#pragma once

#include "cpu/mul_mat/decoder.h"

namespace bitlane {

// Whether its levels are all the odd numbers up to 15, which need no table.
template <class F>
constexpr bool HAS_ODD_LEVELS = is_same<F, IQ3_S>;

template <class F>
struct Widened : F {
  static constexpr bool SIGNED_CODE = false;
  static constexpr Family FAMILY = HAS_ODD_LEVELS<F> ? Family::linear : Family::table;
  static constexpr int PEAK = HAS_ODD_LEVELS<F> ? 0 : F::PEAK, STEP = 2, ZERO = F::PEAK;
  static constexpr int SPAN = 1, SIGN_BITS = 0, CODE_BITS = SIGN_BIT<F> + 1;
  static constexpr int BYTES = (F::WEIGHTS * CODE_BITS + F::WEIGHTS / F::GROUP * F::SCALE_BITS + F::D_BITS) / 8;
};

// One block of a tile.
template <class F>
void widen(u8* to, const u8* from, const u8* tables) {
  using L = Layout<Widened<F> >;
  constexpr int BITS = Widened<F>::CODE_BITS;
  const PackedBlock<F> block{from};
  Words words[L::WORDS] = {};
  Quads<F> quads;
  quads.open(block);
  BL_ROLLED_FOR (int run = 0; run < L::RUNS; ++run) {
    Words octets[RUN_OCTETS];
    quads.numbers(octets, block, tables, run);
    // Magnitude m is the code 8 + m, or 7 - m if it is negative.
    BL_UNROLLED_FOR (int octet = 0; HAS_ODD_LEVELS<F> && octet < RUN_OCTETS; ++octet)
      octets[octet] ^= 8 * EACH_NIBBLE ^ 7 * (octets[octet] >> 3 & EACH_NIBBLE);
    BL_UNROLLED_FOR (int word = 0; word < BITS; ++word) {
      const Words spare = BITS == 3 ? (octets[3] >> word & EACH_NIBBLE) << 3 : Words{};
      words[run * BITS + word] = octets[word] | spare;
    }
  }
  BL_UNROLLED_FOR (int group = 0; group < L::GROUPS; ++group) {
    const Words scale = Words(block.field(Layout<F>::scale_place(group), F::SCALE_BITS));
    const int place = L::scale_place(group);
    words[place / 32] |= scale << place % 32;
    if (place % 32 + F::SCALE_BITS > 32) words[place / 32 + 1] |= scale >> (32 - place % 32);
  }
  __builtin_memcpy(to, words, sizeof words);
  __builtin_memcpy(to + sizeof words, block.d(), F::D_BITS / 8 * LANES);
}

}  // namespace bitlane

#define BL_EACH_CODEBOOK_FORMAT(X) X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S)
