// How a block format is packed for the CPU. It is the same bits in another order.
//
// The blocks of a tile's rows are interleaved word by word, so each vector holds the same word of every row:
//
//     code planes   each code is cut into pieces of 8, 4, 2 and 1 bits. A plane holds the pieces of one width, so
//                   that one shift and one mask give those of four neighbouring codes, a byte each.
//                   Codes of 6 or 3 bits stay whole, a byte or a nibble each. Of every four such words only three
//                   are stored, with the fourth in their spare bits
//     signs         for grid formats, a word for each run: sign n of the run's octet o is bit 4n + o,
//                   or if octets are decoded in pairs, the octets' signs lie end to end
//     small fields  the other signs, the scales and the mins, end to end
//
// After the words come d and the offset, in lanes of their own width. Where only seven signs of an octet are stored,
// the top nibble of the run's word holds a scale.
//
// AVX2 sums the two halves of a quad apart, and can weigh each with an integer. So a run of two groups is *split*: the
// first group takes bytes 0 and 1 of every quad, and the second bytes 2 and 3. It then costs no more than one group.
#pragma once

#include "cpu/mul_mat/dot.h"
#include "formats/decode.h"

namespace bitlane {

// Places count bits from the start of one row's words.
template <class F>
struct Layout {
  static constexpr bool GRID = F::FAMILY == Family::grid, OCTETS = GRID || F::FAMILY == Family::shifted;
  static constexpr bool PAIRED = GRID && F::SPAN == 8 && VECTOR_BYTES == 64;
  // Whether its scales are those integers. They are not where mins need floats anyway, or where products are wide.
  static constexpr bool FACTORED =
      VECTOR_BYTES == 32 && F::SCALE_BITS > 0 && F::D_BITS == 16 && F::OFFSET_BITS == 0 && F::PEAK < 64;
  static constexpr bool SPLIT = FACTORED && F::GROUP == RUN / 2;
  static constexpr int RUNS = F::WEIGHTS / RUN, GROUPS = F::WEIGHTS / F::GROUP, SIGNS = F::WEIGHTS / F::SIGN_SPAN;
  static constexpr int CODES = [] {
    if constexpr (F::FAMILY == Family::trits) return F::CODES;
    return F::WEIGHTS / F::SPAN;
  }();
  static constexpr int SCALES_AMONG_SIGNS = F::SIGN_BITS == 7 ? RUNS : 0;

  static constexpr int FIRST_SIGN = CODES * F::CODE_BITS;
  static constexpr int FIRST_SCALE = FIRST_SIGN + (GRID ? F::WEIGHTS : SIGNS * F::SIGN_BITS);
  static constexpr int FIRST_MIN = FIRST_SCALE + (GROUPS - SCALES_AMONG_SIGNS) * F::SCALE_BITS;
  static constexpr int WORDS = (FIRST_MIN + GROUPS * F::MIN_BITS + 31) / 32;
  static constexpr int BYTES = 4 * WORDS + (F::D_BITS + F::OFFSET_BITS) / 8;
  static_assert(BYTES <= F::BYTES * 1.05);

  // The bits that a whole code sits in, or 0 where codes are cut into planes.
  static constexpr int CELL = F::CODE_BITS == 6 ? 8 : F::CODE_BITS == 3 ? 4 : 0, SPARE = CELL / 4;

  // The bits of a code that wider planes hold, and so the plane's first word.
  static constexpr int bits_before(int width) { return F::CODE_BITS & -2 * width; }
  static constexpr int plane(int width) { return CODES * bits_before(width) / 32; }

  // Counting down, a bit's number first differs from CODE_BITS at the width of the piece that it is in.
  static constexpr int width_of_piece(int bit) { return std::bit_floor(u32(F::CODE_BITS ^ bit)); }

  static BL_INLINE constexpr int code_place(u32 code, int bit) {
    if (SPLIT && !OCTETS) code = code / RUN * RUN + code % 16 / 2 * QUAD + code / 16 % 2 * 2 + code % 2;
    if constexpr (CELL > 0) {
      const int word = code / 4 * CELL / 8, cell = 8 * (code % 4) + code / 4 * CELL % 8;
      if (word % 4 < 3) return 32 * (word - word / 4) + cell + bit;
      return 32 * (word / 4 * 3 + bit / SPARE) + cell + F::CODE_BITS + bit % SPARE;
    }
    const int width = width_of_piece(bit);
    // Codebook entries are looked up in pairs, from the even bytes and from the odd ones.
    const int byte = OCTETS ? code % 2 * 2 + code / 2 % 2 : code % 4, in_byte = code / 4 * width;
    return 32 * (plane(width) + in_byte / 8) + 8 * byte + in_byte % 8 + bit - bits_before(width);
  }

