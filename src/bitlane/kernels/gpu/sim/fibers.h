// What a GPU gives a kernel, on the host: a block of threads as fibers, with barriers and shared memory.
#pragma once

#include "common/entry.h"

namespace bitlane::sim {

constexpr int WARP = 32, EXCHANGE_BYTES = 64;

struct Dim3 {
  unsigned x, y, z;
};

// The first words of a launch; the kernel's arguments follow.
struct Geometry {
  i64 grid[3], block[3], shared_bytes;
};

// The thread that is running.
struct Current {
  Dim3 thread, block, block_size, grid_size;
  int lane;
  void* dynamic_shared;
};

struct Offers {
  alignas(16) u8 of_lane[WARP][EXCHANGE_BYTES];
};

BL_EXPORT Current& bl_sim_current();
BL_EXPORT void bl_sim_run_block(const Task& task, const u64* words, void (*thread)(const u64* arguments));
BL_EXPORT void bl_sim_sync_block();
// Waits until every live lane of the warp has offered its bytes. The result lasts until the lane's next exchange.
BL_EXPORT const Offers& bl_sim_exchange(const void* offer, int bytes);
// Memory that lands only at the wait, as an asynchronous copy's may, so that a missing wait fails.
BL_EXPORT void bl_sim_copy_later(void* to, const void* from, int bytes, int zero_fill);
BL_EXPORT void bl_sim_commit_copies();
BL_EXPORT void bl_sim_wait_for_copies(int groups_left);

}  // namespace bitlane::sim
