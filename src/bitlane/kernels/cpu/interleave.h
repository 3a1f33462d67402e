// The cheapest shuffle of two vectors: one that stays within each 16 bytes.
#pragma once

#include "cpu/vector.h"

namespace bitlane {

using Bytes = Vector<u8>;

// In each 16 bytes, the items of WORD bytes from one half of `a` and of `b`, in turn.
template <int WORD, int HALF>
BL_INLINE Bytes interleave(Bytes a, Bytes b) {
  constexpr auto source = [](int byte) {
    const int word = byte % 16 / WORD;
    return word % 2 * VECTOR_BYTES + byte / 16 * 16 + HALF * 8 + word / 2 * WORD + byte % WORD;
  };
  return [&]<int... BYTE>(std::integer_sequence<int, BYTE...>) BL_INLINE_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, source(BYTE)...);
#else
    return __builtin_shuffle(a, b, Bytes{source(BYTE)...});
#endif
  }(std::make_integer_sequence<int, VECTOR_BYTES>{});
}

}  // namespace bitlane
