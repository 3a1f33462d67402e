// Copying a run of bytes, through the caches or past them.
#pragma once

#include "cpu/vector.h"

namespace bitlane {

constexpr i64 LINE = 64;

// A streaming store of a whole line does not read the line first, and evicts nothing.
BL_INLINE void stream_line(u8* to, const u8* from) {
#if defined(BL_AVX512)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), load_as<__m512i>(from));
#elif defined(BL_AVX2)
  for (int half = 0; half < 2; ++half)
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + half, load_as<__m256i>(from + half * LINE / 2));
#else
  __builtin_memcpy(to, from, LINE);
#endif
}

// Streaming stores are not ordered with the store that says a task is done.
BL_INLINE void finish_streaming() {
#ifndef BL_PORTABLE
  _mm_sfence();
#endif
}

BL_INLINE void copy_run(u8* to, const u8* from, i64 bytes, bool streams) {
  if (streams && bytes >= 2 * LINE) {
    const i64 head = -u64(to) % LINE;
    __builtin_memcpy(to, from, head);
    for (to += head, from += head, bytes -= head; bytes >= LINE; to += LINE, from += LINE, bytes -= LINE)
      stream_line(to, from);
  }
  __builtin_memcpy(to, from, bytes);
}

}  // namespace bitlane
