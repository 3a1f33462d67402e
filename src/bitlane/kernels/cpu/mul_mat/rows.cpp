// Weights as floats: dequantize, where a task owns whole tiles, and get_rows, where it owns whole tokens.
//
// To decode all the rows of a tile takes no longer than to decode one.
#include "cpu/mul_mat/operands.h"
#include "cpu/mul_mat/transpose.h"

namespace bitlane {
namespace {

// Writes `count` rows of a tile, from its row `lane` on, to the rows of `out` from `row` on.
void decode_rows(const Task& task, FloatRows out, i64 row, const Tiles& tile, i64 lane, i64 count) {
  Floats* columns = static_cast<Floats*>(task.scratch) + PANEL_BYTES / sizeof(Floats);
  for (i64 first = 0; first < tile.k; first += SUPER_BLOCK) {
    const i64 size = lesser<i64>(SUPER_BLOCK, tile.k - first);
    tile.codec->expand(task.scratch, tile, first, size);
    for (i64 run = 0; run < size / RUN; ++run)
      tile.codec->run_columns(columns + run * RUN, task.scratch, run * PANEL_TILES);
    for (i64 at = 0; at < size; at += LANES) {
      transpose(reinterpret_cast<Floats(&)[LANES]>(columns[at]));
      for (i64 i = 0; i < count; ++i) out.put(row + i, first + at, columns[at + lane + i], LANES);
    }
  }
}

void dequantize(Task task, FloatRows out, Weights weights, i64 experts) {
  const i64 tiles = weights.tiles();
  for (i64 index = task.begin(experts * tiles); index < task.end(experts * tiles); ++index) {
    const Tiles tile = weights.tile(index % tiles, index / tiles);
    decode_rows(task, out, index / tiles * weights.rows + index % tiles * LANES, tile, 0, *tile.rows);
  }
}

// Calls fetch(token, row) for this task's tokens whose id is a row.
template <class Fetch>
BL_INLINE void for_each_id(const Task& task, FloatRows out, const i32* ids, i64 tokens, i64 rows, i64 k, Fetch fetch) {
  for (i64 token = task.begin(tokens); token < task.end(tokens); ++token) {
    const i64 row = ids ? ids[token] : token;
    0 <= row&& row < rows ? fetch(token, row) : out.fill_with_nan(token, k);
  }
}

void get_packed_rows(Task task, FloatRows out, const i32* ids, i64 tokens, Weights table) {
  for_each_id(task, out, ids, tokens, table.rows, table.k,
              [&](i64 token, i64 row) { decode_rows(task, out, token, table.tile(row / LANES), row % LANES, 1); });
}

void get_float_rows(Task task, FloatRows out, const i32* ids, i64 tokens, FloatRows table, i64 rows, i64 k) {
  for_each_id(task, out, ids, tokens, rows, k, [&](i64 token, i64 row) {
    table.with_row(row, [&](const auto* from) { out.with_row(token, [&](auto* to) { convert_row(to, from, k); }); });
  });
}

// Without ids, every row in order.
void get_float8_rows(Task task, FloatRows out, const i32* ids, i64 tokens, Weights table, i64 rows) {
  for_each_id(task, out, ids, tokens, rows, table.k, [&](i64 token, i64 row) {
    const auto* from = reinterpret_cast<const F8_E4M3*>(table.bytes + row * table.row_bytes);
    out.with_row(token, [&](auto* to) { convert_row(to, from, table.k); });
  });
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(dequantize, bitlane::dequantize)
BL_ENTRY(get_packed_rows, bitlane::get_packed_rows)
BL_ENTRY(get_float8_rows, bitlane::get_float8_rows)
BL_ENTRY(get_float_rows, bitlane::get_float_rows)
