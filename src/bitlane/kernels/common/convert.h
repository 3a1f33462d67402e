// One element in another type, as NumPy converts it.
#pragma once

#include "common/numbers.h"

namespace bitlane {

template <class To, class From>
BL_INLINE To convert(From value) {
  if constexpr (is_same<To, From>) {
    return value;
  } else if constexpr (is_same<From, i32>) {
    return from_float<To>(float(value));
  } else if constexpr (is_same<To, i32>) {
    // C leaves a NaN or a value out of range undefined. Every device gives what NumPy gives on x86.
    const float real = to_float(value);
    return i32(real >= -0x1p31f && real < 0x1p31f ? real : -0x1p31f);
  } else {
    return from_float<To>(to_float(value));
  }
}

}  // namespace bitlane
