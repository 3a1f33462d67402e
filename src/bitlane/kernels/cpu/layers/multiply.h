// The register-blocked product that attention and the delta rule are made of. Elements of the left side are broadcast,
// so it may have any layout; the right side and the result are panels, whose rows are a few vectors.
#pragma once

#include "cpu/layers/views.h"

namespace bitlane {

constexpr int BLOCK_ROWS = VECTOR_REGISTERS / 4;

// c[row] = c[row] * factor + the sum over i of a[row * row_stride + i * stride] * b[i], for whole blocks of rows.
// With no factor, c is only written.
template <int VECTORS>
[[gnu::noinline]] void multiply(Floats (*c)[VECTORS], const Floats* factor, const float* a, i64 row_stride, i64 stride,
                                const Floats (*b)[VECTORS], i64 rows, i64 depth) {
  for (i64 first = 0; first < rows; first += BLOCK_ROWS, c += BLOCK_ROWS, a += BLOCK_ROWS * row_stride) {
    Floats sums[BLOCK_ROWS][VECTORS];
    for (int row = 0; row < BLOCK_ROWS; ++row)
      for (int v = 0; v < VECTORS; ++v) sums[row][v] = factor ? c[row][v] * factor[v] : Floats{};
    for (i64 i = 0; i < depth; ++i) {
      Floats panel[VECTORS];
      for (int v = 0; v < VECTORS; ++v) panel[v] = in_register(b[i][v]);
      for (int row = 0; row < BLOCK_ROWS; ++row)
        for (int v = 0; v < VECTORS; ++v) sums[row][v] += a[row * row_stride + i * stride] * panel[v];
    }
    for (int row = 0; row < BLOCK_ROWS; ++row)
      for (int v = 0; v < VECTORS; ++v) c[row][v] = sums[row][v];
  }
}

}  // namespace bitlane
