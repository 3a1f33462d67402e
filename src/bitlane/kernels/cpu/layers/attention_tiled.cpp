// Attention for many queries. A task owns a block of one key head's queries, and walks the cache tile by tile.
//
// Each query has a lane, in panels of a few vectors. Scores are then keys x panel and sums are dimensions x panel: both
// products broadcast from the cache's own layout, and the softmax never looks across lanes.
#include <new>

#include "cpu/layers/attention.h"
#include "cpu/layers/multiply.h"

namespace bitlane {
namespace {

constexpr int PANEL_VECTORS = 3, PANEL = PANEL_VECTORS * LANES;  // sums take three quarters of the registers
constexpr i64 TILE_KEYS = 64;

using PanelRow = Floats[PANEL_VECTORS];

// Keys and values as floats.
struct Tile {
  Rows<float> keys, values;
  i64 first_key;
};

class Panel {
 public:
  // Lanes past the last query repeat it.
  Panel(const Attention& op, i64 key_head, i64 first_query, Scratch& scratch)
      : op_(op),
        key_head_(key_head),
        first_query_(first_query),
        queries_(lesser<i64>(PANEL, op.queries - first_query)),
        q_(scratch.take<PanelRow>(op.size)),
        sums_(scratch.take<PanelRow>(whole_lines(op.size))) {
    for (int lane = 0; lane < PANEL; ++lane) {
      const i64 query = first_query + lesser<i64>(lane, queries_ - 1);
      const float* q = op.row(op.q, key_head, query);
      for (i64 at = 0; at < op.size; ++at) lane_of(q_[at], lane) = q[at] * op.scale;
      seen_[lane / LANES][lane % LANES] = op.seen_by(query);
    }
  }

  void attend(const Tile& tile, PanelRow* scores) {
    const i64 keys = lesser(TILE_KEYS, op_.seen_by(first_query_ + queries_ - 1) - tile.first_key);
    if (keys <= 0) return;
    multiply(scores, nullptr, tile.keys.data, tile.keys.stride, 1, q_, keys, op_.size);
    PanelRow factor;
    for (int v = 0; v < PANEL_VECTORS; ++v) {
      RunningSoftmax softmax = softmax_[v];
      Floats peak = softmax.peak;
      for (i64 key = 0; key < keys; ++key) {
        scores[key][v] = softmax.masked(scores[key][v], i32(tile.first_key + key) < seen_[v]);
        peak = max(peak, scores[key][v]);
      }
      factor[v] = softmax.raise(peak);
      for (i64 key = 0; key < keys; ++key) scores[key][v] = softmax.weigh(scores[key][v]);
      softmax_[v] = softmax;
    }
    multiply(sums_, tile.first_key ? factor : nullptr, tile.values.data, 1, tile.values.stride, scores, op_.size, keys);
  }

  void finish(float* row) const {
    for (int lane = 0; lane < queries_; ++lane) {
      for (i64 at = 0; at < op_.size; ++at) row[at] = lane_of(sums_[at], lane);
      op_.finish(key_head_, first_query_ + lane, row, softmax_[lane / LANES].total[lane % LANES]);
    }
  }

 private:
  static float& lane_of(PanelRow& row, int lane) { return reinterpret_cast<float*>(row)[lane]; }

  const Attention& op_;
  i64 key_head_, first_query_, queries_;
  PanelRow *q_, *sums_;
  Ints seen_[PANEL_VECTORS];
  RunningSoftmax softmax_[PANEL_VECTORS];
};

// `block` is a multiple of PANEL.
void attention_tiled(Task task, Attention op, i64 block) {
  // The last queries see the most keys, so they go first.
  const i64 key_head = task.index % op.key_heads, first = (task.count - 1 - task.index) / op.key_heads * block;
  const i64 queries = lesser(block, op.queries - first), panel_count = ceil_div<i64>(queries, PANEL);
  const i64 pitch = whole_lines(op.size) | LINE_FLOATS;  // an odd number of lines, so that rows use every cache set

  Scratch scratch(task);
  Tile tile{{scratch.take(TILE_KEYS * pitch), pitch}, {scratch.take(TILE_KEYS * pitch), pitch}, 0};
  PanelRow* scores = scratch.take<PanelRow>(TILE_KEYS);
  Panel* panels = scratch.take<Panel>(panel_count);
  for (i64 p = 0; p < panel_count; ++p) new (panels + p) Panel(op, key_head, first + p * PANEL, scratch);

  for (const i64 seen = op.seen_by(first + queries - 1); tile.first_key < seen; tile.first_key += TILE_KEYS) {
    for (i64 key = 0; key < TILE_KEYS; ++key) {
      convert_row(tile.keys[key], op.keys[key_head][tile.first_key + key], op.size);
      convert_row(tile.values[key], op.values[key_head][tile.first_key + key], op.size);
    }
    for (i64 p = 0; p < panel_count; ++p) panels[p].attend(tile, scores);
  }
  for (i64 p = 0; p < panel_count; ++p) panels[p].finish(tile.keys[0]);
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(attention_tiled, bitlane::attention_tiled)
