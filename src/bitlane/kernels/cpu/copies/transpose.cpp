// Transposes in registers, a tile at a time. Axis x is dense in the destination and y in the source.
//
// Rows that lie a power of two apart share a few cache sets, so neither side can keep a tile in the cache. The tile is
// built in scratch memory instead: each source line is read once, and each destination line is written once and whole.
// Only a destination of close rows, which the cache does hold, is built in place.
// A task owns a run of tiles, and the same share of the riders: narrow inputs, whose rows share lines with the tiles'.
#include <array>
#include <bit>

#include "cpu/copies/runs.h"
#include "cpu/copies/squares.h"

namespace bitlane {

// A tile stays in L2, and its runs are long on both sides.
constexpr i64 TILE_BYTES = 256 << 10, SOURCE_RUN_BYTES = 1024, CLOSE_ROW_BYTES = 256;
// In rows. Those of a tile are too short for the processor to see them coming.
constexpr int READ_AHEAD = 16, WRITE_AHEAD = 4;

// Axes 0 and 1 are x and y, each of at least one step.
template <int WORD>
void transpose_tiles(Task task, Move tiles, bool streams) {
  constexpr i64 STEP_X = SQUARE_BYTES / WORD, STEP_Y = VECTOR_BYTES / WORD;
  const Side y{tiles.axes[1], lesser(tiles.axes[1].size, SOURCE_RUN_BYTES / WORD), STEP_Y};
  const Side x{tiles.axes[0], lesser(tiles.axes[0].size, ceil_div(TILE_BYTES / y.tile, LINE) * LINE / WORD), STEP_X};
  tiles.count = tiles.count / (x.axis.size * y.axis.size) * x.tiles * y.tiles;
  tiles.axes[0] = x.of_tiles();
  tiles.axes[1] = y.of_tiles();
  const bool in_place = y.axis.to_stride < CLOSE_ROW_BYTES && !streams;
  // An odd number of lines, so that a column of the tile spreads over all the cache's sets.
  const i64 pitch = in_place ? y.axis.to_stride : (ceil_div(x.tile * WORD + SQUARE_BYTES, LINE) | 1) * LINE;
  const i64 stride = x.axis.from_stride;
  for (i64 index = task.begin(tiles.count); index < task.end(tiles.count); ++index) {
    const Place tile = locate(tiles, index);
    const i64 width = x.extent(tile.index[0]), height = y.extent(tile.index[1]);
    u8* const built = in_place ? tile.to : static_cast<u8*>(task.scratch);
    // A last step that would stick out moves back, and does some words twice.
    for (i64 next_x = 0; next_x < width; next_x += STEP_X) {
      const i64 at_x = lesser(next_x, width - STEP_X);
      // Past the end of x, the rows ahead are those of the next tiles along y.
      const i64 laps = (tile.index[0] * x.tile + at_x + READ_AHEAD) / x.axis.size;
      const i64 ahead = (READ_AHEAD - laps * x.axis.size) * stride + laps * y.tile * WORD;
      const u8* rows = tile.from + at_x * stride;
      const auto prefetch = [&](i64 byte) {
        for (int row = 0; row < STEP_X; ++row) __builtin_prefetch(rows + ahead + row * stride + byte, 0, 2);
      };
      prefetch(height * WORD - 1);  // an unaligned run ends in one more line
      for (i64 next_y = 0; next_y < height; next_y += STEP_Y) {
        const i64 at_y = lesser(next_y, height - STEP_Y);
        if (next_y * WORD % LINE == 0) prefetch(next_y * WORD);
        const auto row_at = [&](int row) BL_INLINE_LAMBDA { return rows + at_y * WORD + row * stride; };
        transpose_squares<WORD>(built + at_y * pitch + at_x * WORD, pitch, row_at);
      }
    }
    for (i64 row = 0; row < height && !in_place; ++row) {
      u8* to = tile.to + row * y.axis.to_stride;
      // The lines at a row's two ends are only partly written, and so must be read.
      __builtin_prefetch(to + WRITE_AHEAD * y.axis.to_stride, 1);
      __builtin_prefetch(to + WRITE_AHEAD * y.axis.to_stride + width * WORD - 1, 1);
      const u8* from = built + row * pitch;
      streams ? copy_streaming(to, from, width * WORD) : copy_cached(to, from, width * WORD);
    }
  }
  if (streams) finish_streaming();
}

template <int WORD>
void tiled_transpose(Task task, Move move, bool streams, List<Move> riders) {
  transpose_tiles<WORD>(task, move, streams);
  row_copy(task, riders, false);
}

void transpose_words(Task task, const Move& move, i64 word, bool streams) {
  constexpr std::array BY_WIDTH{transpose_tiles<1>, transpose_tiles<2>, transpose_tiles<4>, transpose_tiles<8>,
                                transpose_tiles<16>};
  BY_WIDTH[std::countr_zero(u64(word))](task, move, streams);
}

}  // namespace bitlane

BL_ENTRY(tiled_transpose_1, bitlane::tiled_transpose<1>)
BL_ENTRY(tiled_transpose_2, bitlane::tiled_transpose<2>)
BL_ENTRY(tiled_transpose_4, bitlane::tiled_transpose<4>)
BL_ENTRY(tiled_transpose_8, bitlane::tiled_transpose<8>)
BL_ENTRY(tiled_transpose_16, bitlane::tiled_transpose<16>)
