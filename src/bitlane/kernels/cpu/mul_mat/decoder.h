// From a packed block of any format to the runs that its scheme multiplies.
#pragma once

#include "cpu/mul_mat/codebook.h"
#include "cpu/mul_mat/scheme.h"

namespace bitlane {

// A level is decoded as the unsigned byte level + ZERO, and is at most TOP.
template <class F>
struct Levels {
  static constexpr bool LOOKED_UP = F::PEAK > 0;
  static constexpr int ZERO = LOOKED_UP ? F::PEAK : F::ZERO;
  static constexpr int TOP = LOOKED_UP                    ? F::PEAK
                             : F::FAMILY == Family::trits ? 1
                                                          : F::STEP * ((1 << F::CODE_BITS) - 1) - ZERO;
};

template <class F>
using SchemeOf = SchemeFor<Layout<F>::SPLIT ? RUN : F::GROUP, Levels<F>::ZERO, Levels<F>::TOP, Layout<F>::FACTORED>;

// What turns the codes of a block into levels, a class for each family. `open` does what is done once a block.
template <class F, Family = F::FAMILY>
struct Quads;

template <class F>
struct Quads<F, Family::linear> {
  BL_INLINE void open(PackedBlock<F>) {}

  BL_INLINE void decode(Words (&quads)[RUN_QUADS], PackedBlock<F> block, const u8*, i64 run) const {
    BL_UNROLLED_FOR (int quad = 0; quad < RUN_QUADS; ++quad)
      quads[quad] = block.template codes<1 - F::STEP>(run, quad) ^ (F::SIGNED_CODE ? TOP_BITS : 0);
  }
};

template <class F>
struct Quads<F, Family::table> {
  BL_INLINE void open(PackedBlock<F>) {}

  BL_INLINE void decode(Words (&quads)[RUN_QUADS], PackedBlock<F> block, const u8* tables, i64 run) const {
    BL_UNROLLED_FOR (int octet = 0; octet < RUN_OCTETS; ++octet)
      both_levels<F::CODE_BITS>(quads + 2 * octet, block.cells(run, octet), tables);
  }
};

template <class F>
struct Quads<F, Family::trits> {
  Words digits[F::WEIGHTS / QUAD];

  // A byte's digits are met in order, and times 3 drops each. Flipping the top bit, to compare as signed bytes,
  // survives that: 3 * 128 = 128 (mod 256).
  BL_INLINE void open(PackedBlock<F> block) {
    Bytes fractions[F::CODES / QUAD];
    BL_UNROLLED_FOR (int quad = 0; quad < F::WEIGHTS / QUAD; ++quad) {
      const Trit trit = F::trit(QUAD * quad);
      Bytes& fraction = fractions[trit.code / QUAD];
      fraction = trit.place ? fraction + fraction + fraction : Bytes(block.word(trit.code / QUAD) ^ TOP_BITS);
      const Vector<i8> centered = Vector<i8>(fraction);
      digits[quad] = Words(-(centered > i8(256 / 3 - 128)) - (centered > i8(512 / 3 - 128)));
    }
  }

  BL_INLINE void decode(Words (&quads)[RUN_QUADS], PackedBlock<F>, const u8*, i64 run) const {
    BL_UNROLLED_FOR (int quad = 0; quad < RUN_QUADS; ++quad) quads[quad] = digits[run * RUN_QUADS + quad];
  }
};

// Grid and shifted formats.
template <class F, Family>
struct Quads {
  using L = Layout<F>;
  Codebook<F> codebook;

  BL_INLINE void open(PackedBlock<F> block) { codebook.open(block); }

