// The delta rule for many tokens, a chunk at a time, so that nearly all its work is two matrix products.
//
// With S the state before a chunk, and D(t, s) the decay after token s up to token t, the chunk's tokens give
//
//   change_t = strength_t (v_t - D(t, start) k_t S - the sum over s < t of D(t, s) (k_t . k_s) change_s)
//   out_t    = D(t, start) q_t S + the sum over s <= t of D(t, s) (q_t . k_s) change_s
//   S        = D(last, start) S + the sum over s of k_s D(last, s) change_s'
//
// The columns of a state are independent, so a task owns a run of strips of them, counted through the heads.
#include "cpu/layers/delta_rule.h"
#include "cpu/layers/multiply.h"

namespace bitlane {
namespace {

constexpr int CHUNK = 16;
constexpr int STRIP_VECTORS = 2, STRIP = STRIP_VECTORS * LANES;
constexpr float LEAST_DECAY = 0x1p-60f;  // less counts as zero, so that no product is subnormal, which is slow

using StripRow = Floats[STRIP_VECTORS];

// A chunk of one key head: its normalized keys and then its queries, each followed by its products with the keys.
struct Units {
  Rows<float> rows;
  i64 size;

  float* key(int token) const { return rows[token]; }
  float* query(int token) const { return rows[CHUNK + token]; }
  float* products(float* unit) const { return unit + size; }
};

// What the first launch works out for all strips.
struct Prepared {
  Heads<float> units;             // (key heads x chunks, 2 x CHUNK, key size + CHUNK)
  Rows<float> decays, strengths;  // (tokens, heads)

  Units of(const DeltaRule& op, i64 key_head, i64 first_token) const {
    return {units[key_head * ceil_div<i64>(op.tokens, CHUNK) + first_token / CHUNK], op.key_size};
  }
};

void multiply_by_keys(const Units& units, float* unit, int keys) {
  for (int first = 0; first < keys; first += LANES) {
    Floats products[LANES] = {};
    for_each_vector(units.size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      const Floats part = load(unit + at, count);
      for (int lane = 0; lane < LANES; ++lane) products[lane] += part * load(units.key(first + lane) + at, count);
    });
    store(units.products(unit) + first, sums_of(products));
  }
}

// A task owns a run of chunks, counted through the key heads. The last token is repeated to fill its chunk.
void delta_prepare(Task task, DeltaRule op, Prepared prepared) {
  const i64 total = ceil_div<i64>(op.tokens, CHUNK) * op.key_heads;
  for (i64 index = task.begin(total), end = task.end(total); index < end; ++index) {
    const i64 key_head = index % op.key_heads, first = index / op.key_heads * CHUNK;
    const Units units = prepared.of(op, key_head, first);
    for (int t = 0; t < CHUNK; ++t)
      op.normalize(units.key(t), units.query(t), lesser(first + t, op.tokens - 1), key_head);
    for (int t = 0; t < CHUNK; ++t) {
      multiply_by_keys(units, units.key(t), t);
      multiply_by_keys(units, units.query(t), t + 1);
    }
  }
  for (i64 token = task.begin(op.tokens), end = task.end(op.tokens); token < end; ++token)
    for (i64 head = 0; head < op.heads; head += LANES) {
      store(prepared.decays[token] + head, op.decays(token, head), op.heads - head);
      store(prepared.strengths[token] + head, op.strengths(token, head), op.heads - head);
    }
}

// One chunk of one value head.
class Chunk {
 public:
  Chunk(const DeltaRule& op, const Prepared& prepared, i64 head, i64 first_token)
      : op_(op),
        units_(prepared.of(op, head % op.key_heads, first_token)),
        head_(head),
        first_token_(first_token),
        tokens_(lesser<i64>(CHUNK, op.tokens - first_token)) {
    const auto decayed = [](auto factor, float decay) { return factor * decay < LEAST_DECAY ? 0 : factor * decay; };
    for (int t = 0; t < tokens_; ++t) {
      const float decay = prepared.decays[first_token + t][head];
      strengths_[t] = prepared.strengths[first_token + t][head];
      from_start_[t] = decayed(t ? from_start_[t - 1] : 1, decay);
      for (int s = 0; s <= t; s += LANES) {
        const Floats token = from_lanes([](int lane) { return float(lane); }) + float(s);
        const Floats factors = token == float(t) ? splat(1) : decayed(load(to_last_ + s), decay);
        store(to_last_ + s, factors);
        store(key_weights_[t] + s, factors * load(units_.products(units_.key(t)) + s));
        store(query_weights_[t] + s, factors * load(units_.products(units_.query(t)) + s));
      }
    }
  }

