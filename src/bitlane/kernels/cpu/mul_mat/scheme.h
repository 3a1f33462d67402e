// The arithmetic of one run of 32 weights, which formats with like scales and levels share.
//
// A decoded weight is an unsigned byte, level + zero. The zero is taken out for free: each Dot starts from
// -zero * (the sum of its activations), which the record holds ready. A format with mins has no zero, and its
// records hold the plain sums instead.
#pragma once

#include "cpu/mul_mat/dot.h"

namespace bitlane {

// For a format with super-blocks, this many of a prompt's records share a scale, which takes a multiply out of the
// GEMM's inner loop. With twice as many, an outlier would cost its neighbours too much precision.
constexpr int SHARED_RUNS = 4;

// GROUP weights share a scale; a Dot takes DEPTH quads; WIDE is the Dot's; it takes its weights less LOWERING.
// With FACTORED, each half of a quad has an integer factor as well, as layout.h says.
template <int GROUP, int DEPTH_, bool MINS_, bool WIDE_, int LOWERING_, bool FACTORED_>
struct Scheme {
  static constexpr bool MINS = MINS_, WIDE = WIDE_, FACTORED = FACTORED_;
  static constexpr int DEPTH = DEPTH_, LOWERING = LOWERING_, GROUPS = RUN / GROUP, GROUP_QUADS = GROUP / QUAD;
  static constexpr int SUMS = MINS ? GROUPS : RUN_QUADS / DEPTH, PARTS = WIDE ? 2 : 1;

  struct Record {
    u32 quads[PARTS][RUN_QUADS];
    float scale;
    u32 sums[SUMS];  // a float for each group with MINS, else the start of each Dot
  };

  struct Run {
    Words quads[RUN_QUADS][PARTS];
    Floats scale[GROUPS];
    Floats bias[MINS ? GROUPS : 0];
    Words factors[FACTORED ? 1 : 0];

    BL_INLINE void set(int quad, Words weights) {
      quads[quad][0] = WIDE ? weights & EVEN_BYTES : weights ^ LOWERING * EACH_BYTE;
      if constexpr (WIDE) quads[quad][1] = Words(Shorts(weights) >> 8);
    }

    BL_INLINE Words get(int quad) const {
      return WIDE ? quads[quad][0] | quads[quad][PARTS - 1] << 8 : quads[quad][0] ^ LOWERING * EACH_BYTE;
    }
  };

  // sums[token * stride + tile] += runs[tile] times x[token]. Unless SCALED, the activations' scale is left to the
  // caller.
  template <bool SCALED, int TOKENS, int TILES>
  static BL_INLINE void multiply(Floats* sums, int stride, const Run* runs, const Record* x) {
    Floats values[TOKENS][TILES];
    BL_UNROLLED_FOR (int group = 0; group < GROUPS; ++group) {
      Ints totals[TOKENS][TILES] = {};
      BL_UNROLLED_FOR (int quad = 0; quad < GROUP_QUADS; quad += DEPTH)
        add_dots(totals, runs, x, group * GROUP_QUADS + quad);
      BL_UNROLLED_FOR (int token = 0; token < TOKENS; ++token) {
        BL_UNROLLED_FOR (int tile = 0; tile < TILES; ++tile) {
          Floats &sum = sums[token * stride + tile], &value = SCALED ? values[token][tile] : sum;
          const Floats total = to_floats(totals[token][tile]), scale = runs[tile].scale[group];
          value = SCALED && group == 0 ? total * scale : multiply_add(total, scale, value);
          if constexpr (MINS)
            value = multiply_add(runs[tile].bias[group], splat(bit_cast<float>(x[token].sums[group])), value);
          if (SCALED && group == GROUPS - 1) sum = multiply_add(value, splat(x[token].scale), sum);
        }
      }
    }
  }

  // The same in integers, for runs that are FACTORED: without the scales of either side.
  template <int TOKENS, int TILES>
  static BL_INLINE void add_run(Ints (&totals)[TOKENS][TILES], const Run* runs, const Record* x) {
    BL_UNROLLED_FOR (int quad = 0; quad < RUN_QUADS; quad += DEPTH) add_dots(totals, runs, x, quad);
  }

 private:
  template <int TOKENS, int TILES>
  static BL_INLINE void add_dots(Ints (&totals)[TOKENS][TILES], const Run* runs, const Record* x, int first) {
    Dot<WIDE> dots[TOKENS][TILES];
    BL_UNROLLED_FOR (int step = 0; step < DEPTH * PARTS; ++step) {
      const int quad = first + step / PARTS, part = step % PARTS;
      BL_UNROLLED_FOR (int token = 0; token < TOKENS; ++token) {
        BL_UNROLLED_FOR (int tile = 0; tile < TILES; ++tile) {
          Dot<WIDE>& dot = dots[token][tile];
          if (step == 0) dot.sum = broadcast(MINS ? 0 : x[token].sums[first / DEPTH]);
          dot.add(runs[tile].quads[quad][part], x[token].quads[part], quad);
          if (step < DEPTH * PARTS - 1) continue;
          if constexpr (FACTORED) totals[token][tile] += dot.total(*runs[tile].factors);
          if constexpr (!FACTORED) totals[token][tile] += dot.total();
        }
      }
    }
  }
};

// The scheme for groups of GROUP levels from -ZERO to TOP.
template <int GROUP, int ZERO, int TOP, bool FACTORED, bool WIDE = is_wide(ZERO + TOP)>
using SchemeFor = Scheme<GROUP, lesser(GROUP / QUAD, Dot<WIDE>::depth(greater(ZERO, TOP))), ZERO == 0, WIDE,
                         lowering(ZERO + TOP), FACTORED>;

// The order in which a run's weights come out of their decoder, and so that of its activations.
enum class Order {
  natural,
  interleaved,        // each eight go even ones first
  paired,             // of each sixteen, a quad has weights w, w + 2, w + 8 and w + 10, for w = 0, 1, 4 and 5
  split,              // a quad has two weights of the first sixteen, and the same two of the second
  split_interleaved,  // the same, where each four go even ones first
};

// Which weight of a run sits in byte `slot` of its quads.
template <Order ORDER>
BL_INLINE constexpr int weight_in_slot(int slot) {
  const int quad = slot / QUAD, byte = slot % QUAD;
  if (ORDER == Order::interleaved) return quad / 2 * 8 + quad % 2 + 2 * byte;
  if (ORDER == Order::paired) return quad / 4 * 16 + quad / 2 % 2 * 4 + quad % 2 + byte / 2 * 8 + byte % 2 * 2;
  if (ORDER == Order::split) return byte / 2 * 16 + 2 * quad + byte % 2;
  if (ORDER == Order::split_interleaved) return byte / 2 * 16 + quad / 2 * 4 + quad % 2 + byte % 2 * 2;
  return slot;
}

}  // namespace bitlane
