// Attention for prompts. A task owns a block of a span's queries of one key head, and walks the cache page by page.
//
// Each query has a lane, in panels of a few vectors. Scores are then keys x panel and sums are dimensions x panel: both
// products broadcast from the cache's own layout, and the softmax never looks across lanes.
#include <new>

#include "cpu/layers/attention.h"
#include "cpu/layers/multiply.h"

namespace bitlane {
namespace {

constexpr int PANEL_VECTORS = 3, PANEL = PANEL_VECTORS * LANES;  // sums take three quarters of the registers
constexpr i64 TILE_KEYS = PAGE;

using PanelRow = Floats[PANEL_VECTORS];

// Keys and values as floats.
struct Tile {
  Rows<float> keys, values;
  i64 first_key;

  // A query weighs later values by zero, which would not hide a NaN. It does not see their keys, so the NaN goes there.
  void move_nan_to_key(i64 key, i64 size) {
    Floats zeros = {};
    for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA { zeros += 0 * load(values[key] + at, count); });
    if (all(zeros == 0)) return;
    keys[key][0] = __builtin_nanf("");
    __builtin_memset(values[key], 0, size * sizeof(float));
  }
};

class Panel {
 public:
  // Lanes past the last query repeat it.
  Panel(const Queries& queries, i64 first_query, Scratch& scratch)
      : queries_(queries),
        size_(queries.op.size),
        first_query_(first_query),
        count_(lesser<i64>(PANEL, queries.count() - first_query)),
        q_(scratch.take<PanelRow>(size_)),
        sums_(scratch.take<PanelRow>(whole_lines(size_))) {
    for (int lane = 0; lane < PANEL; ++lane) {
      const i64 query = first_query + lesser<i64>(lane, count_ - 1);
      const float* q = queries.row(queries.op.q, query);
      for (i64 at = 0; at < size_; ++at) lane_of(q_[at], lane) = q[at] * queries.op.scale;
      seen_[lane / LANES][lane % LANES] = queries.seen_by(query);
    }
  }

  void attend(const Tile& tile, PanelRow* scores) {
    const i64 keys = lesser(TILE_KEYS, queries_.seen_by(first_query_ + count_ - 1) - tile.first_key);
    if (keys <= 0) return;
    const u32 window = queries_.op.window.size;
    multiply(scores, nullptr, tile.keys.data, tile.keys.stride, 1, q_, keys, size_);
    PanelRow factor;
    for (int v = 0; v < PANEL_VECTORS; ++v) {
      RunningSoftmax softmax = softmax_[v];
      Floats peak = softmax.peak;
      for (i64 key = 0; key < keys; ++key) {
        const Words distance = Words(seen_[v] - i32(tile.first_key + key + 1));  // huge for a later key
        scores[key][v] = softmax.masked(scores[key][v], distance < window);
        peak = max(peak, scores[key][v]);
      }
      factor[v] = softmax.raise(peak);
      for (i64 key = 0; key < keys; ++key) scores[key][v] = softmax.weigh(scores[key][v]);
      softmax_[v] = softmax;
    }
    multiply(sums_, tile.first_key ? factor : nullptr, tile.values.data, 1, tile.values.stride, scores, size_, keys);
  }

  void finish(float* row) const {
    for (int lane = 0; lane < count_; ++lane) {
      for (i64 at = 0; at < size_; ++at) row[at] = lane_of(sums_[at], lane);
      const RunningSoftmax& softmax = softmax_[lane / LANES];
      queries_.finish(first_query_ + lane, row, softmax.total[lane % LANES], softmax.peak[lane % LANES]);
    }
  }

 private:
  static float& lane_of(PanelRow& row, int lane) { return reinterpret_cast<float*>(row)[lane]; }

  const Queries& queries_;
  i64 size_, first_query_, count_;
  PanelRow *q_, *sums_;
  Ints seen_[PANEL_VECTORS];
  RunningSoftmax softmax_[PANEL_VECTORS];
};

// `block` is a multiple of PANEL.
void attention_tiled(Task task, Attention op, i64 block) {
  // The last queries see the most keys, so they go first.
  const auto [span, _, first] = op.batch.piece((task.count - 1 - task.index) / op.keys.cache.heads, block, op.group);
  if (!span.length) return;
  const Queries queries{op, op.window.narrowed(span, span.position + first / op.group),
                        task.index % op.keys.cache.heads};
  const i64 count = lesser(block, queries.count() - first), panel_count = ceil_div<i64>(count, PANEL);
  const i64 pitch = whole_lines(op.size) | LINE_FLOATS;  // an odd number of lines, so that rows use every cache set

  Scratch scratch(task);
  Tile tile{{scratch.take(TILE_KEYS * pitch), pitch}, {scratch.take(TILE_KEYS * pitch), pitch}, 0};
  PanelRow* scores = scratch.take<PanelRow>(TILE_KEYS);
  Panel* panels = scratch.take<Panel>(panel_count);
  for (i64 p = 0; p < panel_count; ++p) new (panels + p) Panel(queries, first + p * PANEL, scratch);

  for (const i64 seen = queries.seen_by(first + count - 1); tile.first_key < seen; tile.first_key += TILE_KEYS) {
    const i64 keys = lesser(TILE_KEYS, seen - tile.first_key);
    queries.read(tile.keys, op.keys, tile.first_key, keys), queries.read(tile.values, op.values, tile.first_key, keys);
    for (i64 key = greater<i64>(0, queries.seen_by(first) - tile.first_key); key < keys; ++key)
      tile.move_nan_to_key(key, op.size);
    for (i64 p = 0; p < panel_count; ++p) panels[p].attend(tile, scores);
  }
  for (i64 p = 0; p < panel_count; ++p) panels[p].finish(tile.keys[0]);
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(attention_tiled, bitlane::attention_tiled)
