// How a kernel overlaps its neighbours in the stream.
#pragma once

#include "gpu/intrinsics/target.h"

namespace bitlane {

// A kernel may start while the one before it still runs. Until this returns it may read what no kernel of its
// program writes, and prefetch to L2, and touch nothing else in global memory. Every kernel must call it, in at least
// one block, as the next relies on all earlier ones having ended.
BL_INLINE void wait_for_previous_kernel() {
#if BL_PTX >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start its prologue, once every block has called this or finished.
BL_INLINE void release_next_kernel() {
#if BL_PTX >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace bitlane
