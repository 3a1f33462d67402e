// Hopper's tensor cores.
//
// Four neighbouring warps multiply together, in the background, and read the right factor from shared memory once for
// all. Registers are laid out as for mma_16x8x16, which is the twin: layers/tiles.h chooses between the two.
#pragma once

#include "gpu/intrinsics/memory.h"

namespace bitlane {

#if BL_PTX == 90 && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define BL_WARPGROUPS

// Each warp's sums (16 x 64, as eight results of mma_16x8x16) += its a (16 x 16) times a matrix of f16, or its
// transpose. That has rows of 128 bytes, swizzled in blocks of eight rows that are aligned to their size.
template <bool TRANSPOSED>
BL_INLINE void warpgroup_mma(float* sums, const u32 (&a)[4], const void* matrix, int byte_offset) {
  constexpr u64 BLOCK_STRIDE = 1024 / 16, LAYOUT = u64(1) << 62 | BLOCK_STRIDE << 32 | BLOCK_STRIDE << 16;
  const u64 descriptor = LAYOUT + ((shared_address(matrix) & 0x3FFFF) / 16 + byte_offset / 16);
#define BL_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, "
      "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, "
      "%35}, %36, 1, 1, 1, %37;"
      : BL_FOUR(0), BL_FOUR(4), BL_FOUR(8), BL_FOUR(12), BL_FOUR(16), BL_FOUR(20), BL_FOUR(24), BL_FOUR(28)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int(!TRANSPOSED)));
#undef BL_FOUR
}

// Runs the products that `issue` starts on COUNT `sums`, and `meanwhile`, which must leave their registers alone.
template <int COUNT, class Issue, class Meanwhile>
BL_INLINE void run_warpgroup(float* sums, Issue issue, Meanwhile meanwhile) {
  const auto pin_sums = [&] {  // the compiler does not know that they change in the background
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
  };
  pin_sums();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  meanwhile();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_sums();
}
#endif

// After writing shared memory that a warpgroup will multiply, and before the barrier.
BL_INLINE void publish_to_warpgroups() {
#ifdef BL_WARPGROUPS
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

}  // namespace bitlane
