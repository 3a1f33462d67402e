// sample. The grid is (slices of the vocabulary, rows). Each block finds the best of its slice, and a row's last block
// to finish finds the best of those, and draws.
//
// A candidate is one integer, its ordered score above its inverted id, so no two are equal. A thread owns OWNED.
#include "common/draws.h"
#include "gpu/layers/arrivals.h"
#include "gpu/layers/operands.h"
#include "gpu/layers/ranking.h"

namespace bitlane {

using Candidate = u64;  // zero for none
constexpr int THREADS = 1024, KEPT = MAX_CANDIDATES, GROUPS = 2 * KEPT, GROUP_THREADS = THREADS / GROUPS;

// How many of `count` candidates beat `mine`. Each run of GROUP_THREADS lanes works on one question together.
BL_INLINE int rank_among(const Candidate* all, int count, Candidate mine) {
  int better = 0;
#pragma unroll 4
  for (int i = threadIdx.x % GROUP_THREADS; i < count; i += GROUP_THREADS) better += all[i] > mine;
  return warp_sum<GROUP_THREADS>(better);
}

// Calls `emit(rank, candidate)` for the block's KEPT best, and returns their number, which is less only if it has
// fewer.
//
// Threads that are equal modulo GROUPS form a group. Each group has a champion, and the champion of rank KEPT - 1 sets
// a bar that at least KEPT candidates reach. Seldom do many more, so these few are ranked by counting.
template <int OWNED, class Emit>
BL_INLINE int find_best(const Candidate (&own)[OWNED], Emit emit) {
  __shared__ Candidate champions[GROUPS], bar;
  __shared__ int finalist_count;
  Candidate* const finalists = dynamic_shared<Candidate>();  // at most all that KEPT groups own
  const int question = threadIdx.x / GROUP_THREADS, helper = threadIdx.x % GROUP_THREADS;

  Candidate best = 0;
#pragma unroll
  for (int i = 0; i < OWNED; ++i) best = greater(best, own[i]);
  finalists[threadIdx.x] = best;
  if (threadIdx.x == 0) bar = 1, finalist_count = 0;
  __syncthreads();
  if (threadIdx.x < GROUPS) {
#pragma unroll
    for (int i = 1; i < GROUP_THREADS; ++i) best = greater(best, finalists[i * GROUPS + threadIdx.x]);
    champions[threadIdx.x] = best;
  }
  __syncthreads();
  const Candidate champion = champions[question];
  if (rank_among(champions, GROUPS, champion) == KEPT - 1 && champion && helper == 0) bar = champion;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < OWNED; ++i)
    if (own[i] >= bar) finalists[atomic_add(&finalist_count, 1)] = own[i];
  __syncthreads();

  const int count = finalist_count;
  for (int first = 0; first < count; first += GROUPS) {
    const Candidate finalist = first + question < count ? finalists[first + question] : 0;
    const int rank = rank_among(finalists, count, finalist);
    if (finalist && rank < KEPT && helper == 0) emit(rank, finalist);
  }
  return lesser(count, KEPT);
}

// The first thread returns the token. `best` are in order.
BL_INLINE int draw_token(const Draw& draw, const Candidate* best, int count) {
  __shared__ float gaps[KEPT], shares[KEPT], weights[KEPT];
  const float highest = score_of(best[0] >> 32);
  if (const int i = threadIdx.x; i < count) {
    const float gap = score_of(best[i] >> 32) - highest;
    gaps[i] = gap, shares[i] = fast_exp(gap), weights[i] = fast_exp(gap / draw.temperature);
  }
  __syncthreads();
  return threadIdx.x == 0 && is_finite(highest) ? ~u32(best[draw.choose(gaps, shares, weights, count)]) : NOT_FINITE;
}

template <int OWNED>
__global__ void __launch_bounds__(THREADS)
    sample(int* out, Rows<float> all_logits, const Draw* draws, Candidate* lists, int* arrivals, int vocabulary) {
  constexpr int SLICE = OWNED * THREADS;
  __shared__ Candidate best[KEPT];
  const int row = blockIdx.y;
  float* const logits = all_logits[row];
  lists += row * gridDim.x * KEPT;
  release_next_kernel();
  const Draw draw = draws[row];  // the host wrote it
  const u32* const mask = draw.mask(draws);
  wait_for_previous_kernel();

  if (draw.adjustment_count) {
    for (int i = threadIdx.x; i < draw.adjustment_count; i += THREADS)
      if (const Adjustment adjustment = draw.adjustments(draws)[i]; adjustment.token / SLICE == blockIdx.x)
        adjustment.apply(logits);
    __syncthreads();
  }
  const auto id_of = [](int i) -> int { return blockIdx.x * SLICE + i * THREADS + threadIdx.x; };
  float scores[OWNED];
#pragma unroll
  for (int i = 0; i < OWNED; ++i) scores[i] = logits[lesser(id_of(i), vocabulary - 1)];
  Candidate own[OWNED] = {};
#pragma unroll
  for (int i = 0; i < OWNED; ++i)
    if (const int id = id_of(i); id < vocabulary)
      own[i] = Candidate(ordered(mask ? masked(scores[i], mask, id) : scores[i])) << 32 | u32(~id);

  // Each list is rotated by its own amount, so that the heads of the lists fall into different groups.
  const auto keep = [&](int rank, Candidate candidate) {
    lists[blockIdx.x * KEPT + (rank + blockIdx.x) % KEPT] = candidate;
  };
  const int found = find_best(own, keep);
  if (threadIdx.x >= found && threadIdx.x < KEPT) keep(threadIdx.x, 0);
  if (!is_last_to_arrive(arrivals + row, gridDim.x)) return;

#pragma unroll
  for (int i = 0; i < OWNED; ++i) {
    const int index = i * THREADS + threadIdx.x;
    own[i] = index < gridDim.x * KEPT ? lists[index] : 0;
  }
  const int count = find_best(own, [&](int rank, Candidate candidate) { best[rank] = candidate; });
  __syncthreads();
  const int token = draw_token(draw, best, lesser(count, draw.top_k));
  if (threadIdx.x == 0) out[row] = token;
}

}  // namespace bitlane
