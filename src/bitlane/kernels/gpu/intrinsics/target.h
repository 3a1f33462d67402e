// What a kernel is being built for.
//
// BL_ARCH is the NVIDIA architecture that the plan was made for (75 for sm_75), and 0 for AMD (BL_AMD). BL_PTX says
// that PTX is understood here, and __HIP__ that AMD's builtins are. gpu-sim (BL_SIM) runs the portable twins, and the
// BL_AMD branches over sim/amdgcn.h.
#pragma once

#include "common/numbers.h"

#ifdef __CUDA_ARCH__
#define BL_PTX BL_ARCH
#else
#define BL_PTX 0
#endif
#define BL_AMD (BL_ARCH == 0)

// In place of __launch_bounds__, for a kernel that must leave registers for its neighbours in the stream.
#if BL_PTX
#define BL_REGISTERS(threads, ...) __maxnreg__((__VA_ARGS__))
#else
#define BL_REGISTERS(threads, ...) __launch_bounds__(threads)
#endif

namespace bitlane {

constexpr int WARP = 32;

// COUNT values that move to and from memory in one access.
template <class T, int COUNT>
struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) Pack {
  T at[COUNT];

  BL_INLINE T& operator[](int i) { return at[i]; }
  BL_INLINE const T& operator[](int i) const { return at[i]; }
};

}  // namespace bitlane
