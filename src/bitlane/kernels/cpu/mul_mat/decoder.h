// From a packed block of any format to the runs that its scheme multiplies.
#pragma once

#include "cpu/mul_mat/codebook.h"
#include "cpu/mul_mat/scheme.h"

namespace bitlane {

// A level is decoded as the unsigned byte level + ZERO, and is at most TOP.
template <class F>
struct Levels {
  static constexpr bool LOOKED_UP = F::PEAK > 0;
  static constexpr int ZERO = !LOOKED_UP ? F::ZERO : F::PEAK > 64 ? 128 : F::PEAK;
  static constexpr int TOP = LOOKED_UP ? F::PEAK : F::FAMILY == Family::trits ? 1 : (1 << F::CODE_BITS) - 1 - ZERO;
};

template <class F>
using SchemeOf = SchemeFor<F::GROUP, Levels<F>::ZERO, Levels<F>::TOP>;

// What turns the codes of one block into levels: a class for each family.
template <class F, Family = F::FAMILY>
struct Quads;

template <class F>
struct Quads<F, Family::linear> {
  PackedBlock<F> block;

  BL_INLINE Quads(PackedBlock<F> block, const u8*) : block(block) {}

  BL_INLINE void decode(Words (&quads)[RUN_QUADS], int run) const {
    BL_UNROLL for (int quad = 0; quad < RUN_QUADS; ++quad) quads[quad] =
        block.codes(run, quad) ^ (F::SIGNED_CODE ? TOP_BITS : 0);
  }
};

template <class F>
struct Quads<F, Family::table> {
  PackedBlock<F> block;
  Words levels;

  BL_INLINE Quads(PackedBlock<F> block, const u8* tables) : block(block), levels(load_as<Words>(tables)) {}

  BL_INLINE void decode(Words (&quads)[RUN_QUADS], int run) const {
    BL_UNROLL for (int quad = 0; quad < RUN_QUADS; ++quad) quads[quad] =
        levels_of(block.word(run * 4 + quad / 2) >> quad % 2 * 4, levels);
  }
};

template <class F>
struct Quads<F, Family::trits> {
  Words digits[F::WEIGHTS / QUAD];

  // A byte's digits are met in order, and times 3 drops each. Flipping the top bit, to compare as signed bytes,
  // survives that: 3 * 128 = 128 (mod 256).
  BL_INLINE Quads(PackedBlock<F> block, const u8*) {
    Bytes fractions[F::CODES / QUAD];
    BL_UNROLL for (int quad = 0; quad < F::WEIGHTS / QUAD; ++quad) {
      const Trit trit = F::trit(QUAD * quad);
      Bytes& fraction = fractions[trit.code / QUAD];
      fraction = trit.place ? fraction + fraction + fraction : Bytes(block.word(trit.code / QUAD) ^ TOP_BITS);
      const Vector<i8> centered = Vector<i8>(fraction);
      digits[quad] = Words(-(centered > i8(256 / 3 - 128)) - (centered > i8(512 / 3 - 128)));
    }
  }

  BL_INLINE void decode(Words (&quads)[RUN_QUADS], int run) const {
    BL_UNROLL for (int quad = 0; quad < RUN_QUADS; ++quad) quads[quad] = digits[run * RUN_QUADS + quad];
  }
};

template <class F, Family>
struct Quads {
  using L = Layout<F>;
  PackedBlock<F> block;
  Words levels;
  Codebook<F> codebook;

  BL_INLINE Quads(PackedBlock<F> block, const u8* tables)
      : block(block), levels(load_as<Words>(tables)), codebook(block, tables + LEVELS_BYTES) {}