  // SIGN_BIT of nibble n is the sign of the octet's weight n.
  static BL_INLINE Words signs(PackedBlock<F> block, i64 run, int octet) {
    if constexpr (!L::GRID) {
      const int place = L::sign_place(run * (RUN / F::SIGN_SPAN) + 8 * octet / F::SIGN_SPAN, 0);
      return Words(Ints(block.word(L::FIRST_SIGN / 32) << (31 - place % 32)) >> 31);
    }
    Words signs = block.word(L::FIRST_SIGN / 32, run);
    if constexpr (F::SIGN_BITS == 7) {
      // The top nibble of `all` ends as the XOR of all eight, so XORing it in leaves there the parity of the seven.
      Words all = signs ^ signs << 16;
      all ^= all << 8;
      signs ^= (all ^ all << 4) & 0xF0000000;
    }
    return octet > SIGN_BIT<F> ? signs >> (octet - SIGN_BIT<F>) : signs << (SIGN_BIT<F> - octet);
  }

#if defined(BL_PORTABLE)
  // With no byte shuffle to count on, entries are bytes, in a table for the even weights and one for the odd.
  BL_INLINE void decode(Words (&quads)[RUN_QUADS], PackedBlock<F> block, const u8* tables, i64 run) const {
    BL_UNROLLED_FOR (int odd = 0; odd < 2; ++odd) {
      Words values[RUN_OCTETS];
      codebook.octets(values, block, tables + LEVELS_BYTES + (odd * F::SPAN / 2 << F::CODE_BITS), run);
      BL_UNROLLED_FOR (int octet = 0; octet < RUN_OCTETS; ++octet) {
        const Words negative = vcmpne4(signs(block, run, octet) & EACH_BYTE << (SIGN_BIT<F> + 4 * odd), Words{});
        // Subtracting 0xFF adds one: to a flipped magnitude, that negates it. A shifted level is +-1 from its value.
        const Words level =
            L::GRID ? vsub4(values[octet] ^ negative, negative) : vsub4(values[octet], ~negative | EACH_BYTE);
        quads[2 * octet + odd] = Words(Bytes(level) + u8(Levels<F>::ZERO));
      }
    }
  }
#else
  // A nibble for each weight, which numbers its level.
  BL_INLINE void numbers(Words (&octets)[RUN_OCTETS], PackedBlock<F> block, const u8* tables, i64 run) const {
    codebook.octets(octets, block, tables + LEVELS_BYTES, run);
    BL_UNROLLED_FOR (int octet = 0; octet < RUN_OCTETS; ++octet)
      octets[octet] = codebook.with_signs(octets[octet], signs(block, run, octet));
#if defined(BL_AVX2)
    if constexpr (L::SPLIT) {
      const Words own[] = {octets[0], octets[1], octets[2], octets[3]};
      BL_UNROLLED_FOR (int word = 0; word < RUN_OCTETS; ++word) {
        const Words first = own[word / 2] >> word % 2 * 16, second = own[2 + word / 2] << (1 - word % 2) * 16;
        octets[word] = Words(_mm256_blend_epi16(__m256i(first), __m256i(second), 0xAA));
      }
    }
#endif
  }

  BL_INLINE void decode(Words (&quads)[RUN_QUADS], PackedBlock<F> block, const u8* tables, i64 run) const {
    Words octets[RUN_OCTETS];
    numbers(octets, block, tables, run);
    BL_UNROLLED_FOR (int octet = 0; octet < RUN_OCTETS; ++octet)
      both_levels<SIGN_BIT<F> + 1>(quads + 2 * octet, octets[octet], tables);
  }
#endif
};

#if defined(BL_AVX512)

// IQ2's magnitudes have two bits, so the six that vpermb reads hold two weights with their signs. A table for each of
// the two gives its level, with no shift or mask between them.
template <class F>
  requires Layout<F>::PAIRED
struct Quads<F, Family::grid> {
  BL_INLINE void open(PackedBlock<F>) {}

  BL_INLINE void decode(Words (&quads)[RUN_QUADS], PackedBlock<F> block, const u8* tables, i64 run) const {
    Words pairs[2];
    PermutedCodebook<F>().octets(pairs, block, tables + 4 * LEVELS_BYTES, run);
    Words signs = block.word(Layout<F>::FIRST_SIGN / 32, run);
    if constexpr (F::SIGN_BITS == 7) signs = with_parity(bytes_at(signs, 0x150E0700));
    BL_UNROLLED_FOR (int pair = 0; pair < 2; ++pair) {
      // A byte's upper two weights find their signs in its bits 0 and 1, and the lower two in bits 4 and 5.
      const Words own = bytes_at(signs, 0x0A080200 + 16 * EACH_BYTE * pair);
      const Words halves[] = {merged(pairs[pair] >> 2, own, 0x03), merged(pairs[pair], own, 0x30)};
      BL_UNROLLED_FOR (int quad = 0; quad < 4; ++quad)
        quads[4 * pair + quad] = levels_of<6>(halves[quad / 2], tables + quad * LEVELS_BYTES);
    }
  }

