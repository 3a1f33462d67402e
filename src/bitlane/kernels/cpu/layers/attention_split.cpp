// Attention for a few queries, split over the cache. A task owns a block of one key head's queries and one span of its
// keys, and leaves partial results, which a second launch merges.
//
// Lanes run along the head, so the cache is read once, as it lies. Queries go in quads, and a vector of scores holds
// LANES / QUAD keys, each with its four queries side by side.
#include <new>

#include "cpu/layers/attention.h"

namespace bitlane {
namespace {

constexpr int QUAD = 4, KEYS_PER_VECTOR = LANES / QUAD;
constexpr int TILE_KEYS = 32, TILE_VECTORS = TILE_KEYS / KEYS_PER_VECTOR;
constexpr int STRIP_VECTORS = 2;  // of a value at a time

// (key heads x queries, splits, size + 2): the sums of weighted values, then the peak score and the total weight.
struct Partials {
  Heads<float> rows;
  i64 splits;

  // The keys of one split. A short cache leaves the last splits with none.
  i64 span(const Attention& op) const { return ceil_div(op.seen_by(op.queries - 1), splits * TILE_KEYS) * TILE_KEYS; }
};

// Combines the lanes that belong to the same query.
template <int DISTANCE = QUAD, class Combine>
BL_INLINE Floats across_keys(Floats values, Combine combine) {
  if constexpr (DISTANCE == LANES) {
    return values;
  } else {
    return across_keys<2 * DISTANCE>(combine(values, swap_lanes<DISTANCE>(values)), combine);
  }
}

class Quad {
 public:
  // Places past the last query repeat it.
  Quad(const Attention& op, i64 key_head, i64 first_query, Scratch& scratch)
      : size_(op.size),
        q_(scratch.take<Floats[QUAD]>(whole_lines(size_) / LANES)),
        sums_{scratch.take(QUAD * whole_lines(size_)), whole_lines(size_)} {
    __builtin_memset(sums_.data, 0, QUAD * sums_.stride * sizeof(float));
    for (int place = 0; place < QUAD; ++place) {
      const i64 query = lesser(first_query + place, op.queries - 1);
      const float* q = op.row(op.q, key_head, query);
      for (i64 at = 0; at < size_; at += LANES) q_[at / LANES][place] = load(q + at, size_ - at) * op.scale;
      for (int key = 0; key < KEYS_PER_VECTOR; ++key) seen_[key * QUAD + place] = op.seen_by(query) - key;
    }
  }

  // Each half of the work prefetches what the next will read: the tile's values, then the next tile's keys.
  void attend(const f16* keys, const f16* values, i32 first_key) {
    Floats scores[TILE_VECTORS], peak = softmax_.peak;
    for (int v = 0; v < TILE_VECTORS; ++v) {
      const int key = v * KEYS_PER_VECTOR;
      scores[v] = softmax_.masked(score(keys + key * size_, values + key * size_), first_key + key < seen_);
      peak = max(peak, scores[v]);
    }
    const Floats factor = softmax_.raise(across_keys(peak, [](Floats a, Floats b) { return max(a, b); }));
    for (Floats& vector : scores) vector = softmax_.weigh(vector);

    const float* weights = reinterpret_cast<const float*>(scores);
    const f16* next_keys = keys + TILE_KEYS * size_;
    i64 at = 0;
    for (; at + STRIP_VECTORS * LANES <= size_; at += STRIP_VECTORS * LANES)
      add_values<STRIP_VECTORS>(at, LANES, factor, weights, values, next_keys);
    for (; at < size_; at += LANES) add_values<1>(at, size_ - at, factor, weights, values, next_keys);
  }

  void save(int place, float* partial) const {
    convert_row(partial, sums_[place], size_);
    partial[size_] = softmax_.peak[place];
    partial[size_ + 1] = across_keys(softmax_.total, [](Floats a, Floats b) { return a + b; })[place];
  }

