// The copy kernels that other kernels call.
#pragma once

#include "cpu/copies/move.h"

namespace bitlane {

// Shuffles that stay within 16-byte lanes are the cheap ones, so a transpose works on squares of that side.
constexpr int SQUARE_BYTES = 16;
constexpr i64 FOLDED_BYTES = 128;  // a side of transpose_folded takes in axes until it has so many

void row_copy(Task task, List<Move> moves, bool streams);
void copy_words(Task task, const Move& move, i64 word);
void transpose_words(Task task, const Move& move, i64 word, bool streams);
void transpose_folded(Task task, const Move& move, i64 word, int last_x, int last_y);

}  // namespace bitlane
