// The tables that turn codes into levels.
#pragma once

#include "formats/format.h"
#include "gpu/intrinsics.h"

namespace bitlane {

// As the plan lays a codebook out: 16 bytes of levels or masks that byte permutes pick from, then a word for each code.
// That word is four magnitudes, or eight nibbles that pick levels.
struct StoredCodebook {
  // The same for every lane. If the compiler could tell, it would hold them as uniforms, and copy them at every use.
  Pack<u32, 4> levels[WARP];
  u32 entries[1];
};

// With 32 copies of each entry, every lane reads a shared memory bank of its own.
// A single copy is read where it lies, and more are at the start of dynamic shared memory.
template <class F, int COPIES, int THREADS = WARP>
struct Codebook {
  static constexpr int ENTRIES = F::SPAN > 1 ? 1 << F::CODE_BITS : 0, BYTES = COPIES > 1 ? 4 * ENTRIES * COPIES : 0;
  static constexpr int ENTRY_SHIFT = COPIES == 32 ? 7 : COPIES == 16 ? 6 : COPIES == 8 ? 5 : COPIES == 4 ? 4 : 2;
  static constexpr int ROUNDS = COPIES > 1 ? (ENTRIES + THREADS - 1) / THREADS : 0;
  Pack<u32, 4> levels;
  const u32* entries;
  u32 mine[ROUNDS + 1];

  // Only starts the loads, so that they can go ahead of the weights'.
  BL_INLINE Codebook(const StoredCodebook* stored) : entries(COPIES > 1 ? dynamic_shared<u32>() : stored->entries) {
    if constexpr (F::FAMILY == Family::table || F::SPAN > 1) levels = stored->levels[lane_index()];
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) mine[i] = stored->entries[lesser<u32>(i * THREADS + threadIdx.x, ENTRIES - 1)];
  }

  // A barrier must follow.
  BL_INLINE void share() const {
    constexpr u32 PACKS = (COPIES + 3) / 4;
#pragma unroll
    for (u32 round = 0, code = threadIdx.x; round < ROUNDS && code < ENTRIES; ++round, code += THREADS) {
      const Pack<u32, 4> copies = {mine[round], mine[round], mine[round], mine[round]};
#pragma unroll
      for (u32 i = 0; i < PACKS; ++i)  // neighbours start at different banks
        dynamic_shared<Pack<u32, 4> >()[(code * PACKS + code * PACKS / 8 % PACKS) ^ i] = copies;
    }
  }

  // The lane's copy of entry n is at own_offset() + (n << ENTRY_SHIFT).
  static BL_INLINE u32 own_offset() { return threadIdx.x % COPIES * 4; }
  BL_INLINE u32 entry(u32 offset) const {
    return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(entries) + offset);
  }
};

}  // namespace bitlane
