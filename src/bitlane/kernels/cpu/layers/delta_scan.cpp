// The delta rule for prompts, a chunk at a time, so that nearly all its work is two matrix products.
//
// With S the state before a chunk, and D(t, s) the decay after token s up to token t, the chunk's tokens give
//
//   change_t = strength_t (v_t - D(t, start) k_t S - the sum over s < t of D(t, s) (k_t . k_s) change_s)
//   out_t    = D(t, start) q_t S + the sum over s <= t of D(t, s) (q_t . k_s) change_s
//   S        = D(last, start) S + the sum over s of k_s D(last, s) change_s'
//
// The columns of a state are independent, so a task owns a run of strips of them, counted through the value heads of
// one key head after another. It keeps a key head's strips in its scratch memory while it takes them through a
// span.
#include "cpu/layers/delta_rule.h"
#include "cpu/layers/multiply.h"

namespace bitlane {
namespace {

constexpr int CHUNK = 16;
static_assert(PAGE % CHUNK == 0, "a checkpoint must end a chunk");
constexpr int STRIP_VECTORS = 2, STRIP = STRIP_VECTORS * LANES;
constexpr float LEAST_DECAY = 0x1p-60f;  // less counts as zero, so that no product is subnormal, which is slow

using StripRow = Floats[STRIP_VECTORS];

// A chunk of one key head: the normalized keys and then the queries, and the products of each with the keys.
struct Units {
  Rows<float> rows;
  i64 first_token = 0, tokens = 0;
  float products[2 * CHUNK][CHUNK] = {};

  // The last token is repeated to fill the chunk.
  void prepare(const DeltaRule& op, i64 key_head, i64 first, i64 end) {
    first_token = first, tokens = lesser<i64>(CHUNK, end - first);
    for (int t = 0; t < CHUNK; ++t) op.normalize(rows[t], rows[CHUNK + t], lesser(first + t, end - 1), key_head);
    for (int t = 0; t < tokens; ++t) {
      multiply_by_keys(t, t, op.key_size);
      multiply_by_keys(CHUNK + t, t + 1, op.key_size);
    }
  }

  void multiply_by_keys(int row, int keys, i64 size) {
    for (int first = 0; first < keys; first += LANES) {
      Floats sums[LANES] = {};
      for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
        const Floats part = load(rows[row] + at, count);
        for (int lane = 0; lane < LANES; ++lane) sums[lane] += part * load(rows[first + lane] + at, count);
      });
      store(products[row] + first, sums_of(sums));
    }
  }
};

// One chunk of one value head.
class Chunk {
 public:
  Chunk(const DeltaRule& op, const Units& units, i64 head)
      : op_(op), units_(units.rows), head_(head), first_token_(units.first_token), tokens_(units.tokens) {
    const auto decayed = [](auto factor, float decay) { return factor * decay < LEAST_DECAY ? 0 : factor * decay; };
    for (int t = 0; t < tokens_; ++t) {
      const float decay = op.decay(first_token_ + t, head);
      strengths_[t] = op.strength(first_token_ + t, head);
      from_start_[t] = decayed(t ? from_start_[t - 1] : 1, decay);
      for (int s = 0; s <= t; s += LANES) {
        const Floats token = from_lanes([](int lane) { return float(lane); }) + float(s);
        const Floats factors = token == float(t) ? splat(1) : decayed(load(to_last_ + s), decay);
        store(to_last_ + s, factors);
        store(key_weights_[t] + s, factors * load(units.products[t] + s));
        store(query_weights_[t] + s, factors * load(units.products[CHUNK + t] + s));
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
    multiply(reads, nullptr, units_.data, units_.stride, 1, strip, 2 * CHUNK, op_.key_size);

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
    multiply(strip, kept, units_.data, 1, units_.stride, changes, op_.key_size, tokens_);
  }

 private:
  const DeltaRule& op_;
  Rows<float> units_;
  i64 head_, first_token_, tokens_;
  float strengths_[CHUNK], from_start_[CHUNK], to_last_[CHUNK] = {};
  float key_weights_[CHUNK][CHUNK], query_weights_[CHUNK][CHUNK];  // D(t, s) times the product with key s
};

// The strips from `first` up to `last` of one key head.
void scan(const DeltaRule& op, Span span, i64 key_head, i64 first, i64 last, Scratch scratch) {
  const i64 per_head = ceil_div<i64>(op.value_size, STRIP), rows = whole_lines(op.key_size);
  const i64 pitch = rows | LINE_FLOATS;  // an odd number of lines, so that units use every cache set
  Units units{{scratch.take(2 * CHUNK * pitch), pitch}};
  StripRow* strips = scratch.take<StripRow>((last - first) * rows);
  const auto head_of = [&](i64 index) { return key_head + index / per_head * op.key_heads; };
  const auto for_each_part = [&](i64 slot, auto visit) {
    for (i64 index = first; index < last; ++index) {
      const Rows<float> state = op.state(slot, head_of(index));
      const i64 column = index % per_head * STRIP;
      for (i64 row = 0; row < op.key_size; ++row)
        for (i64 v = 0, at = column; v < STRIP_VECTORS; ++v, at += LANES)
          visit(strips[(index - first) * rows + row][v], state[row] + at, greater<i64>(0, op.value_size - at));
    }
  };
  const auto save = [&](i64 slot) {
    for_each_part(slot, [](Floats part, float* state, i64 count) { store(state, part, count); });
  };

  for_each_part(span.source, [](Floats& part, const float* state, i64 count) { part = load(state, count); });
  for (i64 token = span.first, end = span.first + span.length; token < end; token += CHUNK) {
    units.prepare(op, key_head, token, end);
    for (i64 index = first; index < last;) {
      const Chunk chunk(op, units, head_of(index));
      do {
        // Each strip prefetches its share of the next chunk's keys and queries.
        for (i64 t = token + CHUNK + index - first; t < lesser(token + 2 * CHUNK, end); t += last - first) {
          prefetch_row(op.k[t][key_head], op.key_size);
          prefetch_row(op.q[t][key_head], op.key_size);
        }
        chunk.advance(strips + (index - first) * rows, index % per_head * STRIP);
      } while (++index < last && index % per_head);
    }
    if (const i32 slot = op.batch.checkpoint(token + units.tokens - 1)) save(slot);
  }
  save(span.target);
}

void delta_scan(Task task, DeltaRule op) {
  const i64 per_key_head = op.heads / op.key_heads * ceil_div<i64>(op.value_size, STRIP);
  for (i64 index = task.begin(op.key_heads * per_key_head), end = task.end(op.key_heads * per_key_head); index < end;) {
    const i64 first = index % per_key_head, last = lesser(per_key_head, first + end - index);
    for (int at = 0; at < op.batch.spans && op.batch.span(at).length; ++at)
      scan(op, op.batch.span(at), index / per_key_head, first, last, Scratch(task));
    index += last - first;
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(delta_scan, bitlane::delta_scan)
