// Formats whose four-bit codes pick one of 16 unevenly spaced levels.
#pragma once

#include "formats/format.h"

namespace bitlane {

struct Table : Format {
  static constexpr Family FAMILY = Family::table;
  static constexpr int CODE_BITS = 4;
};

struct IQ4_NL : Table {
  static constexpr int WEIGHTS = 32, BYTES = 18, PEAK = 127;
  static BL_INLINE constexpr Bits code(int i) { return striped(2, i, 4, 16); }
};

struct IQ4_XS : Table {
  static constexpr int WEIGHTS = 256, BYTES = 136, PEAK = 127, SCALE_BITS = 6;
  static BL_INLINE constexpr auto scale(int group) { return split(item(4, group, 4), item(2, group, 2)); }
  static BL_INLINE constexpr Bits code(int i) { return striped(8, i, 4, 16); }
  template <class Int = int>
  static BL_INLINE constexpr Int scale_value(Named<Int> raw) {
    return raw - 32;
  }
};

// The FP4 codebook holds twice the E2M1 values, to make them integers, so both FP4 formats halve d.
struct MXFP4 : Table {
  static constexpr int WEIGHTS = 32, BYTES = 17, PEAK = 12, D_BITS = 8;
  static BL_INLINE constexpr Bits d() { return bits(0, 0, 8); }
  static BL_INLINE constexpr Bits code(int i) { return striped(1, i, 4, 16); }
  // 2^(raw - 128), which is subnormal for the two smallest.
  template <class Word>
  static BL_INLINE Word d_bits(Word raw) {
    return raw < 2 ? (raw + 1) << 21 : (raw - 1) << 23;
  }
  static BL_INLINE float d_value(u32 raw) { return bit_cast<float>(d_bits(raw)); }
};

struct NVFP4 : Table {
  static constexpr int WEIGHTS = 64, BYTES = 36, PEAK = 12, GROUP = 16, D_BITS = 0, SCALE_BITS = 8;
  static BL_INLINE constexpr Bits scale(int group) { return item(0, group, 8); }
  static BL_INLINE constexpr Bits code(int i) { return striped(4, i, 4, 8); }
  static BL_INLINE float d_value(u32) { return 0x1p-10f; }
  // An unsigned E4M3 float in units of its smallest step, 2^-9: up to 245,760. Its NaN counts as zero.
  template <class Int = int>
  static BL_INLINE constexpr Int scale_value(Named<Int> raw) {
    const Int exponent = raw >> 3 & 15, mantissa = raw & 7;
    return raw == 0x7F ? 0 : exponent == 0 ? mantissa : (8 + mantissa) << exponent >> 1;
  }
};

}  // namespace bitlane
