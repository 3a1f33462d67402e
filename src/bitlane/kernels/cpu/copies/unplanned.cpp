// Copies moves that no plan has seen, each with the loop that suits it. Axis 0 counts the bytes of a dense run.
//
// A task owns an even share of every large move, and the whole of the small ones that start in its share of the bytes.
#include <algorithm>
#include <bit>

#include "cpu/copies/runs.h"

namespace bitlane {
namespace {

constexpr i64 LEAST_SHARED_BYTES = 64 << 10, LEAST_STREAMED_RUN_BYTES = 1024, LEAST_TILED_WORDS = 256;
constexpr i64 SHORT_STRETCH = 16, BAND_ROWS = 256;
constexpr i64 WIDEST_FOLDED_WORD = 4, LEAST_FOLDED_WIDTH = 4, LEAST_FOLDED_WORDS = 1024;

// Where the innermost axis is short, a band of rows is copied column by column while the cache holds it.
void copy_in_bands(Task task, const Move& move, i64 word) {
  const Axis row = move.axes[0], column = move.axes[1];
  const i64 bands = column.size / BAND_ROWS, left = column.size % BAND_ROWS;
  Move whole = move, rest = move;
  whole.count = move.count / column.size * bands * BAND_ROWS;
  whole.axes[0] = {BAND_ROWS, column.to_stride, column.from_stride};
  whole.axes[1] = row;
  whole.axes[2] = {bands, BAND_ROWS * column.to_stride, BAND_ROWS * column.from_stride};
  for (int axis = 3; axis < MOST_AXES; ++axis) whole.axes[axis] = move.axes[axis - 1];
  rest.to += bands * whole.axes[2].to_stride;
  rest.from += bands * whole.axes[2].from_stride;
  rest.count -= whole.count;
  rest.axes[0] = {left, column.to_stride, column.from_stride};
  rest.axes[1] = row;
  copy_words(task, whole, word);
  copy_words(task, rest, word);
}

// False, with nothing done, unless several axes together are long enough to transpose.
bool copy_folded(Task task, Move move, i64 word) {
  Axis *const axes = move.axes, *const end = axes + MOST_AXES;
  if (word > WIDEST_FOLDED_WORD || axes->to_stride != word || axes->from_stride == word) return false;
  const auto bytes_to = [](const Axis& axis) { return axis.size * axis.to_stride; };
  Axis* x = axes;
  while (x + 1 < end && bytes_to(*x) < FOLDED_BYTES && x[1].to_stride == bytes_to(*x) && x[1].from_stride != word) ++x;
  if (bytes_to(*x) < LEAST_FOLDED_WIDTH * word || x + 1 == end) return false;
  Axis* y = x;
  i64 dense = word;
  for (; dense < FOLDED_BYTES; dense *= (++y)->size) {
    Axis* const next = std::find_if(y + 1, end, [&](const Axis& axis) { return axis.from_stride == dense; });
    if (next == end) break;
    std::rotate(y + 1, next, next + 1);
  }
  // Rows of under a square gain only if they leave as one run.
  const bool gains = bytes_to(*x) < SQUARE_BYTES ? x[1].to_stride == bytes_to(*x) : y - axes > 1;
  if (dense < VECTOR_BYTES || !gains) return false;
  transpose_folded(task, move, word, x - axes, y - axes);
  return true;
}

// Its run is one word, so that axis is dropped, which leaves the last one free.
void copy_lone_words(Task task, Move move, bool streams) {
  const i64 word = move.axes[0].size;
  move.count /= word;
  for (int axis = 0; axis < MOST_AXES; ++axis) move.axes[axis] = axis + 1 < MOST_AXES ? move.axes[axis + 1] : Axis{1};

  // The axis along which the source is dense comes second, if the loop gains from that.
  const Axis x = move.axes[0];
  Axis *const second = move.axes + 1, *const end = move.axes + MOST_AXES;
  Axis* const y = std::find_if(second, end, [&](const Axis& axis) { return axis.from_stride == word; });
  const bool is_wide = y != end && x.size * word >= SQUARE_BYTES && y->size * word >= VECTOR_BYTES;
  const bool in_tiles = is_wide && x.to_stride == word && move.count >= LEAST_TILED_WORDS;
  const bool is_short = x.size < SHORT_STRETCH;
  const bool may_fold = (!in_tiles || x.size * word < LINE) && !streams && move.count >= LEAST_FOLDED_WORDS;
  if (may_fold && copy_folded(task, move, word)) return;
  if (in_tiles || (is_short && y != end && y->size >= SHORT_STRETCH)) std::rotate(second, y, y + 1);

  if (in_tiles) return transpose_words(task, move, word, streams);
  is_short && second->size >= SHORT_STRETCH ? copy_in_bands(task, move, word) : copy_words(task, move, word);
}

void unplanned_copy(Task task, List<Move> moves, i64 bytes, bool streams) {
  const i64 begin = task.begin(bytes), end = task.end(bytes);
  i64 start = 0;
  for (const Move& move : moves) {
    const bool is_shared = move.count >= LEAST_SHARED_BYTES, is_mine = begin <= start && start < end;
    start += move.count;
    if (!is_shared && !is_mine) continue;

    const Task share = is_shared ? task : Task{0, 1, task.scratch};
    const i64 run = move.axes[0].size;
    if (run == move.count && !is_shared) {
      copy_cached(move.to, move.from, run);
    } else if (run <= WIDEST_WORD && std::has_single_bit(u64(run))) {
      copy_lone_words(share, move, streams);
    } else {
      row_copy(share, {&move, &move + 1}, streams && run >= LEAST_STREAMED_RUN_BYTES);
    }
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(unplanned_copy, bitlane::unplanned_copy)
