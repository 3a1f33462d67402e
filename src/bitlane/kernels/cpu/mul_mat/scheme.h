// The arithmetic of one run of 32 weights, which formats with like scales and levels share.
//
// A decoded weight is an unsigned byte, level + zero. The zero is taken out for free: each Dot starts from
// -zero * (the sum of its activations), which the record holds ready. A format with mins has no zero, and its
// records hold the plain sums instead.
#pragma once

#include "cpu/mul_mat/dot.h"

namespace bitlane {

// GROUP weights share a scale; a Dot takes DEPTH quads; with NIBBLES, the two halves of a byte have a Dot each.
template <int GROUP, int DEPTH_, bool MINS_, bool NIBBLES_>
struct Scheme {
  static constexpr bool MINS = MINS_, NIBBLES = NIBBLES_;
  static constexpr int DEPTH = DEPTH_, GROUPS = RUN / GROUP, GROUP_QUADS = GROUP / QUAD;
  static constexpr int SUMS = MINS ? GROUPS : RUN_QUADS / DEPTH, PARTS = NIBBLES ? 2 : 1;

  struct Record {
    u32 quads[RUN_QUADS];
    float scale;
    u32 sums[SUMS];  // a float for each group with MINS, else the start of each Dot
  };

  struct Run {
    Words quads[RUN_QUADS][PARTS];  // the high nibbles first
    Floats scale[GROUPS];
    Floats bias[MINS ? GROUPS : 0];

    BL_INLINE void set(int quad, Words weights) {
      quads[quad][0] = NIBBLES ? weights >> 4 & LOW_NIBBLES : weights;
      if constexpr (NIBBLES) quads[quad][1] = weights & LOW_NIBBLES;
    }

    BL_INLINE Words get(int quad) const {
      return NIBBLES ? quads[quad][0] << 4 | quads[quad][PARTS - 1] : quads[quad][0];
    }
  };

  // sums[token][tile] += runs[tile] times x[token]. Unless SCALED, the activations' scale is left to the caller.
  template <bool SCALED, int TOKENS, int TILES>
  static BL_INLINE void multiply(Floats (&sums)[TOKENS][TILES], const Run* runs, const Record* x) {
    BL_UNROLL for (int group = 0; group < GROUPS; ++group) {
      Ints totals[TOKENS][TILES] = {};
      BL_UNROLL for (int quad = 0; quad < GROUP_QUADS; quad += DEPTH)
          add_dots(totals, runs, x, group * GROUP_QUADS + quad);
      BL_UNROLL for (int token = 0; token < TOKENS; ++token) {
        BL_UNROLL for (int tile = 0; tile < TILES; ++tile) {
          Floats value = SCALED ? -Floats{} : sums[token][tile];  // adding to -0 compiles to nothing
          value += __builtin_convertvector(totals[token][tile], Floats) * runs[tile].scale[group];
          if constexpr (MINS) value += runs[tile].bias[group] * bit_cast<float>(x[token].sums[group]);
          sums[token][tile] = SCALED ? sums[token][tile] + value * x[token].scale : value;
        }
      }
    }
  }

 private:
  template <int TOKENS, int TILES>
  static BL_INLINE void add_dots(Ints (&totals)[TOKENS][TILES], const Run* runs, const Record* x, int first) {
    Dot dots[TOKENS][TILES][PARTS];
    BL_UNROLL for (int quad = first; quad < first + DEPTH; ++quad) {
      BL_UNROLL for (int token = 0; token < TOKENS; ++token) {
        const Words activations = broadcast(x[token].quads[quad]);
        BL_UNROLL for (int tile = 0; tile < TILES; ++tile) {
          BL_UNROLL for (int part = 0; part < PARTS; ++part) {
            Dot& dot = dots[token][tile][part];
            if (quad == first) dot.reset(MINS || part ? 0 : x[token].sums[first / DEPTH]);
            dot.add(runs[tile].quads[quad][part], activations);
            if (quad == first + DEPTH - 1) totals[token][tile] += dot.total(NIBBLES && !part ? 16 : 1);
          }
        }
      }
    }
  }
};

// The scheme for groups of GROUP levels from -ZERO to TOP.
template <int GROUP, int ZERO, int TOP, bool NIBBLES = needs_nibbles(ZERO + TOP)>
using SchemeFor = Scheme<GROUP, lesser(GROUP / QUAD, dot_depth(NIBBLES ? 15 : greater(ZERO, TOP))), ZERO == 0, NIBBLES>;

// Which weight of a run sits in byte `slot` of its quads. If INTERLEAVED, each eight go even ones first.
template <bool INTERLEAVED>
BL_INLINE constexpr int weight_in_slot(int slot) {
  return INTERLEAVED ? slot / 8 * 8 + slot % 4 * 2 + slot / 4 % 2 : slot;
}

}  // namespace bitlane
