// A block's share of any move. A thread owns WORDS_PER_THREAD words, COPY_THREADS apart in the destination's order.
#pragma once

#include "common/convert.h"
#include "gpu/copies/move.h"

namespace bitlane {

struct Raw;  // as both types of a move that converts nothing
constexpr int CONVERTED_AT_ONCE = 4;

template <class To, class From, int COUNT>
BL_INLINE void move_packs(const Cursor (&cursors)[WORDS_PER_THREAD], int words_left) {
  Pack<From, COUNT> packs[WORDS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i) packs[i] = *reinterpret_cast<const Pack<From, COUNT>*>(cursors[i].from);
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i) {
    Pack<To, COUNT> converted;
#pragma unroll
    for (int n = 0; n < COUNT; ++n) converted[n] = convert<To>(packs[i][n]);
    if (i * COPY_THREADS < words_left) *reinterpret_cast<Pack<To, COUNT>*>(cursors[i].to) = converted;
  }
}

// The size of a word follows from the extents, so it is chosen at run time.
template <class To = Raw, class From = Raw>
BL_INLINE void move_words(const Move& move, u32 block) {
  const int first = block * COPY_THREADS * WORDS_PER_THREAD + threadIdx.x, count = move.count, word = move.word;
  u32 indices[WORDS_PER_THREAD];
  Cursor cursors[WORDS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i) indices[i] = lesser(first + i * COPY_THREADS, count - 1);
  move.locate(cursors, indices);
  wait_for_previous_kernel();
  if constexpr (is_same<To, Raw>) {
    if (word == 4) return move_packs<u32, u32, 1>(cursors, count - first);
    if (word == 16) return move_packs<u32, u32, 4>(cursors, count - first);
    if (word == 8) return move_packs<u32, u32, 2>(cursors, count - first);
    if (word == 2) return move_packs<u16, u16, 1>(cursors, count - first);
    move_packs<u8, u8, 1>(cursors, count - first);
  } else {
    if (word == sizeof(To)) return move_packs<To, From, 1>(cursors, count - first);
    move_packs<To, From, CONVERTED_AT_ONCE>(cursors, count - first);
  }
}

}  // namespace bitlane
