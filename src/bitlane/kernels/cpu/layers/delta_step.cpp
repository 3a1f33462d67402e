// The delta rule for decoding, at the speed of the memory that holds the states. A task owns a run of the spans' heads.
//
// A state is used where it lies, row after row: a token reads it once for k S, and again, from cache, to update it.
#include "cpu/layers/delta_rule.h"

namespace bitlane {
namespace {

constexpr int ROWS = 4;  // that share a load and a store of the sums

// Calls visit(row, column, count) for each vector of the state, and adds what it returns to the sums of the columns.
// Meanwhile it prefetches half as many rows of `upcoming`.
template <class Visit>
BL_INLINE void sum_columns(float* sums, i64 rows, i64 columns, const float* upcoming, Visit visit) {
  __builtin_memset(sums, 0, whole_lines(columns) * sizeof(float));
  for (i64 first = 0; first < rows; first += ROWS)
    for_each_vector(columns, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      for (int line = 0; line < LANES * ROWS / 2; line += LINE_FLOATS)
        __builtin_prefetch(upcoming + (first * columns + at * ROWS) / 2 + line, 0, 2);
      Floats sum = load(sums + at);
      for (int row = 0; row < ROWS; ++row) sum += visit(first + row, at, count);
      store(sums + at, sum);
    });
}

void delta_step(Task task, DeltaRule op) {
  const i64 rows = op.key_size, columns = op.value_size;
  Scratch scratch(task);
  float *k = scratch.take(rows), *q = scratch.take(rows), *sums = scratch.take(columns),
        *change = scratch.take(columns);
  i64 spans = 0;
  while (spans < op.batch.spans && op.batch.span(spans).length) ++spans;
  const auto source_of = [&](i64 index) { return op.state(op.batch.span(index / op.heads).source, index % op.heads); };
  for (i64 index = task.begin(spans * op.heads), end = task.end(spans * op.heads); index < end; ++index) {
    const Span span = op.batch.span(index / op.heads);
    const i64 head = index % op.heads;
    const Rows<float> after = op.state(span.target, head), upcoming = source_of(lesser(index + 1, end - 1));
    Rows<float> before = source_of(index);
    for (i64 token = span.first; token < span.first + span.length; ++token, before = after) {
      op.normalize(k, q, token, head % op.key_heads);
      const float decay = op.decay(token, head), strength = op.strength(token, head);
      sum_columns(sums, rows, columns, upcoming[0],
                  [&](i64 row, i64 at, i64 count) BL_INLINE_LAMBDA { return k[row] * load(before[row] + at, count); });
      for (i64 at = 0; at < columns; at += LANES)
        store(change + at, strength * (load(op.v[token][head] + at, columns - at) - decay * load(sums + at)));
      sum_columns(sums, rows, columns, upcoming[rows / 2], [&](i64 row, i64 at, i64 count) BL_INLINE_LAMBDA {
        const Floats updated = decay * load(before[row] + at, count) + k[row] * load(change + at);
        store(after[row] + at, updated, count);
        return q[row] * updated;
      });
      convert_row(op.out[token][head], sums, columns);
      if (const i32 slot = op.batch.checkpoint(token))
        convert_row(op.state(slot, head).data, after.data, rows * columns);
    }
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(delta_step, bitlane::delta_step)