 private:
  BL_INLINE Floats score(const f16* keys, const f16* upcoming) const {
    Floats products[LANES] = {};
    for_each_vector(size_, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      for (int line = 0; line < LANES * KEYS_PER_VECTOR; line += 2 * LINE_FLOATS)
        __builtin_prefetch(upcoming + at * KEYS_PER_VECTOR + line);
      for (int key = 0; key < KEYS_PER_VECTOR; ++key) {
        const Floats part = load(keys + key * size_ + at, count);
        for (int place = 0; place < QUAD; ++place) products[key * QUAD + place] += part * q_[u64(at) / LANES][place];
      }
    });
    return sums_of(products);
  }

  template <int VECTORS>
  BL_INLINE void add_values(i64 at, i64 count, Floats factor, const float* weights, const f16* values,
                            const f16* upcoming) {
    Floats sums[QUAD][VECTORS];
    for (int place = 0; place < QUAD; ++place)
      for (int v = 0; v < VECTORS; ++v) sums[place][v] = load(sums_[place] + at + v * LANES) * factor[place];
    for (int key = 0; key < TILE_KEYS; ++key) {
      __builtin_prefetch(upcoming + at * TILE_KEYS + key * VECTORS * LANES);
      for (int v = 0; v < VECTORS; ++v) {
        const Floats part = load(values + key * size_ + at + v * LANES, count);
        for (int place = 0; place < QUAD; ++place) sums[place][v] += part * weights[key * QUAD + place];
      }
    }
    for (int place = 0; place < QUAD; ++place)
      for (int v = 0; v < VECTORS; ++v) store(sums_[place] + at + v * LANES, sums[place][v]);
  }

  i64 size_;
  Floats (*q_)[QUAD];
  Rows<float> sums_;
  Ints seen_;  // less the lane's key within the vector
  RunningSoftmax softmax_;
};

// `block` is a multiple of QUAD.
void attention_split(Task task, Attention op, Partials partials, i64 block) {
  const i64 key_head = task.index % op.key_heads, split = task.index / op.key_heads % partials.splits;
  const i64 first = task.index / op.key_heads / partials.splits * block, queries = lesser(block, op.queries - first);
  const i64 span = partials.span(op), end = lesser((split + 1) * span, op.seen_by(first + queries - 1));
  if (split * span >= end) return;

  Scratch scratch(task);
  const i64 quad_count = ceil_div<i64>(queries, QUAD);
  Quad* quads = scratch.take<Quad>(quad_count);
  for (i64 q = 0; q < quad_count; ++q) new (quads + q) Quad(op, key_head, first + q * QUAD, scratch);
  for (i64 key = split * span; key < end; key += TILE_KEYS)
    for (i64 q = 0; q < quad_count; ++q) quads[q].attend(op.keys[key_head][key], op.values[key_head][key], key);
  for (i64 query = 0; query < queries; ++query)
    quads[query / QUAD].save(query % QUAD, partials.rows[key_head * op.queries + first + query][split]);
}

// A task owns a run of queries.
void attention_merge(Task task, Attention op, Partials partials) {
  float* sums = Scratch(task).take(op.size);
  const i64 rows = op.key_heads * op.queries, span = partials.span(op);
  for (i64 row = task.begin(rows), end = task.end(rows); row < end; ++row) {
    const Rows<float> parts = partials.rows[row];
    const i64 query = row % op.queries, splits = ceil_div(op.seen_by(query), span);
    float peak = parts[0][op.size], total = 0;
    for (i64 split = 1; split < splits; ++split) peak = greater(peak, parts[split][op.size]);
    __builtin_memset(sums, 0, whole_lines(op.size) * sizeof(float));
    for (i64 split = 0; split < splits; ++split) {
      const Floats factor = exp(splat(parts[split][op.size] - peak));
      total += factor[0] * parts[split][op.size + 1];
      for (i64 at = 0; at < op.size; at += LANES)
        store(sums + at, load(sums + at) + factor * load(parts[split] + at, op.size - at));
    }
    op.finish(row / op.queries, query, sums, total);
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(attention_split, bitlane::attention_split)
BL_ENTRY(attention_merge, bitlane::attention_merge)
