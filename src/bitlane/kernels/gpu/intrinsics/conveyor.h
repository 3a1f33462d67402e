// Brings a run of stages from global to shared memory, AHEAD of their use, for all the warps of a block.
//
// From sm_90 on, one thread gives each stage to the copy engine, and warps never wait for each other. Elsewhere every
// thread copies a share, within its own groups of copies, and all meet at each stage.
#pragma once

#include "gpu/intrinsics/memory.h"

namespace bitlane {

// It lies in shared memory. Callers close a group of copies with each ask(), and wait for all but AHEAD - 1 before
// await().
template <class Stage, int AHEAD, int WARPS>
struct Conveyor {
  static constexpr u32 PLACES = AHEAD + 2;  // the stage before the newest may still be in use
  static_assert(sizeof(Stage) % 16 == 0);
  Stage places[PLACES];
  u64 filled[PLACES], emptied[PLACES];

#if BL_PTX >= 90
  // A barrier must follow.
  BL_INLINE void open() {
    if (threadIdx.x >= PLACES) return;
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(&filled[threadIdx.x])) : "memory");
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&emptied[threadIdx.x])), "n"(WARPS)
                 : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // The warps take turns to ask.
  BL_INLINE void ask(const Stage* stages, u32 stage, bool exists, int warp) {
    if (!exists || stage % WARPS != warp) return;
    wait(emptied[stage % PLACES], stage / PLACES + 1);
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, ~0;"
        "@p mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
        "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0]; }" ::"r"(
            shared_address(&filled[stage % PLACES])),
        "r"(shared_address(&places[stage % PLACES])), "l"(stages + stage), "n"(sizeof(Stage))
        : "memory");
  }

  BL_INLINE void await(u32 stage) { wait(filled[stage % PLACES], stage / PLACES); }

  // Each warp says when it is done with a stage, and before it asks for the one that will take its place.
  BL_INLINE void release(u32 stage) {
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
                     shared_address(&emptied[stage % PLACES]))
                 : "memory");
  }

  // For the end of a barrier's round. That of round -1 has always passed.
  static BL_INLINE void wait(u64& barrier, u32 round) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(&barrier)),
                 "r"(round % 2)
                 : "memory");
  }
#else
  BL_INLINE void open() {}

  BL_INLINE void ask(const Stage* stages, u32 stage, bool exists, int) {
    const u8* from = reinterpret_cast<const u8*>(stages + stage) + 16 * threadIdx.x;
    u8* to = reinterpret_cast<u8*>(&places[stage % PLACES]) + 16 * threadIdx.x;
#pragma unroll
    for (u32 byte = 0; byte < sizeof(Stage); byte += 16 * WARPS * WARP)
      copy_async_if(exists & (byte + 16 * threadIdx.x < sizeof(Stage)), to + byte, from + byte);
  }

  BL_INLINE void await(u32) { __syncthreads(); }
  BL_INLINE void release(u32) {}
#endif

  BL_INLINE Stage& operator[](u32 stage) { return places[stage % PLACES]; }
};

}  // namespace bitlane
