// The inner loop of the GEMM that all block formats share: a panel of decoded runs times a few tokens.
#pragma once

#include "cpu/mul_mat/scheme.h"

namespace bitlane {

// As many tokens as leave the Dots in registers.
template <class S>
constexpr int GEMM_WIDTH = VECTOR_REGISTERS == 32      ? 6
                           : S::DEPTH < S::GROUP_QUADS ? 3
                           : S::WIDE                   ? 5
                                                       : 4;

template <class S>
constexpr int GEMM_SLAB = SLAB_BYTES / (PANEL_TILES * SUPER_RUNS * sizeof(typename S::Run)) * SUPER_BLOCK;

// With SUPER, the records of a super-block share their scale, which is applied once.
template <class S, bool SUPER>
void multiply_panel(Floats* sums, const void* panel, const u8* records, const u8* upcoming, i64 count, bool fresh) {
  constexpr int WIDTH = GEMM_WIDTH<S>;
  const auto* runs = static_cast<const typename S::Run*>(panel);
  const auto* x = reinterpret_cast<const typename S::Record*>(records);
  for (const auto* end = x + count / RUN * WIDTH; x < end; fresh = false) {
    Floats partial[WIDTH][PANEL_TILES] = {};
    for (const auto* stop = SUPER ? x + SUPER_RUNS * WIDTH : end; x < stop; x += WIDTH, runs += PANEL_TILES) {
      prefetch<L2>(upcoming);
      upcoming += sizeof *x * WIDTH / BAND_PANELS;
      S::template multiply<!SUPER>(partial, runs, x);
    }
    BL_UNROLL for (int token = 0; token < WIDTH; ++token) {
      BL_UNROLL for (int tile = 0; tile < PANEL_TILES; ++tile) {
        Floats& sum = sums[token * PANEL_TILES + tile];
        sum = (fresh ? Floats{} : sum) + partial[token][tile] * (SUPER ? x[token - WIDTH].scale : 1);
      }
    }
  }
}

}  // namespace bitlane
