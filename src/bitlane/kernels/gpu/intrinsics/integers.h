// Dot products, permutes and masks on the bytes of a word.
#pragma once

#include "common/swar.h"
#include "gpu/intrinsics/target.h"

namespace bitlane {

BL_INLINE int count_bits(u32 word) {
#if BL_PTX
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// sum + the dot product of four signed bytes.
BL_INLINE int dot4(u32 a, u32 b, int sum) {
#if BL_PTX
  asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
#elif BL_AMD
  sum = __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#else
  for (int shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
#endif
  return sum;
}

// sum + factor * item `index` of a word of u8, u16 or i16, for a factor under 256. As a dot product it is one
// instruction, and leaves the logic unit, which decoding keeps busy, alone.
template <class Item>
BL_INLINE u32 add_item(u32 sum, u32 word, int index, u32 factor) {
#if BL_PTX
  u32 result;
#define BL_DOT(name, a, b) asm(name " %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum))
  if constexpr (is_same<Item, u8>) BL_DOT("dp4a.u32.u32", word, factor << 8 * index);
  if constexpr (is_same<Item, u16>) BL_DOT("dp2a.lo.u32.u32", word, factor << 8 * index);
  if constexpr (is_same<Item, i16>) BL_DOT("dp2a.lo.s32.u32", word, factor << 8 * index);
#undef BL_DOT
  return result;
#else
  return sum + factor * Item(word >> 8 * sizeof(Item) * index);
#endif
}

// Bytes `first` and `first` + 1 of `lows` as two i16, whose signs are the top bits of the low two bytes of `signs`.
BL_INLINE u32 widen_bytes(u32 lows, int first, u32 signs) {
#if BL_PTX
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(lows) : "r"(signs), "r"(0xD1C0 + 0x101 * first));
  return lows;
#elif BL_AMD
  // Selectors 8 and 9 spread the top bits of bytes 1 and 3.
  return __builtin_amdgcn_perm(lows, __builtin_amdgcn_perm(0, signs, 0x01000000), 0x09050804 + 0x10001 * first);
#else
  const auto one = [=](int i) { return u32(u8(lows >> 8 * (first + i))) | (signs >> (8 * i + 7) & 1) * 0xFF00; };
  return one(0) | one(1) << 16;
#endif
}

// Nibble n of `selector` (0 to 7) picks byte n of the result from the eight bytes of low and high.
BL_INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
#if BL_PTX
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#elif BL_AMD
  // AMD's selectors are bytes, so a first permute spreads the nibbles.
  result = __builtin_amdgcn_perm(high, low, __builtin_amdgcn_perm(selector >> 4, selector, 0x05010400) & 0x07070707);
#else
  const u64 bytes = u64(high) << 32 | low;
  for (int n = 0; n < 4; ++n) result |= u32(u8(bytes >> 8 * (selector >> 4 * n & 7))) << 8 * n;
#endif
  return result;
}

// Bits `shift` to `shift` + 31 of the 64 in low and high; `shift` is under 32.
BL_INLINE u32 funnel_shift(u32 low, u32 high, int shift) {
#if BL_PTX
  return __funnelshift_r(low, high, shift);  // NVRTC 13 can loop for ever on the plain expression
#elif defined(__HIP__)
  return __builtin_amdgcn_alignbit(high, low, shift);  // and clang may join the words through memory
#else
  return (u64(high) << 32 | low) >> shift;
#endif
}

// (word & mask) | rest in one instruction, which the compiler splits if it can tell that the bits do not overlap.
BL_INLINE u32 mask_and_merge(u32 word, u32 mask, u32 rest) {
#if BL_PTX
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(rest));
  return word;
#else
  return (word & mask) | rest;
#endif
}

// The same with an exclusive or.
BL_INLINE u32 mask_and_flip(u32 word, u32 mask, u32 flips) {
#if BL_PTX
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
#else
  return (word & mask) ^ flips;
#endif
}

// 0xFF in each byte whose top bit is set, and 0 in the others.
BL_INLINE u32 spread_top_bits(u32 word) {
#if BL_PTX
  return permute_bytes(word, 0, 0xBA98);  // NVIDIA's selectors 8 to 15 replicate a byte's top bit
#elif BL_AMD
  return __builtin_amdgcn_perm(word, word << 8, 0x0B090A08);  // AMD's 8 to 11 do, for the odd bytes only
#else
  return vcmpne4(word & TOP_BITS, 0u);
#endif
}

// Negates the bytes where `mask` is 0xFF. None of them may be zero.
BL_INLINE u32 negate_bytes(u32 bytes, u32 mask) {
#if BL_PTX
  // -b = ~b + 1, which cannot carry. The mask is 255 times the ones to add, and 255 * -LOW_BITS is 1 modulo 2^32.
  return (bytes ^ mask) + mask * -LOW_BITS;
#elif BL_AMD
  return (bytes ^ mask) + (mask & LOW_BITS);  // its 32-bit multiply is slow
#else
  return vsub4(bytes ^ mask, mask);
#endif
}

}  // namespace bitlane
