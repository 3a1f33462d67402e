// The moves of an eager call as the GPU's general_copy takes them: tables of the Move in gpu/copies/move.h.
#pragma once

#include <numeric>

#include "executor/moves.h"

namespace bitlane {

struct GpuMove {
  struct GpuAxis {
    i64 size;
    u64 reciprocal;
    i64 to_stride, from_stride;
  };

  u8* to;
  const u8* from;
  i64 end_block, count, word, own_axes, rank;
  GpuAxis axes[MOST_AXES];
};

// The greatest power of two, up to the widest word, that divides a side's address and its strides from `first_axis` on.
inline i64 alignment(const u8* address, const Move& move, i64 Axis::* stride, int first_axis) {
  u64 bits = u64(address) | WIDEST_WORD;
  for (int axis = first_axis; axis < MOST_AXES; ++axis) bits |= move.axes[axis].*stride;
  return bits & -bits;
}

// A copy goes in the widest aligned words. A conversion goes by elements, and has no word unless they are aligned.
inline GpuMove gpu_move(Move move, bool converts, i64 to_itemsize, i64 from_itemsize) {
  const i64 to = alignment(move.to, move, &Axis::to_stride, !converts);
  const i64 from = alignment(move.from, move, &Axis::from_stride, !converts);
  i64 word = to >= to_itemsize && from >= from_itemsize ? to_itemsize : 0;
  if (!converts) {
    word = std::gcd(lesser(to, from), move.axes[0].size);
    move.axes[0] = {move.axes[0].size / word, word, word};
    move.count /= word;
  }
  GpuMove result{move.to, move.from, 0, move.count, word, 0, 0};
  for (const Axis& axis : move.axes)
    if (axis.size > 1)
      result.axes[result.rank++] = {axis.size, ceil_div<u64>(1ull << 63, axis.size), axis.to_stride, axis.from_stride};
  return result;
}

}  // namespace bitlane
