// Activations as f16 or bf16, with scales that keep them within f16's range.
#pragma once

#include "gpu/mul_mat/layout.h"
#include "gpu/mul_mat/operands.h"

namespace bitlane {

using Halves = Pack<u32, 4>;  // an octet

// A power of two, so that it rounds nothing.
BL_INLINE float half_scale(float largest) { return bit_cast<float>(bit_cast<u32>(largest) & 0x7F800000) * 0x1p-14f; }

template <class Half>
BL_INLINE Halves to_halves(const Floats& values, float factor) {
  Halves halves;
#pragma unroll
  for (int i = 0; i < 4; ++i) halves[i] = pack_pair<Half>(values[2 * i] * factor, values[2 * i + 1] * factor);
  return halves;
}

struct HalfOctet {
  Halves halves;
  float scale, squares;  // of the whole step

  // By a whole warp, in which lane n gets octet n of the step.
  template <class Half, class Source>
  static BL_INLINE HalfOctet of(const Source& activation, int row, int step) {
    float squares = 0, largest = 1e-30f;
    const Floats values = activation.eight(row, step * TILE_WIDTH + lane_index() * OCTET, squares);
#pragma unroll
    for (int i = 0; i < OCTET; ++i) largest = max_or_nan(largest, fabsf(values[i]));
    const float scale = half_scale(bit_cast<float>(warp_max_unsigned(bit_cast<u32>(largest))));
    return {to_halves<Half>(values, fast_reciprocal(scale)), scale, warp_sum(squares)};
  }
};

// One token over a step. A batch is [step][token].
struct HalfStep {
  Halves octets[WARP];
  alignas(32) float scale;
  float squares;
};
static_assert(sizeof(HalfStep) == 544, "the plan counts on it");

// Pairs as f16 for mat_mat, in batches of `size` slots. Empty slots hold anything, which reaches no other slot's sums.
struct HalfBatches {
  Halves* x;                                                 // [batch][slab of 64 columns][slot], as in slabs.h
  float* scales;                                             // of the rows of the activation
  const i32 *pair_of_slot, *expert_of_batch, *slot_of_pair;  // from sort_pairs; without them, slots are tokens
  i64 pairs, size;

  BL_INLINE int pair(int slot) const { return pair_of_slot ? pair_of_slot[slot] : slot < pairs ? slot : -1; }
};

}  // namespace bitlane
