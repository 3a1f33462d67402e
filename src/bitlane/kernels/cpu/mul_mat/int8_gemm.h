// The inner loop of the GEMM that all block formats share: a panel of decoded runs times a few tokens.
#pragma once

#include "cpu/mul_mat/scheme.h"

namespace bitlane {

// As many tokens as leave the Dots in registers.
template <class S>
constexpr int GEMM_WIDTH = [] {
  if (VECTOR_REGISTERS == 32) return 6;
  if (S::DEPTH < S::GROUP_QUADS) return 3;  // a group's total needs a register too
  return S::WIDE ? 5 : 4;
}();

template <class S>
constexpr int GEMM_SLAB = PANEL_BYTES / (SUPER_BLOCK / RUN * PANEL_TILES * sizeof(typename S::Run)) * SUPER_BLOCK;

// With SHARED, the scale that SHARED_RUNS records have in common is applied once.
template <class S, bool SHARED>
void multiply_panel(Floats* sums, const void* panel, const u8* records, const u8* upcoming, i64 count, bool fresh) {
  constexpr int WIDTH = GEMM_WIDTH<S>;
  const auto* runs = static_cast<const typename S::Run*>(panel);
  const auto* x = reinterpret_cast<const typename S::Record*>(records);
  for (const auto* end = x + count / RUN * WIDTH; x < end; fresh = false) {
    Floats partial[WIDTH * PANEL_TILES] = {};
    for (const auto* stop = SHARED ? x + SHARED_RUNS * WIDTH : end; x < stop; x += WIDTH, runs += PANEL_TILES) {
      prefetch<L2>(upcoming);
      upcoming += sizeof *x * WIDTH / BAND_PANELS;
      S::template multiply<!SHARED, WIDTH, PANEL_TILES>(partial, PANEL_TILES, runs, x);
    }
    BL_UNROLLED_FOR (int i = 0; i < WIDTH * PANEL_TILES; ++i)
      sums[i] = (fresh ? Floats{} : sums[i]) + partial[i] * (SHARED ? x[i / PANEL_TILES - WIDTH].scale : 1);
  }
}

}  // namespace bitlane