 private:
  // Each byte of `starts` says at which bit of the word that byte of the result starts.
  static BL_INLINE Words bytes_at(Words words, u32 starts) {
    return Words(
        _mm512_multishift_epi64_epi8(_mm512_set1_epi64(starts | u64(starts + 32 * EACH_BYTE) << 32), __m512i(words)));
  }

  // Each byte's top bit becomes the parity of the other seven.
  static BL_INLINE Words with_parity(Words bytes) {
    return Words(_mm512_gf2p8affine_epi64_epi8(__m512i(bytes), _mm512_set1_epi64(0x01020408'1020407F), 0));
  }

  static BL_INLINE Words merged(Words magnitudes, Words signs, u8 sign_bits) {
    return magnitudes ^ ((magnitudes ^ signs) & EACH_BYTE * sign_bits);
  }
};

#endif

// One block of a tile, from which runs are taken.
template <class F>
class Decoder {
  using L = Layout<F>;
  using S = SchemeOf<F>;
  // Scales are worked out ahead and kept in memory, unless a block is one run. Storing whole cache lines would cost
  // more than it saves.
  static constexpr int KEPT_GROUPS = L::RUNS > 1 && VECTOR_BYTES < LINE_BYTES && !L::FACTORED ? L::GROUPS : 0;

 public:
  BL_INLINE void open(PackedBlock<F> block) {
    quads_.open(block);
    const Factors factors = factors_of(block);
    if constexpr (L::FACTORED) {
      scales_[0] = factors.d;
      BL_UNROLLED_FOR (int run = 0; run < L::RUNS; ++run) pairs_[run] = sub_scale_pair(block, run);
    }
    BL_UNROLLED_FOR (int group = 0; group < KEPT_GROUPS; ++group) {
      scales_[group] = factors.d * sub_scale(block, group);
      if constexpr (S::MINS) biases_[group] = factors.offset * sub_min(block, group);
    }
  }

  BL_INLINE typename S::Run run(PackedBlock<F> block, const u8* tables, i64 index) const {
    Words quads[RUN_QUADS];
    quads_.decode(quads, block, tables, index);
    const Factors factors = factors_of(block);
    typename S::Run run;
    BL_UNROLLED_FOR (int quad = 0; quad < RUN_QUADS; ++quad) run.set(quad, quads[quad]);
    if constexpr (L::FACTORED) {
      *run.scale = scales_[0], *run.factors = pairs_[index];
      return run;
    }
    BL_UNROLLED_FOR (int group = 0; group < S::GROUPS; ++group) {
      const i64 in_block = (L::RUNS > 1 ? index * S::GROUPS : 0) + group;
      run.scale[group] = KEPT_GROUPS ? scales_[in_block] : factors.d * sub_scale(block, in_block);
      if constexpr (S::MINS)
        run.bias[group] = KEPT_GROUPS ? biases_[in_block] : factors.offset * sub_min(block, in_block);
    }
    return run;
  }

 private:
  struct Factors {
    Floats d, offset;
  };

  static BL_INLINE Factors factors_of(PackedBlock<F> block) {
    constexpr u32 HALF_ONE = 0x3C00;
    Factors factors{splat(F::d_value(HALF_ONE))};
    if constexpr (F::D_BITS == 16) factors.d *= load(reinterpret_cast<const f16*>(block.d()));
    if constexpr (F::D_BITS == 8) factors.d = Floats(F::d_bits(load_bytes(block.d())));
    if constexpr (S::MINS) factors.offset = load(reinterpret_cast<const f16*>(block.offset())) * float(F::OFFSET_SIGN);
    return factors;
  }

  static BL_INLINE Floats sub_scale(PackedBlock<F> block, u32 group) {
    if constexpr (F::SCALE_BITS == 0) return splat(1);
    const u32 place = L::scale_place(group);
#if defined(BL_AVX512)
    if constexpr (F::SCALE_BITS == 4) {  // the permute masks, converts and decodes
      const Ints nibbles{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      return _mm512_permutexvar_ps(__m512i(block.word(place / 32) >> place % 32),
                                   to_floats(F::template scale_value<Ints>(nibbles)));
    }
#endif
    return to_floats(F::template scale_value<Ints>(block.field(place, F::SCALE_BITS)));
  }

  // Those of a run's two halves, in 16 bits each.
  static BL_INLINE Words sub_scale_pair(PackedBlock<F> block, int run) {
    const int first = L::scale_place(L::SPLIT ? 2 * run : run), second = L::scale_place(L::SPLIT ? 2 * run + 1 : run);
#if defined(BL_AVX2)
    if constexpr (!L::SPLIT && F::SCALE_BITS == 4 && !L::SCALES_AMONG_SIGNS) {
      // Four runs' scales are worked out at once, a byte each, and a shuffle gives one to both halves.
      const Bytes scales = F::template scale_value<Bytes>(Bytes(block.word(first / 32) >> first % 8 & LOW_NIBBLES));
      const Words own_byte = Words{0, 4, 8, 12, 0, 4, 8, 12} + first % 32 / 8;
      return Words(_mm256_shuffle_epi8(__m256i(scales), __m256i(own_byte * 0x00010001 | 0x80008000)));
    }
#endif
    const Words raw = L::SCALES_IN_HALVES
                          ? block.word(first / 32) >> first % 32 & 0x00010001 * ((1 << F::SCALE_BITS) - 1)
                          : Words(block.field(first, F::SCALE_BITS) | block.field(second, F::SCALE_BITS) << 16);
    return Words(F::template scale_value<Vector<i16> >(Vector<i16>(raw)));
  }

  static BL_INLINE Floats sub_min(PackedBlock<F> block, u32 group) {
    return F::MIN_BITS > 0 ? to_floats(block.field(L::min_place(group), F::MIN_BITS)) : splat(1);
  }

  Quads<F> quads_;
  Floats scales_[L::GROUPS], biases_[L::GROUPS];
  Words pairs_[L::FACTORED ? L::RUNS : 0];
};

// As many tiles as hold 32 rows. More only crowd L1.
constexpr int BLOCK_STREAMS = lesser(STREAMS, 32 / LANES);

// Calls visit(tile, index, runs) for the runs of JOINT tiles at a time, over `count` columns from `first` on, which are
// whole blocks. The tiles take turns run by run, and each prefetches what lies AHEAD bytes on, if that is not 0.
template <class F, int JOINT, int AHEAD, CacheLevel LEVEL = L2, class Visit>
BL_INLINE void for_each_run(const Tiles& tiles, i64 first, i64 count, Visit visit) {
  constexpr int RUNS = Layout<F>::RUNS, BLOCK_BYTES = Layout<F>::BYTES * LANES, RUN_BYTES = BLOCK_BYTES / RUNS;
  // With narrow vectors a run is about one line, and half of its prefetches would repeat the last run's.
  constexpr bool BY_RUN = RUNS == 1 || VECTOR_BYTES > 16;
  const int tile_count = ceil_div(tiles.count, JOINT) * JOINT;
  // So that the tables may be loaded before the loops, and a loop of one turn is none.
  if (tile_count < 1 || tile_count > BLOCK_STREAMS) __builtin_unreachable();
  static_assert(PANEL_TILES <= BLOCK_STREAMS);
  const u8* tables = tiles.tables;
  Decoder<F> decoders[BLOCK_STREAMS];
  for (i64 index = 0, at = first / F::WEIGHTS * BLOCK_BYTES; index < count / RUN; at += BLOCK_BYTES) {
    BL_ROLLED_FOR (int tile = 0; tile < tile_count; ++tile) {
      if constexpr (AHEAD && !BY_RUN) prefetch<LEVEL, BLOCK_BYTES>(tiles.bytes[tile] + at + AHEAD);
      decoders[tile].open({tiles.bytes[tile] + at});
    }
    BL_ROLLED_FOR (i64 run = 0; run < RUNS; ++run, ++index) {
      BL_ROLLED_FOR (int tile = 0; tile < tile_count; tile += JOINT) {
        typename SchemeOf<F>::Run runs[JOINT];
        BL_UNROLLED_FOR (int i = 0; i < JOINT; ++i) {
          const u8* block = tiles.bytes[tile + i] + at;
          if constexpr (AHEAD && BY_RUN) prefetch<LEVEL, RUN_BYTES>(block + run * RUN_BYTES + AHEAD);
          runs[i] = decoders[tile + i].run({block}, tables, run);
        }
        visit(tile, index, runs);
      }
    }
  }
}

}  // namespace bitlane
