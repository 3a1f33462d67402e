// rms_norm and layer_norm. A task owns a run of rows, counted through tokens and heads.
#include "cpu/layers/norm.h"

namespace bitlane {

void rms_norm(Task task, Heads<float> out, Heads<const float> x, Rows<const float> weight, Heads<const float> residual,
              const float* factor, i64 tokens, i64 heads, i64 size, float eps) {
  for (i64 row = task.begin(tokens * heads), end = task.end(tokens * heads); row < end; ++row) {
    const i64 token = row / heads, head = row % heads;
    float* result = out[token][head];
    rms_normalize(result, x[token][head], weight[head], size, eps);
    if (!residual) continue;
    const float last = factor ? *factor : 1;
    for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      store(result + at, (load(result + at, count) + load(residual[token][head] + at, count)) * last, count);
    });
  }
}

void layer_norm(Task task, Rows<float> out, Rows<const float> x, const float* weight, const float* bias, i64 rows,
                i64 size, float eps) {
  for (i64 row = task.begin(rows), end = task.end(rows); row < end; ++row) {
    Floats sums = {};
    for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA { sums += load(x[row] + at, count); });
    const float mean = sum_of(sums) / size;
    for_each_vector(size, [&](i64 at, i64 count)
                              BL_INLINE_LAMBDA { store(out[row] + at, load(x[row] + at, count) - mean, count); });
    rms_normalize(out[row], out[row], weight, size, eps);
    for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      store(out[row] + at, load(out[row] + at, count) + load(bias + at, count), count);
    });
  }
}

}  // namespace bitlane

BL_ENTRY(rms_norm, bitlane::rms_norm)
BL_ENTRY(layer_norm, bitlane::layer_norm)
