// A move of the copy planner, and the walk over its axes.
#pragma once

#include "cpu/vector.h"

namespace bitlane {

constexpr int MOST_AXES = 8;

struct Axis {
  i64 size, to_stride, from_stride;  // strides in bytes
};

struct Move {
  u8* to;
  const u8* from;
  i64 count;             // the product of the sizes
  Axis axes[MOST_AXES];  // innermost first, padded with axes of one
};

struct Place {
  u8* to;
  const u8* from;
  i64 index[MOST_AXES];
};

BL_INLINE Place locate(const Move& move, i64 at) {
  Place place{move.to, move.from, {}};
  for (int axis = 0; at; at /= move.axes[axis++].size) {
    place.index[axis] = at % move.axes[axis].size;
    place.to += place.index[axis] * move.axes[axis].to_stride;
    place.from += place.index[axis] * move.axes[axis].from_stride;
  }
  return place;
}

// Calls `visit(to, from, count)` for each stretch of the innermost axis in this task's share of a move.
template <class Visit>
BL_INLINE void for_each_stretch(const Task& task, const Move& move, Visit visit) {
  const Axis inner = move.axes[0], outer = move.axes[1];
  for (i64 at = task.begin(move.count), end = task.end(move.count); at < end;) {
    auto [to, from, index] = locate(move, at);
    // Divisions are paid once a plane; within it, addresses advance by adds.
    const i64 stop = lesser(end, at + (outer.size - index[1]) * inner.size - index[0]);
    for (i64 skipped = index[0]; at < stop; skipped = 0) {
      const i64 count = lesser(inner.size - skipped, stop - at);
      visit(to, from, count);
      at += count;
      to += outer.to_stride - skipped * inner.to_stride;
      from += outer.from_stride - skipped * inner.from_stride;
    }
  }
}

}  // namespace bitlane
