// Copies or converts between any two layouts, in aligned words. A block owns part of one move.
#include "gpu/copies/words.h"

namespace bitlane {

template <class To, class From, int CAPACITY>
__global__ void __launch_bounds__(COPY_THREADS) general_copy(const __grid_constant__ Moves<CAPACITY> moves) {
  release_next_kernel();
  u32 block;
  const Move& move = moves.find(block);
  move_words<To, From>(move, block);
}

}  // namespace bitlane
