// The 8-bit cache of ops/q8_cache.py. A page of one head holds its cells' codes, and then their scales.
#pragma once

#include "common/batch.h"

namespace bitlane {

constexpr int Q8_BLOCK = 32, Q8_ZERO = 128;

BL_INLINE constexpr int q8_blocks(int size) { return (size + Q8_BLOCK - 1) / Q8_BLOCK; }

// The cells from one on to the end of its page.
struct Q8Cells {
  u8* codes;
  f16* scales;

  template <class T>
  static BL_INLINE Q8Cells at(Cache<T> cache, const i32* pages, int head, u32 position, int size) {
    const int cell = position % PAGE, blocks = q8_blocks(size);
    const i64 index = i64(pages[position / PAGE]) * cache.heads + head;
    u8* const page = (u8*)cache.data + index * (PAGE * (size + blocks * int(sizeof(f16))));
    return {page + cell * size, reinterpret_cast<f16*>(page + PAGE * size) + cell * blocks};
  }
};

// Magnitudes are ordered as their bits are, with NaN above all.
BL_INLINE u32 magnitude_bits(float value) { return bit_cast<u32>(value) & 0x7FFFFFFF; }

// A block that might decode past float16 becomes NaN, which is noticed.
BL_INLINE f16 q8_scale(u32 peak_bits) {
  const float peak = bit_cast<float>(peak_bits);
  return peak < 65000 ? from_float<f16>(peak / 127) : f16{0x7E00};
}

// In a float of 1.5 * 2^23 the lowest bit is a one, so the sum rounds to a whole number and leaves it in the low byte.
BL_INLINE u8 q8_code(float value, float scale) {
  const float level = scale > 0 ? lesser(greater(value / scale, -127.0f), 127.0f) : 0;
  return bit_cast<u32>(level + (0x1.8p23f + Q8_ZERO));
}

}  // namespace bitlane
