// The CUDA language on the host. It is included ahead of a kernel's source when that is built for gpu-sim.
#pragma once

#include "gpu/builtin_math.h"
#include "gpu/sim/fibers.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __grid_constant__
// One host thread runs one block at a time.
#define __shared__ static thread_local

#define threadIdx (bitlane::sim::bl_sim_current().thread)
#define blockIdx (bitlane::sim::bl_sim_current().block)
#define blockDim (bitlane::sim::bl_sim_current().block_size)
#define gridDim (bitlane::sim::bl_sim_current().grid_size)
#define __syncthreads bitlane::sim::bl_sim_sync_block

// Exports one instance of a kernel to the executor, whose tasks are its blocks.
#define BL_SIM_ENTRY(...)                                                                                         \
  BL_SIGNATURE(kernel, __VA_ARGS__)                                                                               \
  BL_EXPORT void bl_kernel(const bitlane::Task& task, const bitlane::u64* words) {                                \
    bitlane::sim::bl_sim_run_block(task, words,                                                                   \
                                   [](const bitlane::u64* arguments) { bitlane::call(__VA_ARGS__, arguments); }); \
  }
