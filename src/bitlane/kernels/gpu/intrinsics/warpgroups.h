// Hopper's tensor cores.
//
// Four neighbouring warps multiply together, in the background, and read the right factor from shared memory once for
// all. Registers are laid out as for mma_16x8x16, which is the twin: layers/tiles.h chooses between the two.
#pragma once

#include "gpu/intrinsics/memory.h"

namespace bitlane {

#if BL_PTX == 90 && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define BL_WARPGROUPS

// Each warp's sums (16 x WIDTH, as results of mma_16x8x16) += its a (16 x 16) times a matrix of f16, or its transpose.
// That has rows of 128 bytes, swizzled in blocks of eight rows that are aligned to their size.
template <bool TRANSPOSED, int WIDTH = 64>
BL_INLINE void warpgroup_mma(float* sums, const u32 (&a)[4], const void* matrix, int byte_offset) {
  constexpr u64 BLOCK_STRIDE = 1024 / 16, LAYOUT = u64(1) << 62 | BLOCK_STRIDE << 32 | BLOCK_STRIDE << 16;
  const u64 descriptor = LAYOUT + ((shared_address(matrix) & 0x3FFFF) / 16 + byte_offset / 16);
#define BL_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BL_SUMS_16(i) BL_SUMS_4(i), BL_SUMS_4(i + 4), BL_SUMS_4(i + 8), BL_SUMS_4(i + 12)
#define BL_TEN(tens)                                                                                                  \
  ", %" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7, %" #tens \
  "8, %" #tens "9"
#define BL_WGMMA(width, more_sums, factors, ...)                                                                      \
  if constexpr (WIDTH == width)                                                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7" more_sums \
               "}, " factors ";"                                                                                      \
               : __VA_ARGS__                                                                                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int(!TRANSPOSED)))
  BL_WGMMA(16, "", "{%8, %9, %10, %11}, %12, 1, 1, 1, %13", BL_SUMS_4(0), BL_SUMS_4(4));
  BL_WGMMA(32, ", %8, %9, %10, %11, %12, %13, %14, %15", "{%16, %17, %18, %19}, %20, 1, 1, 1, %21", BL_SUMS_16(0));
  BL_WGMMA(64, ", %8, %9" BL_TEN(1) BL_TEN(2) ", %30, %31", "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", BL_SUMS_16(0),
           BL_SUMS_16(16));
  BL_WGMMA(96, ", %8, %9" BL_TEN(1) BL_TEN(2) BL_TEN(3) ", %40, %41, %42, %43, %44, %45, %46, %47",
           "{%48, %49, %50, %51}, %52, 1, 1, 1, %53", BL_SUMS_16(0), BL_SUMS_16(16), BL_SUMS_16(32));
  BL_WGMMA(128, ", %8, %9" BL_TEN(1) BL_TEN(2) BL_TEN(3) BL_TEN(4) BL_TEN(5) ", %60, %61, %62, %63",
           "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", BL_SUMS_16(0), BL_SUMS_16(16), BL_SUMS_16(32), BL_SUMS_16(48));
  BL_WGMMA(256,
           ", %8, %9" BL_TEN(1) BL_TEN(2) BL_TEN(3) BL_TEN(4) BL_TEN(5) BL_TEN(6) BL_TEN(7) BL_TEN(8) BL_TEN(9)
               BL_TEN(10) BL_TEN(11) ", %120, %121, %122, %123, %124, %125, %126, %127",
           "{%128, %129, %130, %131}, %132, 1, 1, 1, %133", BL_SUMS_16(0), BL_SUMS_16(16), BL_SUMS_16(32),
           BL_SUMS_16(48), BL_SUMS_16(64), BL_SUMS_16(80), BL_SUMS_16(96), BL_SUMS_16(112));
#undef BL_WGMMA
#undef BL_TEN
#undef BL_SUMS_16
#undef BL_SUMS_4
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
