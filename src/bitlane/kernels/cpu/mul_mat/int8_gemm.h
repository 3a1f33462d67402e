// The inner loop of the GEMM that all block formats share: a panel of decoded runs times a few tokens.
#pragma once

#include "cpu/mul_mat/scheme.h"

namespace bitlane {

// As many tokens as leave the Dots in registers.
template <class S>
constexpr int GEMM_WIDTH = [] {
  if (VECTOR_REGISTERS == 32) return 6;
  if (S::DEPTH < S::GROUP_QUADS) return 3;  // a group's total needs a register too
  return S::WIDE || S::FACTORED ? 5 : 4;
}();

template <class S>
constexpr int GEMM_SLAB = PANEL_BYTES / (SUPER_BLOCK / RUN * PANEL_TILES * sizeof(typename S::Run)) * SUPER_BLOCK;

// With SHARED, the scale that SHARED_RUNS records have in common is applied once. Without it, each sum takes the same
// steps as when the weights are streamed, and so has the same bits.
template <class S, bool SHARED, int TOKENS>
void multiply_panel_by(const PanelPass& pass) {
  constexpr int WIDTH = GEMM_WIDTH<S>, SUMS = TOKENS * PANEL_TILES;
  constexpr bool IN_INTEGERS = SHARED && S::FACTORED;  // the runs of a block share their float scale too
  const auto* runs = static_cast<const typename S::Run*>(pass.panel);
  const auto* x = reinterpret_cast<const typename S::Record*>(pass.records);
  const u8* upcoming = pass.upcoming;
  Floats* sums = pass.sums;
  bool fresh = pass.fresh;
  for (const auto* end = x + pass.columns / RUN * WIDTH; x < end; fresh = false) {
    Floats partial[SUMS];
    Ints totals[TOKENS][PANEL_TILES] = {};
    BL_UNROLLED_FOR (int i = 0; i < SUMS; ++i) partial[i] = SHARED || fresh ? Floats{} : sums[i];
    for (const auto* stop = SHARED ? x + SHARED_RUNS * WIDTH : end; x < stop; x += WIDTH, runs += PANEL_TILES) {
      prefetch<L2>(upcoming);
      upcoming += sizeof *x * WIDTH / BAND_PANELS;
      if constexpr (IN_INTEGERS) S::add_run(totals, runs, x);
      if constexpr (!IN_INTEGERS) S::template multiply<!SHARED, TOKENS, PANEL_TILES>(partial, PANEL_TILES, runs, x);
    }
    BL_UNROLLED_FOR (int i = 0; i < SUMS; ++i) {
      const int tile = i % PANEL_TILES;
      if constexpr (IN_INTEGERS)
        partial[i] = to_floats(totals[i / PANEL_TILES][tile]) * *runs[tile - PANEL_TILES].scale;
      const Floats scale = splat(x[i / PANEL_TILES - WIDTH].scale);
      sums[i] = SHARED ? multiply_add(partial[i], scale, fresh ? Floats{} : sums[i]) : partial[i];
    }
  }
}

// The last few tokens do not pay for a whole width.
template <class S, bool SHARED>
void multiply_panel(const PanelPass& pass) {
  constexpr int WIDTH = GEMM_WIDTH<S>;
  if (pass.tokens <= 2) return multiply_panel_by<S, SHARED, 2>(pass);
  if (pass.tokens <= 4) return multiply_panel_by<S, SHARED, lesser(4, WIDTH)>(pass);
  multiply_panel_by<S, SHARED, WIDTH>(pass);
}

}  // namespace bitlane
