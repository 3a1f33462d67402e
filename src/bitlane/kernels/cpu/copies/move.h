// A move of the copy planner, and the walk over its axes.
#pragma once

#include "common/entry.h"

namespace bitlane {

constexpr int MOST_AXES = 8;
constexpr i64 WIDEST_WORD = 16;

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

// Copies `count` points along an axis.
using Stretch = void(u8* to, const u8* from, i64 count, i64 to_stride, i64 from_stride);

// Kept out of line, so that its loops have the registers to themselves.
template <Stretch COPY>
[[gnu::noinline]] void copy_plane(u8* to, const u8* from, const Axis inner, const Axis outer) {
  for (i64 row = 0; row < outer.size; ++row, to += outer.to_stride, from += outer.from_stride)
    COPY(to, from, inner.size, inner.to_stride, inner.from_stride);
}

// This task's share of every move: whole rows as far as their plane goes, and parts of rows at the two ends.
template <Stretch COPY>
BL_INLINE void copy_shares(const Task& task, List<Move> moves) {
  for (const Move& move : moves) {
    for (i64 at = task.begin(move.count), end = task.end(move.count); at < end;) {
      const Place place = locate(move, at);
      Axis inner = move.axes[0], outer = move.axes[1];
      const bool is_whole = !place.index[0] && end - at >= inner.size;
      outer.size = is_whole ? lesser(outer.size - place.index[1], (end - at) / inner.size) : 1;
      inner.size = lesser(inner.size - place.index[0], end - at);
      copy_plane<COPY>(place.to, place.from, inner, outer);
      at += inner.size * outer.size;
    }
  }
}

}  // namespace bitlane
