// A move of the copy planner, and the way from an index to its two addresses.
#pragma once

#include "gpu/intrinsics.h"

namespace bitlane {

constexpr int MOST_AXES = 8, COPY_THREADS = 256, WORDS_PER_THREAD = 4;

struct Axis {
  i64 size;
  u64 reciprocal;              // 2^63 / size, rounded up
  i64 to_stride, from_stride;  // in bytes

  // Takes this axis's coordinate out of an index below 2^31. Rounding the reciprocal adds less than 2^-32 to the
  // quotient, which is less than the 1 / size that it would take to change its whole part.
  BL_INLINE u32 split(u32& index) const {
    const u32 quotient = (index * (reciprocal >> 32) + (u64(index) * u32(reciprocal) >> 32)) >> 31;
    const u32 coordinate = index - quotient * u32(size);
    index = quotient;
    return coordinate;
  }
};

struct Cursor {
  u8* to;
  const u8* from;

  BL_INLINE void advance(const Axis& axis, u32 steps) {
    to += steps * axis.to_stride;
    from += steps * axis.from_stride;
  }
};

struct Move {
  Cursor start;
  i64 end_block;         // its blocks are those from the previous move's end to this
  i64 count;             // the product of the sizes, below 2^31
  i64 word;              // the bytes that one store writes
  i64 own_axes, rank;    // the first `own_axes` describe what lies inside one point, and do not count
  Axis axes[MOST_AXES];  // innermost first

  // Several indices at once, so that an axis is read once for all of them.
  template <int COUNT>
  BL_INLINE void locate(Cursor (&cursors)[COUNT], u32 (&indices)[COUNT], int first_axis = 0) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) cursors[i] = start;
#pragma unroll 1
    for (int axis = first_axis; axis < int(rank); ++axis)
#pragma unroll
      for (int i = 0; i < COUNT; ++i) cursors[i].advance(axes[axis], axes[axis].split(indices[i]));
  }

  BL_INLINE Cursor locate(u32 index, int first_axis) const {
    Cursor cursors[1];
    u32 indices[] = {index};
    locate(cursors, indices, first_axis);
    return cursors[0];
  }
};

// The moves of one launch.
template <int CAPACITY>
struct Moves {
  Move at[CAPACITY];

  // This block's move, and its number among that move's blocks.
  BL_INLINE const Move& find(u32& block) const {
    int index = 0;
    while (index < CAPACITY - 1 && blockIdx.x >= u32(at[index].end_block)) ++index;
    block = blockIdx.x - (index ? u32(at[index - 1].end_block) : 0);
    return at[index];
  }
};

}  // namespace bitlane
