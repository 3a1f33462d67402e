// The delta rule for many tokens. The columns of a state are independent, so a task owns a run of strips of them, and
// takes each through all tokens while it lies in the first-level cache.
//
// A token costs three multiply-adds for each element, which is what a chunked form costs before its extra products.
// One pass writes a token, reads its output and probes the next token's key; the decay is kept beside the strip, as a
// common factor, until it gets too small to divide by.
#include "cpu/layers/delta_rule.h"

namespace bitlane {
namespace {

constexpr int STRIP = lesser(32, 4 * LANES), STRIP_VECTORS = STRIP / LANES;
constexpr int ROWS = 4 / STRIP_VECTORS;  // at a time, so that eight sums are in flight
constexpr float LEAST_FACTOR = 0x1p-40f;
constexpr i64 TOKENS_AHEAD = 2;

using StripRow = Floats[STRIP_VECTORS];

// What the first launch works out for all strips.
struct Prepared {
  Heads<float> units;             // (key heads, tokens, 2 x key size): the normalized key, then the query
  Rows<float> decays, strengths;  // (tokens, heads)
};

// A task owns a run of tokens.
void delta_prepare(Task task, DeltaRule op, Prepared prepared) {
  for (i64 token = task.begin(op.tokens), end = task.end(op.tokens); token < end; ++token) {
    for (i64 head = 0; head < op.key_heads; ++head) op.normalize(prepared.units[head][token], token, head);
    for (i64 head = 0; head < op.heads; head += LANES) {
      store(prepared.decays[token] + head, op.decays(token, head), op.heads - head);
      store(prepared.strengths[token] + head, op.strengths(token, head), op.heads - head);
    }
  }
}

// strip += k change';  out = q strip;  probe = next_k strip
[[gnu::noinline]] void advance(StripRow* __restrict strip, i64 rows, const float* k, const float* q,
                               const float* next_k, const StripRow& change, StripRow& out, StripRow& probe) {
  Floats outs[ROWS][STRIP_VECTORS] = {}, probes[ROWS][STRIP_VECTORS] = {};
  for (i64 first = 0; first < rows; first += ROWS)
    for (int r = 0; r < ROWS; ++r) {
      const Floats key = splat(k[first + r]), query = splat(q[first + r]), next_key = splat(next_k[first + r]);
      for (int v = 0; v < STRIP_VECTORS; ++v) {
        const Floats updated = in_register(strip[first + r][v]) + key * change[v];
        strip[first + r][v] = updated;
        outs[r][v] += query * updated;
        probes[r][v] += next_key * updated;
      }
    }
  for (int v = 0; v < STRIP_VECTORS; ++v) {
    out[v] = probe[v] = Floats{};
    for (int r = 0; r < ROWS; ++r) out[v] += outs[r][v], probe[v] += probes[r][v];
  }
}

void scan_strip(const DeltaRule& op, const Prepared& prepared, i64 head, i64 first, StripRow* strip) {
  const i64 rows = op.key_size, columns = lesser<i64>(STRIP, op.value_size - first);
  const Rows<float> state = op.state[head], units = prepared.units[head % op.key_heads];
  const auto count = [&](int v) { return greater<i64>(0, columns - v * LANES); };

  StripRow change, out, probe = {};
  for (i64 row = 0; row < rows; ++row)
    for (int v = 0; v < STRIP_VECTORS; ++v) {
      strip[row][v] = load(state[row] + first + v * LANES, count(v));
      probe[v] += units[0][row] * strip[row][v];
    }

  float factor = 1;  // the state is this times the strip
  for (i64 token = 0; token < op.tokens; ++token) {
    const i64 ahead = lesser(token + TOKENS_AHEAD, op.tokens - 1), next = lesser(token + 1, op.tokens - 1);
    prefetch_row(op.v[ahead][head] + first, columns);
    prefetch_row(op.out[ahead][head] + first, columns);
    prefetch_row(units[ahead], 2 * rows);

    factor *= prepared.decays[token][head];
    for (int v = 0; v < STRIP_VECTORS; ++v)
      change[v] = load(op.v[token][head] + first + v * LANES, count(v)) - factor * probe[v];
    if (factor < LEAST_FACTOR) {
      for (i64 row = 0; row < rows; ++row)
        for (Floats& part : strip[row]) part *= factor;
      factor = 1;
    }
    for (int v = 0; v < STRIP_VECTORS; ++v) change[v] *= prepared.strengths[token][head] / factor;
    advance(strip, rows, units[token], units[token] + rows, units[next], change, out, probe);
    for (int v = 0; v < STRIP_VECTORS; ++v) store(op.out[token][head] + first + v * LANES, factor * out[v], count(v));
  }

  for (i64 row = 0; row < rows; ++row)
    for (int v = 0; v < STRIP_VECTORS; ++v) store(state[row] + first + v * LANES, factor * strip[row][v], count(v));
}

void delta_scan(Task task, DeltaRule op, Prepared prepared) {
  StripRow* strip = Scratch(task).take<StripRow>(op.key_size);
  const i64 per_head = ceil_div<i64>(op.value_size, STRIP), strips = op.heads * per_head;
  for (i64 index = task.begin(strips), end = task.end(strips); index < end; ++index)
    scan_strip(op, prepared, index / per_head, index % per_head * STRIP, strip);
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(delta_prepare, bitlane::delta_prepare)
BL_ENTRY(delta_scan, bitlane::delta_scan)
