// Copies or converts between any two layouts, in aligned packs of COUNT elements. A block owns part of one move.
#include "gpu/copies/move.h"

namespace bitlane {

template <class To, class From, int COUNT, int CAPACITY>
__global__ void __launch_bounds__(COPY_THREADS) general_copy(const __grid_constant__ Moves<CAPACITY> moves) {
  release_next_kernel();
  u32 block;
  const Move& move = moves.find(block);
  move_packs<To, From, COUNT>(move, block);
}

}  // namespace bitlane
