// The copy kernels that other kernels call.
#pragma once

#include "cpu/copies/move.h"

namespace bitlane {

// Shuffles that stay within 16-byte lanes are the cheap ones, so a transpose works on squares of that side.
constexpr int SQUARE_BYTES = 16;

void row_copy(Task task, List<Move> moves, bool streams);
void copy_words(Task task, const Move& move, i64 word);
void transpose_words(Task task, const Move& move, i64 word, bool streams);

}  // namespace bitlane
