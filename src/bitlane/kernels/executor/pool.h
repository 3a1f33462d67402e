// The threads that run kernels.
//
// The caller publishes one launch at a time and works on it too. Threads claim tasks from one counter, and the
// caller waits for the tasks, never for the threads, so a worker that is asleep or descheduled holds nobody up.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "common/entry.h"

namespace bitlane {

struct Launch {
  Entry entry;
  i64 tasks;
  const u64* words;

  void run(i64 index) const {
    constexpr size_t PAGE = 4096;
    thread_local const std::unique_ptr<void, void (*)(void*)> scratch(std::aligned_alloc(PAGE, SCRATCH_BYTES),
                                                                      std::free);
    entry(Task{index, tasks, scratch.get()}, words);
  }
};

class Pool {
 public:
  // Returns when every task has run. Callers on different threads take turns.
  void run(const Launch& launch, int threads) {
    const std::lock_guard turn(turn_);
    while (workers_ < threads - 1) std::thread(&Pool::work, this, workers_++).detach();
    const bool more_wanted = wanted_.exchange(threads - 1) < threads - 1;
    launch_ = launch;
    unfinished_.store(launch.tasks, std::memory_order_relaxed);
    unclaimed_.store(launch.tasks);
    if (more_wanted || sleepers_.load() > workers_ - (threads - 1)) {
      const std::lock_guard lock(sleep_);
      wake_.notify_all();
    }
    drain();
    for (int spins = 0; unfinished_.load(std::memory_order_acquire); ++spins) relax(spins);
  }

 private:
  // Long enough to bridge the Python between two steps, which runs with cold caches.
  static constexpr auto SPIN_BEFORE_SLEEP = std::chrono::microseconds(1000);
  static constexpr int SPINS_PER_YIELD = 256;
  static constexpr size_t CACHE_LINE = 64;

  static void relax(int spins) {
    if (spins % SPINS_PER_YIELD == SPINS_PER_YIELD - 1) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  // A claimed task keeps the caller from publishing again, so launch_ is read only after the claim.
  void drain() {
    i64 finished = 0;
    for (i64 left = unclaimed_.load(std::memory_order_relaxed); left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
      launch_.run(launch_.tasks - left);
      ++finished;
      left = unclaimed_.load(std::memory_order_relaxed);
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void work(int worker) {
    const auto has_work = [&] { return unclaimed_.load() > 0 && worker < wanted_.load(); };
    for (;; drain()) {
      const auto bedtime = std::chrono::steady_clock::now() + SPIN_BEFORE_SLEEP;
      for (int spins = 1; !has_work(); ++spins) {
        relax(spins);
        if (spins % SPINS_PER_YIELD || std::chrono::steady_clock::now() < bedtime) continue;
        std::unique_lock lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, has_work);
        --sleepers_;
      }
    }
  }

  alignas(CACHE_LINE) std::atomic<i64> unclaimed_{0};
  Launch launch_{};
  std::atomic<int> wanted_{0};
  alignas(CACHE_LINE) std::atomic<i64> unfinished_{0};
  alignas(CACHE_LINE) std::atomic<int> sleepers_{0};
  int workers_ = 0;
  std::mutex turn_, sleep_;
  std::condition_variable wake_;
};

}  // namespace bitlane
