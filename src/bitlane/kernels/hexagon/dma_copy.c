// Blocks, and rows with gaps, by DMA from memory to memory. The DSP only writes descriptors: one for each plane, or
// more where a field would overflow.
#include "hexagon/chain.h"
#include "hexagon/planes.h"

void bl_dma_copy(const BlMove* move) {
  const BlAxis rows = move->axes[1];
  Chain chain;
  chain.count = 0;
  Plane plane = first_plane(move);
  do {
    chain_rows(&chain, plane.to, plane.from, move->axes[0].size, rows.size, rows.to_stride, rows.from_stride);
  } while (next_plane(&plane, move));
  chain_start(&chain);
  dma_wait();
}
