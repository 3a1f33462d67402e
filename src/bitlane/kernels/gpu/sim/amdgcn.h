// The builtins that AMD's branches of gpu/intrinsics.h compute with, as RDNA's instruction set defines them.
#pragma once

#include "common/numbers.h"

namespace bitlane {

// V_PERM_B32. Selectors 0 to 7 pick a byte, 8 to 11 spread the top bit of bytes 1, 3, 5 and 7, and 12 is zero.
inline u32 __builtin_amdgcn_perm(u32 high, u32 low, u32 selectors) {
  const u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const u8 pick = selectors >> shift;
    const bool is_set = pick < 12 ? bytes >> (pick % 4 * 16 + 15) & 1 : pick > 12;
    result |= u32(u8(pick < 8 ? bytes >> 8 * pick : -is_set)) << shift;
  }
  return result;
}

// V_DOT4_I32_IU8, without its clamp.
inline int __builtin_amdgcn_sudot4(bool a_is_signed, u32 a, bool b_is_signed, u32 b, int sum, bool) {
  for (; a; a >>= 8, b >>= 8) sum += (a_is_signed ? i8(a) : u8(a)) * (b_is_signed ? i8(b) : u8(b));
  return sum;
}

}  // namespace bitlane
