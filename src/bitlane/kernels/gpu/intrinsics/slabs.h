// Products of factors in registers with a slab in shared memory: by mma_16x8x16, or on Hopper in the background, where
// four neighbouring warps go together and read the slab once.
#pragma once

#include "gpu/intrinsics/tensor_cores.h"
#include "gpu/intrinsics/warpgroups.h"

namespace bitlane {

constexpr int SLAB_WIDTH = 64, SLAB_PIECES = 8, SLAB_ALIGNMENT = 1024;

// Rows of f16 in shared memory, in pieces of 16 bytes.
template <int ROWS>
struct Slab {
  static_assert(ROWS % 16 == 0);
  Pack<u32, 4> pieces[ROWS * SLAB_PIECES];
};

// A row's pieces are permuted by its number, which spreads a column over the banks.
BL_INLINE u32 place_in_slab(u32 row, u32 piece) { return row * SLAB_PIECES + (piece ^ row % 8); }

#ifdef BL_WARPGROUPS
constexpr int widest_instruction(int rows) {
  constexpr int WIDTHS[] = {256, 128, 96, 64, 32};
  for (const int width : WIDTHS)
    if (width <= rows) return width;
  return 16;
}

// The widest instructions that cover COUNT rows of a slab.
template <int COUNT>
BL_INLINE void warpgroup_mmas(float* sums, const u32 (&left)[4], const void* slab, int byte_offset) {
  constexpr int FIRST = widest_instruction(COUNT);
  warpgroup_mma<true, FIRST>(sums, left, slab, byte_offset);
  if constexpr (COUNT > FIRST)
    warpgroup_mmas<COUNT - FIRST>(sums + FIRST / 2, left, slab, byte_offset + FIRST * SLAB_WIDTH * sizeof(f16));
}
#endif

// A warp's COUNT sums of 16 x ROWS. Unless they are worked out in the BACKGROUND, it needs no neighbours.
template <int COUNT, int ROWS, bool BACKGROUND>
struct SlabSums {
  float sums[COUNT][ROWS / 2] = {};

  // Each += its left (16 x 16 * DEEP, as factors of mma_16x8x16) times the transpose of the slab from `column` on.
  template <int DEEP>
  BL_INLINE void start(u32 (&left)[DEEP][COUNT][4], const Slab<ROWS>& slab, int column) {
#ifdef BL_WARPGROUPS
    if constexpr (BACKGROUND) {
#pragma unroll
      for (int i = 0; i < 4 * COUNT * DEEP; ++i)
        asm volatile("" : "+r"(left[i / 4 / COUNT][i / 4 % COUNT][i % 4])::"memory");
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int i = 0; i < DEEP * COUNT; ++i)
        warpgroup_mmas<ROWS>(sums[i % COUNT], left[i / COUNT][i % COUNT], &slab,
                             (column + i / COUNT * 16) * sizeof(f16));
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      return;
    }
#endif
#pragma unroll
    for (int at = 0; at < DEEP; at += 2) {
      const auto* first = &slab.pieces[place_in_slab(lane_index() % 8, column / 8 + 2 * at + lane_index() / 8)];
#pragma unroll
      for (int row = 0; row < ROWS; row += 8) {
        u32 right[4];
        load_pieces(right, first + row * SLAB_PIECES);
#pragma unroll
        for (int i = 0; i < 2 * COUNT; ++i)
          mma_16x8x16(reinterpret_cast<float (&)[4]>(sums[i % COUNT][row / 2]), left[at + i / COUNT][i % COUNT],
                      {right[i / COUNT * 2], right[i / COUNT * 2 + 1]});
      }
    }
  }

  // For all that were started but the newest LEFT.
  template <int LEFT>
  BL_INLINE void wait() {
#ifdef BL_WARPGROUPS
    if constexpr (BACKGROUND) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
#endif
  }

  // Before the first product and after the last wait, as the compiler does not know that sums change in the background.
  BL_INLINE void hold() {
#ifdef BL_WARPGROUPS
#pragma unroll
    for (int i = 0; i < BACKGROUND * COUNT * ROWS / 2; ++i)
      asm volatile("" : "+f"(sums[i % COUNT][i / COUNT])::"memory");
#endif
  }
};

}  // namespace bitlane
