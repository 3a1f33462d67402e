// The decoder: from a GGUF block of any format to small integers and scales.
#pragma once

#include "formats/grid.h"
#include "formats/linear.h"
#include "formats/table.h"
#include "formats/trits.h"

// Applies a macro to the name of every format that has levels.
// clang-format off
#define BL_EACH_FORMAT(X)                                                                              \
  X(Q1_0) X(Q2_0)                                                                                      \
  X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(TQ1_0) X(TQ2_0)    \
  X(IQ4_NL) X(IQ4_XS) X(MXFP4) X(NVFP4) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ1_S) X(IQ1_M)
// clang-format on

namespace bitlane {

template <class F>
struct Block {
  const u8* bytes;

  BL_INLINE float d() const {
    if constexpr (F::D_BITS == 0) return F::d_value(0);
    return F::d_value(F::d().read(bytes));
  }

  BL_INLINE int scale(int group) const {
    if constexpr (F::SCALE_BITS > 0) return F::scale_value(F::scale(group).read(bytes));
    return 1;
  }

  // What every weight of the group has added: offset * min.
  BL_INLINE float bias(int group) const {
    float bias = 0;
    if constexpr (F::OFFSET_BITS > 0) bias = F::OFFSET_SIGN * to_float(f16{u16(F::offset().read(bytes))});
    if constexpr (F::MIN_BITS > 0) bias *= F::min(group).read(bytes);
    return bias;
  }

  // The signs of weights 8j to 8j + 7 of a grid format; a set bit is negative.
  BL_INLINE u32 signs(int j) const {
    const u32 stored = F::sign(j).read(bytes);
    if constexpr (F::SIGN_BITS == 8) return stored;
    // Bit n of 0x6996 is the parity of the nibble n.
    return stored | (0x6996 >> ((stored ^ stored >> 4) & 15) & 1) << 7;
  }

  // `codebook` holds SPAN values for each code; the linear and trits families have none.
  BL_INLINE int level(int i, const i8* codebook) const {
    if constexpr (F::FAMILY == Family::trits) {
      return F::trit(i).of(F::code(F::trit(i).code).read(bytes)) - F::ZERO;
    } else if constexpr (F::FAMILY == Family::linear) {
      return F::STEP * int(F::code(i).read(bytes) ^ (F::SIGNED_CODE ? F::ZERO : 0)) - F::ZERO;
    } else {
      const int value = codebook[F::code(i / F::SPAN).read(bytes) * F::SPAN + i % F::SPAN];
      if constexpr (F::FAMILY == Family::grid) return signs(i / 8) >> i % 8 & 1 ? -value : value;
      if constexpr (F::FAMILY == Family::shifted) return 8 * value + (F::sign(i / F::SIGN_SPAN).read(bytes) ? -1 : 1);
      return value;
    }
  }

  // Both products are exact in float32, so every order of evaluation gives the same result.
  BL_INLINE float weight(int i, const i8* codebook) const {
    return d() * scale(i / F::GROUP) * level(i, codebook) + bias(i / F::GROUP);
  }
};

}  // namespace bitlane