  // The top bit of nibble n is the sign of the octet's weight n.
  BL_INLINE Words signs(int run, int octet) const {
    if constexpr (!L::GRID) {
      const int place = L::sign_place((run * RUN + 8 * octet) / F::SIGN_SPAN, 0);
      return Words(Ints(block.word(L::FIRST_SIGN / 32) << (31 - place % 32)) >> 31);
    }
    Words signs = block.word(L::FIRST_SIGN / 32 + run);
    if constexpr (F::SIGN_BITS == 7) {
      // The top nibble of `all` ends as the XOR of all eight, so XORing it in leaves there the parity of the seven.
      Words all = signs ^ signs << 16;
      all ^= all << 8;
      signs ^= (all ^ all << 4) & 0xF0000000;
    }
    return signs << (3 - octet);
  }

#if defined(BL_PORTABLE)
  // With no byte shuffle to count on, entries are bytes, in a table for the even weights and one for the odd.
  BL_INLINE void decode(Words (&quads)[RUN_QUADS], int run) const {
    BL_UNROLL for (int odd = 0; odd < 2; ++odd) {
      Words values[RUN_OCTETS];
      codebook.octets(values, run, odd);
      BL_UNROLL for (int octet = 0; octet < RUN_OCTETS; ++octet) {
        const Words negative = vcmpne4(signs(run, octet) & EACH_BYTE << (3 + 4 * odd), Words{});
        // Subtracting 0xFF adds one: to a flipped magnitude, that negates it. A shifted level is +-1 from its value.
        const Words level =
            L::GRID ? vsub4(values[octet] ^ negative, negative) : vsub4(values[octet], ~negative | EACH_BYTE);
        quads[2 * octet + odd] = Words(Bytes(level) + u8(Levels<F>::ZERO));
      }
    }
  }
#else
  BL_INLINE void decode(Words (&quads)[RUN_QUADS], int run) const {
    Words octets[RUN_OCTETS];
    codebook.octets(octets, run);
    BL_UNROLL for (int octet = 0; octet < RUN_OCTETS; ++octet) {
      const Words nibbles = octets[octet] | (signs(run, octet) & NIBBLE_SIGNS);
      quads[2 * octet] = levels_of(nibbles, levels);
      quads[2 * octet + 1] = levels_of(nibbles >> 4, levels);
    }
  }
#endif
};

// A format's own scalar function in every lane, as a loop that the compiler vectorizes.
template <class T, class Function>
BL_INLINE Floats in_each_lane(const T* raw, Function function) {
  float values[LANES];
#pragma GCC unroll 1
  for (int lane = 0; lane < LANES; ++lane) values[lane] = function(raw[lane]);
  return load(values);
}

template <class F>
BL_INLINE Floats d_of(PackedBlock<F> block) {
  constexpr u32 HALF_ONE = 0x3C00;
  if constexpr (F::D_BITS == 16) return load(reinterpret_cast<const f16*>(block.d())) * F::d_value(HALF_ONE);
  if constexpr (F::D_BITS == 8)
    return in_each_lane(block.d(), [](u32 raw) BL_INLINE_LAMBDA { return F::d_value(raw); });
  return splat(F::d_value(0));
}

// Far enough ahead to cover the latency of memory.
constexpr int PREFETCH_BYTES = 4096;

// Calls visit(index, run) for the runs of columns first to first + count, which are whole blocks.
template <class F, class Visit>
BL_INLINE void for_each_run(const Tile& tile, i64 first, i64 count, Visit visit) {
  using L = Layout<F>;
  using S = SchemeOf<F>;
  constexpr int RUN_BYTES = L::BYTES * LANES / L::RUNS;
  PackedBlock<F> block{tile.bytes + first / F::WEIGHTS * L::BYTES * LANES};
  const u8* tables = tile.tables;
  for (i64 index = 0; index < count / RUN; block.bytes += L::BYTES * LANES) {
    Floats scales[L::GROUPS], biases[L::GROUPS];
    const Floats d = d_of(block);
    BL_UNROLL for (int group = 0; group < L::GROUPS; ++group) {
      scales[group] = d;
      if constexpr (F::SCALE_BITS > 0) {
        const Words raw = block.field(L::scale_place(group), F::SCALE_BITS);
        scales[group] *= in_each_lane(reinterpret_cast<const u32*>(&raw),
                                      [](u32 raw) BL_INLINE_LAMBDA { return F::scale_value(raw); });
      }
      if constexpr (F::OFFSET_BITS > 0)
        biases[group] = load(reinterpret_cast<const f16*>(block.offset())) * float(F::OFFSET_SIGN);
      if constexpr (F::MIN_BITS > 0)
        biases[group] *= __builtin_convertvector(Ints(block.field(L::min_place(group), F::MIN_BITS)), Floats);
    }
    const Quads<F> codes(block, tables);
#pragma GCC unroll 1
    for (int in_block = 0; in_block < L::RUNS; ++in_block, ++index) {
      BL_UNROLL for (int line = 0; line < RUN_BYTES; line += LINE_BYTES)
          __builtin_prefetch(block.bytes + in_block * RUN_BYTES + line + PREFETCH_BYTES);
      Words quads[RUN_QUADS];
      codes.decode(quads, in_block);
      typename S::Run run;
      BL_UNROLL for (int quad = 0; quad < RUN_QUADS; ++quad) run.set(quad, quads[quad]);
      BL_UNROLL for (int group = 0; group < S::GROUPS; ++group) {
        run.scale[group] = scales[in_block * S::GROUPS + group];
        if constexpr (S::MINS) run.bias[group] = biases[in_block * S::GROUPS + group];
      }
      visit(index, run);
    }
  }
}

}  // namespace bitlane
