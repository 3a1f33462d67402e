// What every block format is made of.
//
// A format is a struct that says where each field lies in a GGUF block and what it means. Weight i of a block is
//
//     d * scale(i / GROUP) * level(i)  +  offset * min(i / GROUP)
//
// where d and offset are floats, and scale, min and level are small integers. The family says how a level follows
// from the codes. A field can be read and written, and the fields cover every bit of a block once, so the one
// description both decodes a block and restores it from a backend's own layout.
#pragma once

#include "common/numbers.h"

namespace bitlane {

enum class Family {
  linear,   // level = STEP * code - ZERO
  table,    // level = codebook[code], from 16 entries
  grid,     // a code picks SPAN magnitudes from the codebook, and each weight has a sign bit
  shifted,  // a code picks SPAN values from -1, 0, 1; level = 8 * value + 1, or - 1 if the sign bit is set
  trits,    // a code is a byte of up to five base-3 digits; level = digit - 1
};

// `width` bits from bit `first` of a block, little-endian. They span at most two bytes.
struct Bits {
  int first, width;

  // Where a bit of the value lies in the block.
  BL_INLINE constexpr int place(int bit) const { return first + bit; }

  BL_INLINE u32 read(const u8* block) const {
    const int byte = first / 8, shift = first % 8;
    const u32 window = block[byte] | (shift + width > 8 ? block[byte + 1] << 8 : 0);
    return window >> shift & ((1u << width) - 1);
  }

  // The bits must be zero beforehand.
  BL_INLINE void write(u8* block, u32 value) const {
    const int byte = first / 8, shift = first % 8;
    const u32 window = (value & ((1u << width) - 1)) << shift;
    block[byte] |= u8(window);
    if (shift + width > 8) block[byte + 1] |= u8(window >> 8);
  }
};

BL_INLINE constexpr Bits bits(int byte, int shift, int width) { return {8 * byte + shift, width}; }

// Item i of an array of `width`-bit items that starts at `byte`.
BL_INLINE constexpr Bits item(int byte, int i, int width) { return bits(byte, i * width, width); }

// Item i of an array that fills the low `width` bits of `run` bytes, then their next bits, then the next `run` bytes.
BL_INLINE constexpr Bits striped(int byte, int i, int width, int run) {
  const int stripe = i / run, stripes_per_byte = 8 / width;
  return bits(byte + stripe / stripes_per_byte * run + i % run, stripe % stripes_per_byte * width, width);
}

// A field in two places.
template <class High>
struct Split {
  Bits low;
  High high;

  BL_INLINE constexpr int place(int bit) const {
    return bit < low.width ? low.place(bit) : high.place(bit - low.width);
  }

  BL_INLINE u32 read(const u8* block) const { return low.read(block) | high.read(block) << low.width; }

  BL_INLINE void write(u8* block, u32 value) const {
    low.write(block, value);
    high.write(block, value >> low.width);
  }
};

template <class High>
BL_INLINE constexpr Split<High> split(Bits low, High high) {
  return {low, high};
}

// A parameter whose type is never deduced. A scale is an int, unless the caller names a vector of them.
template <class T>
using Named = decltype(T() + 0);

// The defaults, which a format overrides. A field of zero bits is absent and has no function for its place.
struct Format {
  static constexpr int SPAN = 1;  // weights that one code stands for
  static constexpr int STEP = 1, ZERO = 0;
  static constexpr int PEAK = 0;    // the greatest magnitude of a level that comes from a codebook
  static constexpr int GROUP = 32;  // weights that share a scale and a min
  static constexpr int D_BITS = 16, OFFSET_BITS = 0, SCALE_BITS = 0, MIN_BITS = 0;
  // sign(j) holds SIGN_BITS for SIGN_SPAN weights. Of eight signs only seven may be stored: the last makes the
  // count of negative weights even.
  static constexpr int SIGN_BITS = 0, SIGN_SPAN = 8;

  static BL_INLINE constexpr Bits d() { return bits(0, 0, 16); }
  static BL_INLINE float d_value(u32 raw) { return to_float(f16{u16(raw)}); }
  template <class Int = int>
  static BL_INLINE constexpr Int scale_value(Named<Int> raw) {
    return raw;
  }
};

}  // namespace bitlane
