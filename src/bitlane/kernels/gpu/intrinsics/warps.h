// Exchanges within a warp. It has 32 lanes, which must all take part.
#pragma once

#include "gpu/intrinsics/target.h"

namespace bitlane {

// Blocks are one-dimensional, or their x is a multiple of WARP.
BL_INLINE int lane_index() { return threadIdx.x % WARP; }

#if !BL_PTX
// Every lane's value, for the twins of warp-wide instructions.
template <class T>
struct Gathered {
#ifdef BL_SIM
  const sim::Offers& offers;

  BL_INLINE Gathered(const T& mine) : offers(sim::bl_sim_exchange(&mine, sizeof mine)) {}
  BL_INLINE T operator[](int lane) const { return *reinterpret_cast<const T*>(offers.of_lane[lane]); }
#else
  struct Words {
    int at[sizeof(T) / 4];
  } mine;

  BL_INLINE Gathered(const T& value) : mine(bit_cast<Words>(value)) {}
  // All lanes call this together. Words that are not used are not fetched.
  BL_INLINE T operator[](int lane) const {
    Words theirs;
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) theirs.at[i] = __builtin_amdgcn_ds_bpermute(4 * lane, mine.at[i]);
    return bit_cast<T>(theirs);
  }
#endif
};
#endif

BL_INLINE void sync_warp() {
#if BL_PTX
  __syncwarp();
#elif defined(__HIP__)
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");  // lanes run in step, so only the compiler must be held
  __builtin_amdgcn_wave_barrier();
#else
  Gathered<int>(0);
#endif
}

// The 32-bit `value` of another lane.
template <class T>
BL_INLINE T shuffle(T value, int from_lane) {
#if BL_PTX
  return __shfl_sync(~0u, value, from_lane);
#else
  return Gathered<T>(value)[from_lane & (WARP - 1)];
#endif
}

template <class T>
BL_INLINE T shuffle_xor(T value, int lane_mask) {
#if BL_PTX
  return __shfl_xor_sync(~0u, value, lane_mask);
#else
  return shuffle(value, lane_index() ^ lane_mask);
#endif
}

// In a one-dimensional block. The shuffle tells the compiler that all lanes agree, so it uses uniform registers.
BL_INLINE int warp_index() { return shuffle(int(threadIdx.x / WARP), 0); }

// Bit n is lane n's `vote`.
BL_INLINE u32 ballot(bool vote) {
#if BL_PTX
  return __ballot_sync(~0u, vote);
#elif defined(__HIP__)
  return __builtin_amdgcn_ballot_w32(vote);
#else
  const Gathered<u32> votes(vote);
  u32 mask = 0;
  for (int lane = 0; lane < WARP; ++lane) mask |= votes[lane] << lane;
  return mask;
#endif
}

BL_INLINE u32 warp_max_unsigned(u32 value) {
#if BL_PTX >= 80
  return __reduce_max_sync(~0u, value);
#else
  for (int mask = WARP / 2; mask; mask /= 2) value = greater(value, shuffle_xor(value, mask));
  return value;
#endif
}

}  // namespace bitlane
