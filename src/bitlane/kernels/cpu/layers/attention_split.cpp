// Attention for decoding. Each row's keys are cut into parts, by their count alone, so no row's result depends on the
// others or on the threads. A task owns a run of parts, and leaves partial results, which a second launch merges.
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

static_assert(PAGE % TILE_KEYS == 0);

// (rows x heads, parts, size + 2): the sums of weighted values, then the peak score and the total weight.
struct Partials {
  Heads<float> of_queries;
  i64 most;

  i64 keys_in_part(i64 keys) const { return ceil_div(keys, most * PAGE) * PAGE; }
  i64 count(i64 keys) const { return keys ? ceil_div(keys, keys_in_part(keys)) : 0; }

  Rows<float> of(const Queries& queries, i64 query) const {
    return of_queries[(queries.span.first * queries.op.keys.cache.heads + queries.key_head) * queries.op.group + query];
  }
};

Queries queries_of(const Attention& op, i32 row, i64 key_head) {
  const Span span{.first = row, .length = 1, .position = op.batch.position(row), .table = op.batch.table(row)};
  return {op, op.window.narrowed(span, span.position), key_head};
}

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
  Quad(const Queries& queries, i64 first_query, Scratch& scratch)
      : size_(queries.op.size),
        q_(scratch.take<Floats[QUAD]>(whole_lines(size_) / LANES)),
        sums_{scratch.take(QUAD * whole_lines(size_)), whole_lines(size_)} {
    for (int place = 0; place < QUAD; ++place) {
      const float* q = queries.row(queries.op.q, lesser(first_query + place, queries.count() - 1));
      for (i64 at = 0; at < size_; at += LANES) q_[at / LANES][place] = load(q + at, size_ - at) * queries.op.scale;
    }
  }

  void start_part() {
    __builtin_memset(sums_.data, 0, QUAD * sums_.stride * sizeof(float));
    softmax_ = {};
  }

  // Of the tile's `count` keys, the first `hidden` are behind the window.
  // Each half of the work prefetches what the next will read: the tile's values, then the next tile's keys.
  void attend(const f16* keys, const f16* values, i32 hidden, i32 count, const f16* next_keys) {
    const Floats key_of_lane = from_lanes([](int lane) { return float(lane / QUAD); });
    Floats scores[TILE_VECTORS], peak = softmax_.peak;
    for (int v = 0; v < TILE_VECTORS; ++v) {
      const int key = v * KEYS_PER_VECTOR;
      const Ints seen = (key_of_lane >= float(hidden - key)) & (key_of_lane < float(count - key));
      scores[v] = softmax_.masked(score(keys + key * size_, values + key * size_), seen);
      peak = max(peak, scores[v]);
    }
    const Floats factor = softmax_.raise(across_keys(peak, [](Floats a, Floats b) { return max(a, b); }));
    for (Floats& vector : scores) vector = softmax_.weigh(vector);

    const float* weights = reinterpret_cast<const float*>(scores);
    i64 at = 0;
    for (; at + STRIP_VECTORS * LANES <= size_; at += STRIP_VECTORS * LANES)
      add_values<STRIP_VECTORS>(at, LANES, factor, weights, values, count, next_keys);
    for (; at < size_; at += LANES) add_values<1>(at, size_ - at, factor, weights, values, count, next_keys);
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
  BL_INLINE void add_values(i64 at, i64 count, Floats factor, const float* weights, const f16* values, int keys,
                            const f16* upcoming) {
    Floats sums[QUAD][VECTORS];
    for (int place = 0; place < QUAD; ++place)
      for (int v = 0; v < VECTORS; ++v) sums[place][v] = load(sums_[place] + at + v * LANES) * factor[place];
    for (int key = 0; key < keys; ++key) {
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
  RunningSoftmax softmax_;
};

// The parts from `first` up to `last` of one row and key head.
void attend_parts(const Queries& queries, const Partials& partials, i64 first, i64 last, Scratch scratch) {
  const i64 keys = queries.seen_by(0), part_keys = partials.keys_in_part(keys);
  const i64 quad_count = ceil_div<i64>(queries.count(), QUAD);
  Quad* quads = scratch.take<Quad>(quad_count);
  for (i64 q = 0; q < quad_count; ++q) new (quads + q) Quad(queries, q * QUAD, scratch);
  // An 8-bit tile is decoded once for all quads, into memory that stays in the processor's cache.
  const i64 size = queries.op.size;
  f16 *const decoded_keys = scratch.take<f16>(TILE_KEYS * size), *const decoded_values =
                                                                     scratch.take<f16>(TILE_KEYS * size);
  const auto tile = [&](AnyCache cache, f16* decoded, i64 key, i64 count) -> const f16* {
    if (!cache.is_q8) return queries.cell(cache, key);
    queries.read(Rows<f16>{decoded, size}, cache, key, count);
    return decoded;
  };
  for (i64 part = first; part < last; ++part) {
    for (i64 q = 0; q < quad_count; ++q) quads[q].start_part();
    for (i64 key = part * part_keys; key < lesser(keys, (part + 1) * part_keys); key += TILE_KEYS) {
      const i64 hidden = keys - queries.op.window.size - key;
      if (hidden >= TILE_KEYS) continue;
      const i64 count = lesser<i64>(TILE_KEYS, keys - key);
      const f16* tile_keys = tile(queries.op.keys, decoded_keys, key, count);
      const f16* values = tile(queries.op.values, decoded_values, key, count);
      const f16* next_keys = key + TILE_KEYS < keys ? queries.cell(queries.op.keys, key + TILE_KEYS) : tile_keys;
      for (i64 q = 0; q < quad_count; ++q) quads[q].attend(tile_keys, values, hidden, count, next_keys);
    }
    for (i64 query = 0; query < queries.count(); ++query)
      quads[query / QUAD].save(query % QUAD, partials.of(queries, query)[part]);
  }
}

// The keys of all rows and key heads are laid end to end. A task takes the parts that start in its even share.
void attention_split(Task task, Attention op, Partials partials) {
  const auto keys_of = [&](i32 row) { return op.window.local(op.batch.position(row)) + 1; };
  i64 total = 0, passed = 0;
  for (i32 row = 0; row < op.batch.rows; ++row) total += keys_of(row) * op.keys.cache.heads;
  for (i32 row = 0; row < op.batch.rows && passed < task.end(total); ++row) {
    const i64 keys = keys_of(row), part_keys = partials.keys_in_part(keys);
    const auto part_at = [&](i64 place) { return ceil_div(lesser(keys, greater<i64>(0, place - passed)), part_keys); };
    for (i64 key_head = 0; key_head < op.keys.cache.heads; ++key_head, passed += keys)
      if (const i64 first = part_at(task.begin(total)), last = part_at(task.end(total)); first < last)
        attend_parts(queries_of(op, row, key_head), partials, first, last, Scratch(task));
  }
}

// A task owns a run of queries.
void attention_merge(Task task, Attention op, Partials partials) {
  float* sums = Scratch(task).take(op.size);
  const i64 heads = op.keys.cache.heads * op.group, total_queries = op.batch.rows * heads;
  for (i64 index = task.begin(total_queries), end = task.end(total_queries); index < end; ++index) {
    const Queries queries = queries_of(op, index / heads, index % heads / op.group);
    const i64 query = index % op.group, count = partials.count(queries.seen_by(0));
    if (!count) return;  // all further rows are padding too
    const Rows<float> parts = partials.of(queries, query);
    float peak = parts[0][op.size], total = 0;
    for (i64 part = 1; part < count; ++part) peak = greater(peak, parts[part][op.size]);
    __builtin_memset(sums, 0, whole_lines(op.size) * sizeof(float));
    for (i64 part = 0; part < count; ++part) {
      const Floats factor = exp(splat(parts[part][op.size] - peak));
      total += factor[0] * parts[part][op.size + 1];
      for (i64 at = 0; at < op.size; at += LANES)
        store(sums + at, load(sums + at) + factor * load(parts[part] + at, op.size - at));
    }
    queries.finish(query, sums, total, peak);
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(attention_split, bitlane::attention_split)
BL_ENTRY(attention_merge, bitlane::attention_merge)
