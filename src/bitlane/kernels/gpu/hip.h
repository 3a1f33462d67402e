// The CUDA language on AMD GPUs. It is included ahead of a kernel's source when that is built for one.
//
// hipRTC brings nearly all of it. The rest of this file lets a plain clang, with no ROCm, build the same kernels.
#pragma once

#define __grid_constant__  // parameters are always read where they lie
// HIP reads the second bound as waves for each SIMD, where CUDA means blocks for each multiprocessor.
#undef __launch_bounds__
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))

#ifndef __HIPCC_RTC__
#include "gpu/builtin_math.h"

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))

struct Extents {
  unsigned x, y, z;
};
#define BL_EXTENTS(of) (Extents{__builtin_amdgcn_##of##_x(), __builtin_amdgcn_##of##_y(), __builtin_amdgcn_##of##_z()})
#define threadIdx BL_EXTENTS(workitem_id)
#define blockIdx BL_EXTENTS(workgroup_id)
#define blockDim BL_EXTENTS(workgroup_size)
#define gridDim                                                                        \
  (Extents{BL_EXTENTS(grid_size).x / blockDim.x, BL_EXTENTS(grid_size).y / blockDim.y, \
           BL_EXTENTS(grid_size).z / blockDim.z})

__device__ __forceinline__ void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
#endif
