// Packing as data: the moves that take the words of a GGUF block to those of its layout. Run backwards, they unpack.
#pragma once

#include "cpu/mul_mat/layout.h"

namespace bitlane {

constexpr int MOST_BLOCK_WORDS = 64;

struct BitMoves {
  struct Move {
    u32 mask;  // of the source word
    u8 from, to, rotation;
  };

  // d and the offset count as the two words after the last.
  int weights, source_bytes, words, d_bytes, offset_bytes;
  int count = 0;
  Move moves[512] = {};

  // Bits that go the same way share a move.
  [[gnu::noinline]] void add(int from, int to) {
    const Move move{1u << from % 32, u8(from / 32), u8(to / 32), u8((to - from) & 31)};
    for (Move* known = moves + count; known-- != moves;) {
      if (known->from != move.from || known->to != move.to || known->rotation != move.rotation) continue;
      known->mask |= move.mask;
      return;
    }
    moves[count++] = move;
  }
};

template <class F>
[[gnu::cold]] const BitMoves& bit_moves() {
  using L = Layout<F>;
  static const BitMoves known = [] {
    BitMoves moves{F::WEIGHTS, F::BYTES, L::WORDS, F::D_BITS / 8, F::OFFSET_BITS / 8};
    const auto add = [&](auto field, int width, auto place) {
      for (int bit = 0; bit < width; ++bit) moves.add(field.place(bit), place(bit));
    };
    const auto from = [](int first) { return [=](int bit) { return first + bit; }; };
    for (int i = 0; i < L::CODES; ++i) add(F::code(i), F::CODE_BITS, [=](int bit) { return L::code_place(i, bit); });
    if constexpr (F::SIGN_BITS > 0)
      for (int i = 0; i < L::SIGNS; ++i) add(F::sign(i), F::SIGN_BITS, [=](int bit) { return L::sign_place(i, bit); });
    for (int group = 0; group < L::GROUPS; ++group) {
      if constexpr (F::SCALE_BITS > 0) add(F::scale(group), F::SCALE_BITS, from(L::scale_place(group)));
      if constexpr (F::MIN_BITS > 0) add(F::min(group), F::MIN_BITS, from(L::min_place(group)));
    }
    add(F::d(), F::D_BITS, from(32 * L::WORDS));
    if constexpr (F::OFFSET_BITS > 0) add(F::offset(), F::OFFSET_BITS, from(32 * (L::WORDS + 1)));
    return moves;
  }();
  return known;
}

}  // namespace bitlane
