// The delta rule for a few tokens, at the speed of the memory that holds the state. A task owns a run of heads.
//
// The state is used in place, row after row: a token reads it once for k S, and again, from cache, to update it.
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
  for (i64 head = task.begin(op.heads), end = task.end(op.heads); head < end; ++head) {
    const Rows<float> state = op.state[head], upcoming = op.state[lesser(head + 1, end - 1)];
    for (i64 token = 0; token < op.tokens; ++token) {
      op.normalize(k, q, token, head % op.key_heads);
      const float decay = op.decay(token, head), strength = op.strength(token, head);
      sum_columns(sums, rows, columns, upcoming[0],
                  [&](i64 row, i64 at, i64 count) BL_INLINE_LAMBDA { return k[row] * load(state[row] + at, count); });
      for (i64 at = 0; at < columns; at += LANES)
        store(change + at, strength * (load(op.v[token][head] + at, columns - at) - decay * load(sums + at)));
      sum_columns(sums, rows, columns, upcoming[rows / 2], [&](i64 row, i64 at, i64 count) BL_INLINE_LAMBDA {
        const Floats updated = decay * load(state[row] + at, count) + k[row] * load(change + at);
        store(state[row] + at, updated, count);
        return q[row] * updated;
      });
      convert_row(op.out[token][head], sums, columns);
    }
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(delta_step, bitlane::delta_step)
