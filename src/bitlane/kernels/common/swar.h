// Operations on the four bytes of a word at once, for targets with no instruction for them.
//
// `Word` is u32, or a vector of them. Both work on the low seven bits of each byte, where no carry or borrow can
// reach the next byte, and then put the top bit right.
#pragma once

#include "common/numbers.h"

namespace bitlane {

constexpr u32 TOP_BITS = 0x80808080, LOW_BITS = 0x01010101;

// 0xFF in each byte where a and b differ, and 0 in the others.
template <class Word>
BL_INLINE Word vcmpne4(Word a, Word b) {
  const Word different = a ^ b;
  // Adding 0x7F carries into the top bit unless the seven below are all zero.
  const Word top_if_different = ((different & ~TOP_BITS) + ~TOP_BITS) | different;
  return (top_if_different >> 7 & LOW_BITS) * 0xFF;
}

// a - b in each byte. It wraps around, and does not saturate.
template <class Word>
BL_INLINE Word vsub4(Word a, Word b) {
  // A top bit set in a and clear in b takes the borrow. The true top bit is a ^ b ^ borrow.
  return ((a | TOP_BITS) - (b & ~TOP_BITS)) ^ (~(a ^ b) & TOP_BITS);
}

}  // namespace bitlane
