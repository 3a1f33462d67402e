// Copying a run of bytes, through the caches or past them.
#pragma once

#include "cpu/copies/loops.h"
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
#if defined(BL_AVX512) || defined(BL_AVX2)
  _mm_sfence();
#endif
}

template <int BYTES>
BL_INLINE void copy_piece(u8* to, const u8* from) {
  // On Zen 3, 16-byte moves copy from memory a fifth faster than 32-byte ones, and from L2 or L3 as fast.
  constexpr int STEP = VECTOR_BYTES == LINE || BYTES < 16 ? BYTES : 16;
#pragma GCC unroll 4
  for (int at = 0; at < BYTES; at += STEP) store_as(to + at, load_as<Vector<u8, STEP> >(from + at));
}

// The first and last pieces overlap their neighbours, so that those between are whole lines. memcpy would cost a call
// for a short run, and use `rep movsb` for a long one, which is slow on AMD processors.
template <int PIECE = LINE>
BL_INLINE void copy_cached(u8* to, const u8* from, i64 bytes) {
  if (bytes < PIECE) {
    if constexpr (PIECE > 1) copy_cached<PIECE / 2>(to, from, bytes);
    return;
  }
  copy_piece<PIECE>(to, from);
  if constexpr (PIECE == LINE)
    for (i64 at = LINE - u64(to) % LINE; at < bytes - LINE; at += LINE) copy_piece<LINE>(to + at, from + at);
  copy_piece<PIECE>(to + bytes - PIECE, from + bytes - PIECE);
}

BL_INLINE void copy_streaming(u8* to, const u8* from, i64 bytes) {
  i64 at = lesser<i64>(-u64(to) % LINE, bytes);
  copy_cached(to, from, at);
  for (; at + LINE <= bytes; at += LINE) stream_line(to + at, from + at);
  copy_cached(to + at, from + at, bytes - at);
}

}  // namespace bitlane
