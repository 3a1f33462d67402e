// Copies unaligned runs that are dense on both sides, with aligned 16-byte stores wherever the runs start.
//
// Axis 0 is a run's words, and axis 1 counts the aligned chunks of the destination that a run may touch. A thread owns
// WORDS_PER_THREAD chunks. It fills each with the words that the source's alignment allows.
#include "gpu/copies/move.h"

namespace bitlane {

template <class Word, int CAPACITY>
__global__ void __launch_bounds__(COPY_THREADS) row_copy(const __grid_constant__ Moves<CAPACITY> moves) {
  constexpr int CHUNK_BYTES = 16, WORDS = CHUNK_BYTES / sizeof(Word);
  using Chunk = Pack<Word, WORDS>;

  release_next_kernel();
  u32 block;
  const Move& move = moves.find(block);
  const u32 first = block * COPY_THREADS * WORDS_PER_THREAD + threadIdx.x, count = move.count, run = move.axes[0].size;
  u32 indices[WORDS_PER_THREAD];
  int starts[WORDS_PER_THREAD];  // of a chunk, in words from the start of its run
  Cursor runs[WORDS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i) {
    indices[i] = first + i * COPY_THREADS;
    starts[i] = indices[i] < count ? move.axes[1].split(indices[i]) * WORDS : run + WORDS;
  }
  move.locate(runs, indices, 2);
  wait_for_previous_kernel();

  // A word before the run has a negative place, which as an unsigned number is past its end.
  Chunk chunks[WORDS_PER_THREAD] = {};
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i) {
    starts[i] -= u64(runs[i].to) % CHUNK_BYTES / sizeof(Word);
    const Word* from = reinterpret_cast<const Word*>(runs[i].from) + starts[i];
#pragma unroll
    for (int n = 0; n < WORDS; ++n)
      if (u32(starts[i] + n) < run) chunks[i][n] = from[n];
  }
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i) {
    Word* to = reinterpret_cast<Word*>(runs[i].to) + starts[i];
    if (starts[i] >= 0 && starts[i] + WORDS <= run) {
      *reinterpret_cast<Chunk*>(to) = chunks[i];
    } else {
#pragma unroll
      for (int n = 0; n < WORDS; ++n)
        if (u32(starts[i] + n) < run) to[n] = chunks[i][n];
    }
  }
}

}  // namespace bitlane