  static constexpr int sign_place(int sign, int bit) {
    if (!GRID) return FIRST_SIGN + sign;
    return FIRST_SIGN + sign / 4 * 32 + (PAIRED ? sign % 4 * F::SIGN_BITS + bit : 4 * bit + sign % 4);
  }

  // Whether a run's two scales lie alike in the two halves of a word.
  static constexpr bool SCALES_IN_HALVES = SPLIT && !SCALES_AMONG_SIGNS && F::SCALE_BITS % 4 == 0;

  static constexpr int scale_place(int group) {
    if constexpr (SCALES_IN_HALVES) {
      const int in_halves = group / 2 * F::SCALE_BITS;
      return FIRST_SCALE + in_halves / 16 * 32 + group % 2 * 16 + in_halves % 16;
    }
    return group < SCALES_AMONG_SIGNS ? FIRST_SIGN + 32 * group + 28
                                      : FIRST_SCALE + (group - SCALES_AMONG_SIGNS) * F::SCALE_BITS;
  }

  static constexpr int min_place(int group) { return FIRST_MIN + group * F::MIN_BITS; }
};

// One block of a tile.
template <class F>
struct PackedBlock {
  using L = Layout<F>;
  const u8* bytes;

  // Word index + later. With the constant term apart, it compiles to a displacement.
  BL_INLINE Words word(i64 index, i64 later = 0) const {
    const u8* first = bytes + later * VECTOR_BYTES;
#if defined(BL_NEON)
    if (!__builtin_constant_p(later)) asm("" : "+r"(first));  // or GCC adds `later` last, for every word anew
#endif
    return load_as<Words>(first + index * VECTOR_BYTES);
  }
  BL_INLINE const u8* d() const { return bytes + L::WORDS * VECTOR_BYTES; }
  BL_INLINE const u8* offset() const { return d() + F::D_BITS / 8 * LANES; }

  BL_INLINE Ints field(int place, int width) const {
    Words value = word(place / 32) >> place % 32;
    if (place % 32 + width > 32) value |= word(place / 32 + 1) << (32 - place % 32);
    return Ints(value) & ((1 << width) - 1);
  }

  // A run's word `index` of whole codes, a byte or a nibble each.
  BL_INLINE Words cells(i64 run, int index) const {
    if constexpr (L::CELL == 0) {
      return word(index, run * F::CODE_BITS);
    } else {
      constexpr u32 OWN = (L::CELL == 8 ? EACH_BYTE : EACH_NIBBLE) * ((1 << F::CODE_BITS) - 1);
      const auto stored = [&](int i) BL_INLINE_LAMBDA { return word(index / 4 * 3 + i, run * F::CODE_BITS); };
      if (index % 4 < 3) return stored(index % 4) & OWN;
      Words value = {};
      BL_UNROLLED_FOR (int i = 0; i < 3; ++i) value = (value | (stored(i) & ~OWN)) >> L::SPARE;
      return value;
    }
  }

  // Bits FIRST and up of a run's codes 4 * quad to 4 * quad + 3, a byte each. Bit -1 is a zero.
  template <int FIRST = 0>
  BL_INLINE Words codes(i64 run, int quad) const {
    if constexpr (L::CELL == 8) return cells(run, quad);
    if constexpr (L::CELL == 4) return cells(run, quad / 2) >> quad % 2 * 4 & LOW_NIBBLES;
    Words value = {};
    BL_UNROLLED_FOR (int width = 8; width; width /= 2) {
      const int to = L::bits_before(width) - FIRST, run_bits = RUN_QUADS / F::SPAN * width;
      if (!(F::CODE_BITS & width) || to < 0 || to >= 8) continue;

      const Words pieces = word(L::plane(width) + quad * width / 8, run * run_bits / 8);
      const u32 mask = EACH_BYTE * ((1 << width) - 1) << to;
      if (run_bits % 8) {  // runs share a word, so the shift is known only at run time
        value |= pieces >> (run * run_bits % 8 + quad * width) << to & mask;
      } else {
        const int from = quad * width % 8;
#if defined(BL_NEON)  // which shifts bytes, so that a byte's top piece needs no mask
        const Bytes moved = from > to ? Bytes(pieces) >> (from - to) : Bytes(pieces) << (to - from);
        value |= Words(to == 0 && from + width == 8 ? moved : moved & u8(mask));
#else
        value |= (from > to ? pieces >> (from - to) : pieces << (to - from)) & mask;
#endif
      }
    }
    return value;
  }
};

}  // namespace bitlane
