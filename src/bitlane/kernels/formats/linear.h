// Formats whose levels are evenly spaced.
#pragma once

#include "formats/format.h"

namespace bitlane {

struct Linear : Format {
  static constexpr Family FAMILY = Family::linear;
  // A format with an offset has offset = OFFSET_SIGN * the half in offset().
  static constexpr int OFFSET_SIGN = 1;
  // Set where the stored code is a two's complement number; flipping its top bit gives code - ZERO its meaning.
  static constexpr bool SIGNED_CODE = false;
};

struct Q1_0 : Linear {
  static constexpr int WEIGHTS = 128, BYTES = 18, CODE_BITS = 1, STEP = 2, ZERO = 1;
  static BL_INLINE constexpr Bits code(int i) { return item(2, i, 1); }
};

struct Q2_0 : Linear {
  static constexpr int WEIGHTS = 64, BYTES = 18, CODE_BITS = 2, ZERO = 1;
  static BL_INLINE constexpr Bits code(int i) { return item(2, i, 2); }
};

struct Q4_0 : Linear {
  static constexpr int WEIGHTS = 32, BYTES = 18, CODE_BITS = 4, ZERO = 8;
  static BL_INLINE constexpr Bits code(int i) { return striped(2, i, 4, 16); }
};

struct Q4_1 : Linear {
  static constexpr int WEIGHTS = 32, BYTES = 20, CODE_BITS = 4, OFFSET_BITS = 16;
  static BL_INLINE constexpr Bits offset() { return bits(2, 0, 16); }
  static BL_INLINE constexpr Bits code(int i) { return striped(4, i, 4, 16); }
};

struct Q5_0 : Linear {
  static constexpr int WEIGHTS = 32, BYTES = 22, CODE_BITS = 5, ZERO = 16;
  static BL_INLINE constexpr auto code(int i) { return split(striped(6, i, 4, 16), item(2, i, 1)); }
};

struct Q5_1 : Linear {
  static constexpr int WEIGHTS = 32, BYTES = 24, CODE_BITS = 5, OFFSET_BITS = 16;
  static BL_INLINE constexpr Bits offset() { return bits(2, 0, 16); }
  static BL_INLINE constexpr auto code(int i) { return split(striped(8, i, 4, 16), item(4, i, 1)); }
};

struct Q8_0 : Linear {
  static constexpr int WEIGHTS = 32, BYTES = 34, CODE_BITS = 8, ZERO = 128;
  static constexpr bool SIGNED_CODE = true;
  static BL_INLINE constexpr Bits code(int i) { return item(2, i, 8); }
};

struct Q2_K : Linear {
  static constexpr int WEIGHTS = 256, BYTES = 84, CODE_BITS = 2, GROUP = 16, SCALE_BITS = 4, MIN_BITS = 4;
  static constexpr int OFFSET_BITS = 16, OFFSET_SIGN = -1;
  static BL_INLINE constexpr Bits scale(int group) { return bits(group, 0, 4); }
  static BL_INLINE constexpr Bits min(int group) { return bits(group, 4, 4); }
  static BL_INLINE constexpr Bits code(int i) { return striped(16, i, 2, 32); }
  static BL_INLINE constexpr Bits d() { return bits(80, 0, 16); }
  static BL_INLINE constexpr Bits offset() { return bits(82, 0, 16); }
};

struct Q3_K : Linear {
  static constexpr int WEIGHTS = 256, BYTES = 110, CODE_BITS = 3, ZERO = 4, GROUP = 16, SCALE_BITS = 6;
  static BL_INLINE constexpr auto code(int i) { return split(striped(32, i, 2, 32), striped(0, i, 1, 32)); }
  static BL_INLINE constexpr auto scale(int group) {
    return split(striped(96, group, 4, 8), striped(104, group, 2, 4));
  }
  static BL_INLINE constexpr Bits d() { return bits(108, 0, 16); }
  template <class Int = int>
  static BL_INLINE constexpr Int scale_value(Named<Int> raw) {
    return raw - 32;
  }
};

// The first four scales and mins have a byte each. The last four keep their top two bits in those bytes' spare bits.
struct SixBitScalesAndMins : Linear {
  static constexpr int WEIGHTS = 256, SCALE_BITS = 6, MIN_BITS = 6, OFFSET_BITS = 16, OFFSET_SIGN = -1;
  static BL_INLINE constexpr Bits offset() { return bits(2, 0, 16); }
  static BL_INLINE constexpr auto scale(int group) {
    return group < 4 ? split(bits(4 + group, 0, 4), bits(4 + group, 4, 2))
                     : split(bits(8 + group, 0, 4), bits(group, 6, 2));
  }
  static BL_INLINE constexpr auto min(int group) {
    return group < 4 ? split(bits(8 + group, 0, 4), bits(8 + group, 4, 2))
                     : split(bits(8 + group, 4, 4), bits(4 + group, 6, 2));
  }
};

struct Q4_K : SixBitScalesAndMins {
  static constexpr int BYTES = 144, CODE_BITS = 4;
  static BL_INLINE constexpr Bits code(int i) { return striped(16, i, 4, 32); }
};

struct Q5_K : SixBitScalesAndMins {
  static constexpr int BYTES = 176, CODE_BITS = 5;
  static BL_INLINE constexpr auto code(int i) { return split(striped(48, i, 4, 32), striped(16, i, 1, 32)); }
};

struct Q6_K : Linear {
  static constexpr int WEIGHTS = 256, BYTES = 210, CODE_BITS = 6, ZERO = 32, GROUP = 16, SCALE_BITS = 8;
  static BL_INLINE constexpr auto code(int i) { return split(striped(0, i, 4, 64), striped(128, i, 2, 32)); }
  static BL_INLINE constexpr Bits scale(int group) { return item(192, group, 8); }
  static BL_INLINE constexpr Bits d() { return bits(208, 0, 16); }
  template <class Int = int>
  static BL_INLINE constexpr Int scale_value(Named<Int> raw) {
    return (raw ^ 128) - 128;
  }
};

struct TQ2_0 : Linear {
  static constexpr int WEIGHTS = 256, BYTES = 66, CODE_BITS = 2, ZERO = 1;
  static BL_INLINE constexpr Bits code(int i) { return striped(0, i, 2, 32); }
  static BL_INLINE constexpr Bits d() { return bits(64, 0, 16); }
};

}  // namespace bitlane
