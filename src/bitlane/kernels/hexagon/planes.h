// The walk over the outer axes of a move. A plane is its two innermost.
#pragma once

#include "hexagon/copies.h"

typedef struct {
  uint8_t* to;
  const uint8_t* from;
  uint32_t index[BL_MOST_AXES];
} Plane;

static inline Plane first_plane(const BlMove* move) {
  const Plane plane = {move->to, move->from, {0}};
  return plane;
}

// Returns zero after the last.
static inline int next_plane(Plane* plane, const BlMove* move) {
  for (int at = 2; at < BL_MOST_AXES; ++at) {
    const BlAxis* axis = &move->axes[at];
    const int wraps = ++plane->index[at] == axis->size;
    const int32_t steps = wraps ? 1 - axis->size : 1;
    plane->to += steps * axis->to_stride;
    plane->from += steps * axis->from_stride;
    if (!wraps) return 1;
    plane->index[at] = 0;
  }
  return 0;
}

// Runs the statement for each element of a move, with `to` and `from` pointing at it.
#define FOR_EACH_ELEMENT(move, ...)                                                                                   \
  do {                                                                                                                \
    const BlAxis inner = (move)->axes[0], outer = (move)->axes[1];                                                    \
    Plane plane = first_plane(move);                                                                                  \
    do {                                                                                                              \
      for (int32_t row = 0; row < (int32_t)outer.size; ++row) {                                                       \
        uint8_t* to = plane.to + row * outer.to_stride;                                                               \
        const uint8_t* from = plane.from + row * outer.from_stride;                                                   \
        for (uint32_t left = inner.size; left; --left, to += inner.to_stride, from += inner.from_stride) __VA_ARGS__; \
      }                                                                                                               \
    } while (next_plane(&plane, move));                                                                               \
  } while (0)
