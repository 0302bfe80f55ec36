// The threads of one parallel region, which many kernels use in turn.
//
// One leads: it runs the kernels, and posts each of their parallel loops as tasks. Every thread has a
// share of those, and then steals from the others. So no loop waits for a thread that holds no task,
// such as one that the system has set aside or that the host's pool never started.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "call.h"

namespace opgraft {

// Some CPUs fetch cache lines in pairs.
constexpr int kApart = 128;

OPGRAFT_INLINE void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A counter that threads can wait on. They spin for about as long as waking them would take.
class Signal {
 public:
  int64_t value() const { return value_.load(); }

  int64_t add(int64_t count) { return value_ += count; }

  void wake() {
    if (!sleepers_.load()) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

  // `idle()` does a little useful work, or returns false. One who `yields` lets any other thread
  // have its core meanwhile, and may get it back only milliseconds later.
  template <class Condition, class Idle>
  void wait(Condition holds, Idle idle, bool yields) {
    using namespace std::chrono;
    while (!holds(value()) && idle()) continue;
    if (holds(value())) return;
    const auto start = steady_clock::now();
    for (nanoseconds waited{}; waited < 200us; waited = steady_clock::now() - start) {
      for (int spin = 0; spin < 16; ++spin, pause())
        if (holds(value())) return;
      if (yields && waited > 5us) std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, [&] { return holds(value()); });
    --sleepers_;
  }

 private:
  alignas(kApart) std::atomic<int64_t> value_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// Tasks that nobody has taken. Their owner takes the first and thieves the last, so that the owner
// still reads its weights in order.
class Share {
 public:
  void set(uint64_t first, uint64_t end) {
    bounds_.store(first << 32 | end, std::memory_order_release);
  }

  // Negative if none is left.
  int64_t take(bool as_owner) {
    uint64_t bounds = bounds_.load(std::memory_order_relaxed);
    for (;;) {
      const uint32_t first = bounds >> 32, end = bounds;
      if (first == end) return -1;
      if (bounds_.compare_exchange_weak(bounds, as_owner ? bounds + (1ull << 32) : bounds - 1))
        return as_owner ? first : end - 1;
    }
  }

 private:
  alignas(kApart) std::atomic<uint64_t> bounds_ = 0;
};

class Team {
 public:
  using Body = void (*)(int64_t, int64_t, void*);

  // `shares` has one for each thread.
  Team(Share* shares, int64_t size) : shares_(shares), size_(size) {}

  // The first of the tasks that are a thread's own.
  int64_t first_task(int64_t thread, int64_t tasks) const { return ceil_div(thread * tasks, size_); }

  // As `ParallelFor`. It is for the leader, which is thread 0, and never from inside a task.
  template <class Idle>
  void share_out(int64_t begin, int64_t end, int64_t grain, Body body, void* context, Idle idle) {
    const int64_t tasks = min(ceil_div(end - begin, max(grain, 1)), kMostTasks);
    if (tasks <= 1 || size_ == 1) return body(begin, end, context);
    loop_ = {begin, (end - begin) / tasks, (end - begin) % tasks, body, context};
    unfinished_.add(tasks);
    for (int64_t thread = 0; thread < size_; ++thread)
      shares_[thread].set(first_task(thread, tasks), first_task(thread + 1, tasks));
    posted_.add(1);
    posted_.wake();
    work(0);
    unfinished_.wait([](int64_t left) { return left == 0; }, idle, false);
  }

  // For each other thread. It returns once the team is dismissed.
  template <class Idle>
  void follow(int64_t thread, Idle idle) {
    for (int64_t seen = 0; seen >= 0;) {
      posted_.wait([&](int64_t posted) { return posted != seen; }, idle, true);
      seen = posted_.value();
      work(thread);
    }
  }

  void dismiss() {
    posted_.add(INT64_MIN);
    posted_.wake();
  }

 private:
  static constexpr int64_t kMostTasks = 1 << 20;

  // The loop cannot end while a task is out, so whoever has taken one may read it.
  struct Loop {
    int64_t begin, each, longer;
    Body body;
    void* context;

    int64_t start(int64_t task) const { return begin + task * each + min(task, longer); }
  };

  void work(int64_t thread) {
    for (int64_t step = 0; step < size_; ++step) {
      Share& share = shares_[(thread + step) % size_];
      int64_t done = 0;
      for (int64_t task; (task = share.take(step == 0)) >= 0; ++done)
        loop_.body(loop_.start(task), loop_.start(task + 1), loop_.context);
      if (done && unfinished_.add(-done) == 0) return unfinished_.wake();
    }
  }

  Share* const shares_;
  const int64_t size_;
  alignas(kApart) Loop loop_;
  Signal posted_, unfinished_;
};

}  // namespace opgraft
