// RMS norm. A task owns a run of rows, counted through tokens and heads.
#include "cpu/layers/norm.h"

namespace bitlane {

void rms_norm(Task task, Heads<float> out, Heads<const float> x, const float* weight, i64 tokens, i64 heads, i64 size,
              float eps) {
  for (i64 row = task.begin(tokens * heads), end = task.end(tokens * heads); row < end; ++row)
    rms_normalize(out[row / heads][row % heads], x[row / heads][row % heads], weight, size, eps);
}

}  // namespace bitlane

BL_ENTRY(rms_norm, bitlane::rms_norm)
