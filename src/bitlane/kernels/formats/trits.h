// The format that packs five weights of -1, 0 or 1 into a byte.
#pragma once

#include "formats/format.h"

namespace bitlane {

// A byte is a base-3 fraction. Multiplying it by 3 (mod 256) drops its leading digit.
struct Trit {
  int code, place;

  BL_INLINE constexpr int of(u32 byte) const {
    for (int dropped = 0; dropped < place; ++dropped) byte = byte * 3 & 0xFF;
    return byte * 3 >> 8;
  }
};

struct TQ1_0 : Format {
  static constexpr Family FAMILY = Family::trits;
  static constexpr int WEIGHTS = 256, BYTES = 54, CODE_BITS = 8, ZERO = 1, CODES = 52;
  static BL_INLINE constexpr Bits code(int j) { return item(0, j, 8); }
  static BL_INLINE constexpr Bits d() { return bits(52, 0, 16); }
  // Runs of 32, 16 and 4 bytes hold 160, 80 and 16 weights.
  static BL_INLINE constexpr Trit trit(int i) {
    if (i < 160) return {i % 32, i / 32};
    if (i < 240) return {32 + i % 16, (i - 160) / 16};
    return {48 + i % 4, (i - 240) / 4};
  }
};

}  // namespace bitlane
