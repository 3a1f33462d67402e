// Shared memory, streaming loads, copies in the background and atomics.
#pragma once

#include "gpu/intrinsics/target.h"

namespace bitlane {

template <class T>
BL_INLINE T* dynamic_shared() {
#ifdef BL_SIM
  return static_cast<T*>(sim::bl_sim_current().dynamic_shared);
#else
  if constexpr (alignof(T) > 16) {
    extern __shared__ __attribute__((aligned(1024))) u8 aligned_shared_bytes[];
    return reinterpret_cast<T*>(aligned_shared_bytes);
  } else {
    extern __shared__ Pack<u32, 4> shared_bytes[];
    return reinterpret_cast<T*>(shared_bytes);
  }
#endif
}

#if BL_PTX
BL_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
#endif

// &items[index] in one instruction. Left to itself, the compiler spends several on 64-bit additions.
template <class T>
BL_INLINE const T* element(const T* items, u32 index) {
#if BL_PTX
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(items) : "r"(index), "n"(sizeof(T)));
  return items;
#else
  return items + index;
#endif
}

// The same value, worked out here and once. The compiler would put the arithmetic off, or repeat it for each use.
template <class T>
BL_INLINE T pinned(T value) {
#if BL_PTX
  if constexpr (sizeof(T) == 8)
    asm volatile("" : "+l"(value));
  else
    asm volatile("" : "+r"(value));
#endif
  return value;
}

// For data that no running kernel writes, and that is read once: it takes no room in L1.
template <class T>
BL_INLINE T load_streaming(const T* from) {
#if BL_PTX
  if constexpr (sizeof(T) == 16) {
    Pack<u32, 4> v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "l"(from));
    return bit_cast<T>(v);
  } else if constexpr (sizeof(T) == 8) {
    Pack<u32, 2> v;
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(v[0]), "=r"(v[1]) : "l"(from));
    return bit_cast<T>(v);
  } else if constexpr (sizeof(T) == 4) {
    u32 v;
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(v) : "l"(from));
    return bit_cast<T>(v);
  } else
#endif
    return *from;
}

// Later loads stay below this. In long unrolled code, AMD's compiler starts so many at once that registers spill.
BL_INLINE void hold_back_loads() {
#ifdef __HIP__
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// Asks for the 128-byte line at `address`.
BL_INLINE void prefetch_to_l2(const void* address) {
#if BL_PTX
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// The same for many whole lines, on the GPUs where that takes one instruction.
BL_INLINE void prefetch_to_l2(const void* address, int bytes) {
#if BL_PTX >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
#endif
}

// Starts copying 16 aligned bytes from global to shared memory, or 16 zeros if not `valid`.
BL_INLINE void copy_async(void* shared, const void* global, bool valid = true) {
#if BL_PTX >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
#elif defined(BL_SIM) && BL_ARCH >= 80
  sim::bl_sim_copy_later(shared, global, valid ? 16 : 0, valid ? 0 : 16);
#else
  auto& to = *static_cast<Pack<u32, 4>*>(shared);
  if (valid)  // to choose between the two values would take a place on the stack
    to = *static_cast<const Pack<u32, 4>*>(global);
  else
    to = {};
#endif
}

// The same if `wanted`, with no branch, and nothing at all if not.
BL_INLINE void copy_async_if(bool wanted, void* shared, const void* global) {
#if BL_PTX >= 80
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(u32(wanted))
               : "memory");
#else
  if (wanted) copy_async(shared, global);
#endif
}

// Closes a group of this thread's copies.
BL_INLINE void commit_copies() {
#if BL_PTX >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#elif defined(BL_SIM)
  sim::bl_sim_commit_copies();
#endif
}

// Waits for all of this thread's groups but the newest GROUPS_LEFT.
template <int GROUPS_LEFT>
BL_INLINE void wait_for_copies() {
#if BL_PTX >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(GROUPS_LEFT) : "memory");
#elif defined(BL_SIM)
  sim::bl_sim_wait_for_copies(GROUPS_LEFT);
#endif
}

// Returns the old value.
BL_INLINE int atomic_add(int* counter, int amount) {
#if BL_PTX
  return atomicAdd(counter, amount);
#else
  return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
#endif
}

// The same in global memory, where it also publishes this thread's earlier writes and receives those of earlier
// callers.
BL_INLINE int atomic_add_ordered(int* counter, int amount) {
#if BL_PTX
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %0;" : "+r"(amount) : "l"(counter) : "memory");
  return amount;
#else
  return __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL);
#endif
}

}  // namespace bitlane
