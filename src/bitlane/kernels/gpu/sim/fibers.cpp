// Runs one GPU block on one host thread.
//
// Each GPU thread is a fiber that runs until it must wait. A warp runs on as far as it can before the next one
// starts, which is the order most likely to expose a missing __syncthreads. Races between blocks do not show.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "gpu/sim/fibers.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

namespace bitlane::sim {
namespace {

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 128 << 10;
constexpr int POISON = 0xFF;  // a NaN in every float type

struct Barrier {
  int expected, arrived;
  unsigned round;

  void open_if_full() {
    if (arrived == expected) arrived = 0, ++round;
  }
};

struct PendingCopy {
  void* to;
  const void* from;
  int bytes, zero_fill, group;
};

struct Fiber {
  jmp_buf registers;  // _longjmp makes no system call, as swapcontext does
  Dim3 index;
  bool finished;
  const Barrier* barrier;
  unsigned round;
  int committed_groups;
  std::vector<PendingCopy> copies;

  bool can_run() const { return !finished && (!barrier || barrier->round != round); }
};

struct Warp {
  Barrier barrier;
  Offers offers[2];  // alternate, so that a lane may offer again while others still read
};

struct Block {
  Current current;
  void (*thread)(const u64*);
  const u64* arguments;
  int threads = 0, running = 0, created = 0;
  Barrier barrier;
  Fiber scheduler, fibers[MAX_THREADS];
  Warp warps[MAX_THREADS / WARP];
  char* const stacks = static_cast<char*>(mmap(nullptr, MAX_THREADS* STACK_BYTES, PROT_READ | PROT_WRITE,
                                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

  ~Block() { munmap(stacks, MAX_THREADS * STACK_BYTES); }
};

thread_local std::unique_ptr<Block> owned_block;
thread_local Block* this_block;

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "gpu-sim: %s\n", message);
  std::abort();
}

[[gnu::noinline]] void switch_fibers(Fiber& from, Fiber& to) {
  if (!_setjmp(from.registers)) _longjmp(to.registers, 1);
}

Fiber& select(Block& block, int thread) {
  block.running = thread;
  block.current.thread = block.fibers[thread].index;
  block.current.lane = thread % WARP;
  return block.fibers[thread];
}

// A lane of the same warp if any can run, else the next thread that can, else the scheduler.
Fiber& next_fiber(Block& block) {
  const int first = block.running / WARP * WARP;
  for (int step = 1; step <= WARP; ++step) {
    const int thread = first + (block.running + step) % WARP;
    if (thread < block.threads && block.fibers[thread].can_run()) return select(block, thread);
  }
  for (int step = 0; step < block.threads; ++step) {
    const int thread = (first + WARP + step) % block.threads;
    if (block.fibers[thread].can_run()) return select(block, thread);
  }
  if (block.barrier.expected) fail("deadlock: the threads of a block wait at different barriers");
  return block.scheduler;
}

void wait_at(Block& block, Barrier& barrier) {
  Fiber& fiber = block.fibers[block.running];
  fiber.barrier = &barrier;
  fiber.round = barrier.round;
  ++barrier.arrived;
  barrier.open_if_full();
  if (!fiber.can_run()) switch_fibers(fiber, next_fiber(block));
}

// A fiber serves the same thread of block after block.
void fiber_main() {
  Block& block = *this_block;
  const int thread = block.created;
  Fiber& fiber = block.fibers[thread];
  switch_fibers(fiber, block.scheduler);
  for (;;) {
    block.thread(block.arguments);
    fiber.finished = true;
    for (Barrier* barrier : {&block.barrier, &block.warps[thread / WARP].barrier}) {
      --barrier->expected;
      barrier->open_if_full();
    }
    switch_fibers(fiber, next_fiber(block));
  }
}

[[gnu::noinline]] void create_fiber(Block& block) {
  ucontext_t context;
  getcontext(&context);
  // Staggered, or the tops of all stacks would share a few cache sets.
  context.uc_stack = {block.stacks + block.created * STACK_BYTES, 0, STACK_BYTES - block.created % 64 * 320};
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(block.scheduler.registers)) setcontext(&context);
}

Dim3 unflatten(i64 index, const i64 (&size)[3]) {
  return {unsigned(index % size[0]), unsigned(index / size[0] % size[1]), unsigned(index / size[0] / size[1])};
}

Dim3 narrow(const i64 (&size)[3]) { return {unsigned(size[0]), unsigned(size[1]), unsigned(size[2])}; }

}  // namespace

Current& bl_sim_current() { return this_block->current; }

void bl_sim_run_block(const Task& task, const u64* words, void (*thread)(const u64*)) {
  if (!this_block) this_block = (owned_block = std::make_unique<Block>()).get();
  Block& block = *this_block;
  const auto geometry = take<Geometry>(words);
  block.threads = geometry.block[0] * geometry.block[1] * geometry.block[2];
  if (block.threads > MAX_THREADS) fail("a block has more than 1024 threads");
  for (; block.created < block.threads; ++block.created) create_fiber(block);

  block.thread = thread;
  block.arguments = words;
  block.current = {{},          unflatten(task.index, geometry.grid), narrow(geometry.block), narrow(geometry.grid), 0,
                   task.scratch};
  std::memset(task.scratch, POISON, geometry.shared_bytes);
  block.barrier = {block.threads, 0, 0};
  for (int index = 0; index < block.threads; ++index) {
    Fiber& fiber = block.fibers[index];
    fiber.index = unflatten(index, geometry.block);
    fiber.finished = false;
    fiber.barrier = nullptr;
    fiber.copies.clear();
    if (index % WARP == 0) block.warps[index / WARP].barrier = {lesser(WARP, block.threads - index), 0, 0};
  }
  switch_fibers(block.scheduler, select(block, 0));
}

void bl_sim_sync_block() { wait_at(*this_block, this_block->barrier); }

const Offers& bl_sim_exchange(const void* offer, int bytes) {
  Block& block = *this_block;
  Warp& warp = block.warps[block.running / WARP];
  Offers& offers = warp.offers[warp.barrier.round % 2];
  std::memcpy(offers.of_lane[block.running % WARP], offer, bytes);
  wait_at(block, warp.barrier);
  return offers;
}

void bl_sim_copy_later(void* to, const void* from, int bytes, int zero_fill) {
  Fiber& fiber = this_block->fibers[this_block->running];
  if ((u64(to) | u64(from)) % (bytes + zero_fill)) fail("an asynchronous copy is misaligned");
  std::memset(to, POISON, bytes + zero_fill);
  fiber.copies.push_back({to, from, bytes, zero_fill, fiber.committed_groups});
}

void bl_sim_commit_copies() { ++this_block->fibers[this_block->running].committed_groups; }

void bl_sim_wait_for_copies(int groups_left) {
  Fiber& fiber = this_block->fibers[this_block->running];
  std::erase_if(fiber.copies, [&](const PendingCopy& copy) {
    if (copy.group >= fiber.committed_groups - groups_left) return false;
    std::memcpy(copy.to, copy.from, copy.bytes);
    std::memset(static_cast<char*>(copy.to) + copy.bytes, 0, copy.zero_fill);
    return true;
  });
}

}  // namespace bitlane::sim
