// Transposes whose dense axes are too short for a square. Several axes are folded into each side: those up to `last_x`
// are dense in the destination, and the next up to `last_y` in the source. A tile cuts only the last axis of each.
#include <array>
#include <bit>

#include "cpu/copies/squares.h"

namespace bitlane {

constexpr i64 FOLDED_TILE_BYTES = 16 << 10, FOLDED_ROW_BYTES = 2 * FOLDED_BYTES;

template <int WORD>
void transpose_folded_tiles(Task task, const Move& move, int last_x, int last_y) {
  constexpr i64 STEP_X = SQUARE_BYTES / WORD, STEP_Y = VECTOR_BYTES / WORD;
  const Axis long_x = move.axes[last_x], long_y = move.axes[last_y];
  const i64 short_x = long_x.to_stride / WORD, short_y = long_y.from_stride / WORD;
  const Side x{long_x, lesser(long_x.size, FOLDED_ROW_BYTES / long_x.to_stride), 1};
  const i64 tile_height = FOLDED_TILE_BYTES / (x.tile * long_x.to_stride);
  const Side y{long_y, lesser(long_y.size, ceil_div(tile_height, short_y)), ceil_div(STEP_Y, short_y)};
  Move tiles = move;
  tiles.count = move.count / (short_x * long_x.size * short_y * long_y.size) * x.tiles * y.tiles;
  for (int axis = 0; axis < last_y; ++axis) tiles.axes[axis] = {1};
  tiles.axes[last_x] = x.of_tiles();
  tiles.axes[last_y] = y.of_tiles();

  i64 starts[FOLDED_ROW_BYTES / WORD] = {};  // of a tile's rows in the source
  for (i64 axis = 0, known = 1; axis <= last_x; ++axis) {
    const i64 period = known, end = period * (axis < last_x ? move.axes[axis].size : x.tile);
    for (; known < end; ++known) starts[known] = starts[known - period] + move.axes[axis].from_stride;
  }

  u8* const built = static_cast<u8*>(task.scratch);
  for (i64 index = task.begin(tiles.count); index < task.end(tiles.count); ++index) {
    const Place tile = locate(tiles, index);
    const i64 width = short_x * x.extent(tile.index[last_x]), height = short_y * y.extent(tile.index[last_y]);
    const i64 pitch = width * WORD;
    for (i64 next_x = 0; next_x < width; next_x += STEP_X) {
      const i64 at_x = lesser(next_x, greater<i64>(width - STEP_X, 0));
      const u8* rows[STEP_X];
      for (int row = 0; row < STEP_X; ++row) rows[row] = tile.from + starts[lesser(at_x + row, width - 1)];
      for (i64 next_y = 0; next_y < height; next_y += STEP_Y) {
        const i64 at_y = lesser(next_y, height - STEP_Y);
        const auto row_at = [&](int row) BL_INLINE_LAMBDA { return rows[row] + at_y * WORD; };
        transpose_squares<WORD>(built + at_y * pitch + at_x * WORD, pitch, row_at);
      }
    }

    Move out{tile.to, built, pitch, {{pitch, 1, 1}}};
    for (int axis = last_x + 1, axes = 1; axis <= last_y; ++axis) {
      const i64 size = axis < last_y ? move.axes[axis].size : height / short_y, stride = move.axes[axis].to_stride;
      if (axes == 1 && stride == out.count)
        out.axes[0].size *= size;
      else
        out.axes[axes++] = {size, stride, out.count};
      out.count *= size;
      for (int unused = axes; unused < MOST_AXES; ++unused) out.axes[unused] = {1};
    }
    row_copy({0, 1, nullptr}, {&out, &out + 1}, false);
  }
}

void transpose_folded(Task task, const Move& move, i64 word, int last_x, int last_y) {
  constexpr std::array BY_WIDTH{transpose_folded_tiles<1>, transpose_folded_tiles<2>, transpose_folded_tiles<4>};
  BY_WIDTH[std::countr_zero(u64(word))](task, move, last_x, last_y);
}

}  // namespace bitlane
