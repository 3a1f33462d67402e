// The batch of ops/batch.py. The host writes it before a program starts, so a GPU kernel may read it before its wait.
#pragma once

#include "common/numbers.h"

namespace bitlane {

constexpr int PAGE = 64;  // tokens
constexpr int FRESH = 0;  // the state slot that stays zero; as a checkpoint, none

// Neighbouring rows of one sequence.
struct alignas(8) Span {
  i32 first, length, position;
  i32 source, target;  // state slots, which may be the same
  i32 table;
};

struct Batch {
  const i32* words;
  alignas(8) int rows;
  alignas(8) int spans;  // the unused ones come last, and have no length

  BL_INLINE int position(int row) const { return words[rows + row]; }  // -1 for padding
  BL_INLINE int table(int row) const { return words[2 * rows + row]; }
  // Where else the state after this row goes. Only a row that ends whole pages of a prompt's span has one.
  BL_INLINE int checkpoint(int row) const { return words[3 * rows + row]; }
  BL_INLINE Span span(int index) const { return reinterpret_cast<const Span*>(words + 4 * rows)[index]; }
  BL_INLINE const i32* pages(int table) const { return words + 4 * rows + sizeof(Span) / 4 * spans + table; }

  // A span's share of some work is cut into pieces, which are numbered through all the spans.
  struct Piece {
    Span span;  // of no length, past the last piece
    int span_index, start;
  };

  // Each row is `per_row` items of work, and a piece is `size` items from `start` on.
  BL_INLINE Piece piece(int index, int size, int per_row = 1) const {
    for (int at = 0; at < spans; ++at) {
      const Span found = span(at);
      const int pieces = ceil_div(found.length * per_row, size);
      if (index < pieces || !pieces) return {found, at, index * size};
      index -= pieces;
    }
    return {};
  }

  BL_INLINE int pieces_before(int span_index, int size) const {
    int pieces = 0;
    for (int at = 0; at < span_index; ++at) pieces += ceil_div(span(at).length, size);
    return pieces;
  }
};

// A dense (pages, heads, PAGE, head size). It may be larger than 32 bits can count.
template <class T>
struct Cache {
  T* data;
  alignas(8) int heads;

  BL_INLINE T* cell(const i32* pages, int head, u32 position, int size) const {
    return data + ((i64(pages[position / PAGE]) * heads + head) * PAGE + position % PAGE) * size;
  }
};

// Rounded to float16, a value past this would be infinite. It is stored as NaN instead, which is noticed.
constexpr float LEAST_PAST_F16 = 65520;

}  // namespace bitlane
