// Formats whose codes pick four or eight weights at once from a codebook.
#pragma once

#include "formats/format.h"

namespace bitlane {

// The scale is 2 * raw + 1, and d is the stored half over D_DIVISOR.
template <int D_DIVISOR>
struct OddScales : Format {
  static constexpr int WEIGHTS = 256;
  static BL_INLINE float d_value(u32 raw) { return Format::d_value(raw) * (1.0f / D_DIVISOR); }
  template <class Int = int>
  static BL_INLINE constexpr Int scale_value(Named<Int> raw) {
    return 2 * raw + 1;
  }
};

template <int D_DIVISOR>
struct Grid : OddScales<D_DIVISOR> {
  static constexpr Family FAMILY = Family::grid;
  static constexpr int SCALE_BITS = 4;
};

struct IQ2_XXS : Grid<8> {
  static constexpr int BYTES = 66, PEAK = 43, SPAN = 8, CODE_BITS = 8, SIGN_BITS = 7;
  static BL_INLINE constexpr Bits code(int j) { return item(2 + j / 4 * 8, j % 4, 8); }
  static BL_INLINE constexpr Bits sign(int j) { return item(6 + j / 4 * 8, j % 4, 7); }
  static BL_INLINE constexpr Bits scale(int group) { return bits(6 + group * 8, 28, 4); }
};

struct IQ2_XS : Grid<8> {
  static constexpr int BYTES = 74, PEAK = 43, SPAN = 8, CODE_BITS = 9, SIGN_BITS = 7, GROUP = 16;
  static BL_INLINE constexpr Bits code(int j) { return bits(2 + 2 * j, 0, 9); }
  static BL_INLINE constexpr Bits sign(int j) { return bits(2 + 2 * j, 9, 7); }
  static BL_INLINE constexpr Bits scale(int group) { return item(66, group, 4); }
};

struct IQ2_S : Grid<8> {
  static constexpr int BYTES = 82, PEAK = 43, SPAN = 8, CODE_BITS = 10, SIGN_BITS = 8, GROUP = 16;
  static BL_INLINE constexpr auto code(int j) { return split(item(2, j, 8), item(66, j, 2)); }
  static BL_INLINE constexpr Bits sign(int j) { return item(34, j, 8); }
  static BL_INLINE constexpr Bits scale(int group) { return item(74, group, 4); }
};

struct IQ3_XXS : Grid<4> {
  static constexpr int BYTES = 98, PEAK = 62, SPAN = 4, CODE_BITS = 8, SIGN_BITS = 7;
  static BL_INLINE constexpr Bits code(int j) { return item(2, j, 8); }
  static BL_INLINE constexpr Bits sign(int j) { return item(66 + j / 4 * 4, j % 4, 7); }
  static BL_INLINE constexpr Bits scale(int group) { return bits(66 + group * 4, 28, 4); }
};

struct IQ3_S : Grid<1> {
  static constexpr int BYTES = 110, PEAK = 15, SPAN = 4, CODE_BITS = 9, SIGN_BITS = 8;
  static BL_INLINE constexpr auto code(int j) { return split(item(2, j, 8), item(66, j, 1)); }
  static BL_INLINE constexpr Bits sign(int j) { return item(74, j, 8); }
  static BL_INLINE constexpr Bits scale(int group) { return item(106, group, 4); }
};

// The IQ1 formats shift their codebook values by 1/8 either way. Levels count in eighths, to stay integers.
struct Shifted : OddScales<8> {
  static constexpr Family FAMILY = Family::shifted;
  static constexpr int PEAK = 9, SPAN = 8, CODE_BITS = 11, SCALE_BITS = 3, SIGN_BITS = 1;
};

struct IQ1_S : Shifted {
  static constexpr int BYTES = 50, SIGN_SPAN = 32;
  static BL_INLINE constexpr auto code(int j) { return split(item(2, j, 8), item(34 + j / 4 * 2, j % 4, 3)); }
  static BL_INLINE constexpr Bits scale(int group) { return bits(34 + group * 2, 12, 3); }
  static BL_INLINE constexpr Bits sign(int j) { return bits(34 + j * 2, 15, 1); }
};

struct IQ1_M : Shifted {
  static constexpr int BYTES = 56, GROUP = 16;
  static BL_INLINE constexpr auto code(int j) { return split(item(j, 0, 8), bits(32, 4 * j, 3)); }
  static BL_INLINE constexpr Bits sign(int j) { return bits(32, 4 * j + 3, 1); }
  static BL_INLINE constexpr Bits scale(int group) { return item(48 + group / 4 * 2, group % 4, 3); }
  // A nibble above each four scales.
  static BL_INLINE constexpr auto d() {
    return split(bits(49, 4, 4), split(bits(51, 4, 4), split(bits(53, 4, 4), bits(55, 4, 4))));
  }
};

}  // namespace bitlane