  void advance(StripRow* strip, i64 first_column) const {
    const i64 columns = lesser<i64>(STRIP, op_.value_size - first_column);
    for (int t = 0; t < tokens_; ++t) {
      prefetch_row(op_.v[first_token_ + t][head_] + first_column, columns);
      prefetch_row(op_.out[first_token_ + t][head_] + first_column, columns);
    }
    StripRow reads[2 * CHUNK], changes[CHUNK];
    multiply(reads, nullptr, units_.key(0), units_.rows.stride, 1, strip, 2 * CHUNK, op_.key_size);

    for (int t = 0; t < tokens_; ++t) {
      StripRow known, out;
      for (int v = 0; v < STRIP_VECTORS; ++v)
        known[v] = from_start_[t] * reads[t][v], out[v] = from_start_[t] * reads[CHUNK + t][v];
      for (int s = 0; s < t; ++s)
        for (int v = 0; v < STRIP_VECTORS; ++v)
          known[v] += key_weights_[t][s] * changes[s][v], out[v] += query_weights_[t][s] * changes[s][v];
      for (int v = 0; v < STRIP_VECTORS; ++v) {
        const i64 at = first_column + v * LANES, count = greater<i64>(0, op_.value_size - at);
        changes[t][v] = strengths_[t] * (load(op_.v[first_token_ + t][head_] + at, count) - known[v]);
        store(op_.out[first_token_ + t][head_] + at, out[v] + query_weights_[t][t] * changes[t][v], count);
      }
    }

    for (int t = 0; t < tokens_; ++t)
      for (Floats& change : changes[t]) change *= to_last_[t];
    StripRow kept;
    for (Floats& factor : kept) factor = splat(from_start_[tokens_ - 1]);
    multiply(strip, kept, units_.key(0), 1, units_.rows.stride, changes, op_.key_size, tokens_);
  }

 private:
  const DeltaRule& op_;
  Units units_;
  i64 head_, first_token_, tokens_;
  float strengths_[CHUNK], from_start_[CHUNK], to_last_[CHUNK] = {};
  float key_weights_[CHUNK][CHUNK], query_weights_[CHUNK][CHUNK];  // D(t, s) times the product with key s
};

// The strips from `first` up to `last` of one head, which lie one after another in `strips` meanwhile.
void scan(const DeltaRule& op, const Prepared& prepared, i64 head, i64 first, i64 last, StripRow* strips) {
  const auto strip = [&](i64 index) { return strips + (index - first) * whole_lines(op.key_size); };
  const auto for_each_part = [&](auto visit) {
    for (i64 row = 0; row < op.key_size; ++row)
      for (i64 at = first * STRIP; at < last * STRIP; at += LANES)
        visit(strip(at / STRIP)[row][at % STRIP / LANES], op.state[head][row] + at,
              greater<i64>(0, op.value_size - at));
  };
  for_each_part([](Floats& part, const float* state, i64 count) { part = load(state, count); });
  for (i64 token = 0; token < op.tokens; token += CHUNK) {
    const Chunk chunk(op, prepared, head, token);
    for (i64 index = first; index < last; ++index) chunk.advance(strip(index), index * STRIP);
  }
  for_each_part([](Floats part, float* state, i64 count) { store(state, part, count); });
}

void delta_scan(Task task, DeltaRule op, Prepared prepared) {
  const i64 per_head = ceil_div<i64>(op.value_size, STRIP), total = op.heads * per_head;
  for (i64 index = task.begin(total), end = task.end(total); index < end;) {
    const i64 first = index % per_head, last = lesser(per_head, first + end - index);
    scan(op, prepared, index / per_head, first, last, static_cast<StripRow*>(task.scratch));
    index += last - first;
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(delta_prepare, bitlane::delta_prepare)
BL_ENTRY(delta_scan, bitlane::delta_scan)
