// Normalizes and rotates queries into `out` and keys into the cache, and stores values. A task owns a run of rows.
//
// Each of the three sources may have no heads, so this is also the kernel of rope and of store_cache.
#include "cpu/layers/cache.h"
#include "cpu/layers/norm.h"
#include "cpu/layers/rotary.h"

namespace bitlane {

namespace {

struct Source {
  Heads<const float> x;
  i64 heads;
  const float *bias, *norm;
};

struct Temperature {
  float growth;
  i64 period;
};

void prepare_attention(Task task, Heads<float> out, AnyCache keys, AnyCache values, Source q, Source k, Source v,
                       Frequencies frequencies, Temperature temperature, Batch batch, i64 size, float eps) {
  Scratch scratch(task);
  Rotary rotary(frequencies, scratch);
  float* staged = scratch.take(size);
  // Returns where the head now lies, which is where it was if there is nothing to do.
  const auto normalized = [&](const Source& source, i64 row, i64 head) {
    const float* x = source.x[row][head];
    if (source.bias) {
      for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
        store(staged + at, load(x + at, count) + load(source.bias + head * size + at, count));
      });
      x = staged;
    }
    if (source.norm) rms_normalize(staged, x, source.norm, size, eps);
    return source.norm ? staged : x;
  };
  for (i64 row = task.begin(batch.rows), end = task.end(batch.rows); row < end && batch.position(row) >= 0; ++row) {
    const i32 position = batch.position(row), *pages = batch.pages(batch.table(row));
    const float sharpening =
        temperature.growth ? 1 + temperature.growth * __builtin_log1pf(position / temperature.period) : 1;
    rotary.seek(position);
    for (i64 head = 0; head < q.heads; ++head) {
      rotary.rotate(out[row][head], normalized(q, row, head), size);
      for (i64 at = 0; at < size && sharpening != 1; ++at) out[row][head][at] *= sharpening;
    }
    for (i64 head = 0; head < k.heads; ++head) {
      rotary.rotate(staged, normalized(k, row, head), size);
      keys.write(pages, head, position, staged, size);
    }
    for (i64 head = 0; head < v.heads; ++head) values.write(pages, head, position, normalized(v, row, head), size);
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(prepare_attention, bitlane::prepare_attention)
