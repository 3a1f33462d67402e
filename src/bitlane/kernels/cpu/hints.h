// Hints to the compiler and to the cache. None of them changes a result.
#pragma once

#include "cpu/vector.h"

// An array stays in registers only if every loop over it is unrolled.
#define BL_UNROLLED_FOR _Pragma("GCC unroll 64") for
#define BL_ROLLED_FOR _Pragma("GCC unroll 1") for

namespace bitlane {

// Keeps what is reached through `pointer` from being hoisted out of a loop, where it would only be spilled.
// It also keeps a loop that only prefetches, which GCC would remove.
template <class T>
BL_INLINE T* pinned(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

constexpr int LINE_BYTES = 64;
enum CacheLevel { L2 = 2, L1 = 3 };

template <CacheLevel LEVEL, int BYTES = LINE_BYTES>
BL_INLINE void prefetch(const void* address) {
  const u8* first = static_cast<const u8*>(BYTES > LINE_BYTES ? pinned(address) : address);
  BL_UNROLLED_FOR (int line = 0; line < BYTES; line += LINE_BYTES) __builtin_prefetch(first + line, 0, LEVEL);
}

}  // namespace bitlane
