// Normalizes and rotates queries into `out` and keys into the cache, and stores values. A task owns a run of rows.
//
// Each of the three sources may have no heads, so this is also the kernel of rope and of store_cache.
#include "cpu/layers/norm.h"
#include "cpu/layers/rotary.h"

namespace bitlane {

namespace {

struct Source {
  Heads<const float> x;
  i64 heads;
  const float* norm;
};

void store_cell(f16* cell, const float* x, i64 size) {
  for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
    const Floats values = load(x + at, count);
    store(cell + at, abs(values) < LEAST_PAST_F16 ? values : splat(__builtin_nanf("")), count);
  });
}

void prepare_attention(Task task, Heads<float> out, Cache<f16> keys, Cache<f16> values, Source q, Source k, Source v,
                       Frequencies frequencies, Batch batch, i64 size, float eps) {
  Scratch scratch(task);
  Rotary rotary(frequencies, scratch);
  float* key = scratch.take(size);
  const auto prepare = [&](float* to, const float* x, const float* norm) {
    if (norm) rms_normalize(to, x, norm, size, eps);
    rotary.rotate(to, norm ? to : x, size);
  };
  for (i64 row = task.begin(batch.rows), end = task.end(batch.rows); row < end && batch.position(row) >= 0; ++row) {
    const i32 position = batch.position(row), *pages = batch.pages(batch.table(row));
    rotary.seek(position);
    for (i64 head = 0; head < q.heads; ++head) prepare(out[row][head], q.x[row][head], q.norm);
    for (i64 head = 0; head < k.heads; ++head) {
      prepare(key, k.x[row][head], k.norm);
      store_cell(keys.cell(pages, head, position, size), key, size);
    }
    for (i64 head = 0; head < v.heads; ++head)
      store_cell(values.cell(pages, head, position, size), v.x[row][head], size);
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(prepare_attention, bitlane::prepare_attention)
