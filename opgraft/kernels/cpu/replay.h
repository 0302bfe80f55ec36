// Runs a list of bound kernels in one parallel region of the host's pool.
//
// They are the very functions that separate calls run, with a `ParallelFor` of the team's.
#pragma once

#include <cfenv>
#include <functional>
#include <memory>
#include <new>

#include "team.h"

namespace opgraft {

// runtime/replay.py lays out these three.
struct Address {
  int64_t base, offset;
};

// A weight that is read from its start to its end.
struct Stream {
  Address start;
  int64_t bytes;
};

struct Kernel {
  int (*entry)(const void* launch, char* const* data);
  const void* launch;
  const Address* addresses;
  // `tasks` divide them evenly, as if they lay one after another.
  const Stream* streams;
  int64_t address_count, stream_count, tasks;
};

class Replay {
 public:
  Replay(const Kernel* kernels, int64_t count, char* const* bases, Share* shares, int64_t threads)
      : kernels_(kernels), count_(count), bases_(bases), team_(shares, threads) {
    std::fegetenv(&environment_);
  }

  // The first thread to come leads, so the pool may run them in any order, or only one.
  void join() {
    const int64_t thread = joined_++;
    // Whether denormals are flushed must not depend on who takes a task.
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    Prefetcher prefetcher{*this, thread};
    if (thread) team_.follow(thread, std::ref(prefetcher));
    else lead(prefetcher);
    std::fesetenv(&own);
  }

  static int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, Team::Body body,
                              void* context) {
    Replay& replay = leader->replay;
    replay.upcoming_.store(replay.streaming_from(replay.current_ + 1), std::memory_order_relaxed);
    replay.team_.share_out(begin, end, grain, body, context, std::ref(*leader));
    return 0;
  }

  // 0, or the index of the kernel that failed, times 256, plus its `Status`.
  int64_t outcome() const { return status_ ? current_ << 8 | status_ : 0; }

 private:
  // While a thread waits, it fetches the start of its share of the next weights.
  struct Prefetcher {
    // That much fits in any second-level cache, and more gains nothing.
    static constexpr int64_t kMostBytes = 1 << 17, kLine = 64, kAtOnce = 8 * kLine;
    Replay& replay;
    int64_t thread, kernel = -1, left = 0;
    const char* next = nullptr;

    bool operator()() {
      if (const int64_t upcoming = replay.upcoming_.load(std::memory_order_relaxed);
          upcoming != kernel)
        aim_at(upcoming);
      if (left <= 0) return false;
      for (int64_t byte = 0; byte < kAtOnce; byte += kLine) prefetch<kSecondLevel>(next, byte);
      next = reinterpret_cast<const char*>(uintptr_t(next) + kAtOnce), left -= kAtOnce;
      return true;
    }

    void aim_at(int64_t upcoming) {
      kernel = upcoming, left = 0;
      if (kernel == replay.count_) return;
      const Kernel& aim = replay.kernels_[kernel];
      int64_t bytes = 0;
      for (int64_t i = 0; i < aim.stream_count; ++i) bytes += aim.streams[i].bytes;
      auto start = [&](int64_t of) {
        return bytes / aim.tasks * replay.team_.first_task(of, aim.tasks);
      };
      int64_t offset = start(thread);
      for (int64_t i = 0; i < aim.stream_count; offset -= aim.streams[i++].bytes)
        if (const Stream& stream = aim.streams[i]; offset < stream.bytes) {
          next = replay.at(stream.start) + offset;
          left = min(min(start(thread + 1) - start(thread), stream.bytes - offset), kMostBytes);
          return;
        }
    }
  };

  void lead(Prefetcher& prefetcher) {
    leader = &prefetcher;
    for (; current_ < count_ && !(status_ = run(kernels_[current_])); ++current_) continue;
    team_.dismiss();
  }

  OPGRAFT_APART int run(const Kernel& kernel) const {
    char** data = static_cast<char**>(__builtin_alloca(kernel.address_count * sizeof(char*)));
    for (int64_t i = 0; i < kernel.address_count; ++i) data[i] = at(kernel.addresses[i]);
    return kernel.entry(kernel.launch, data);
  }

  char* at(Address address) const { return bases_[address.base] + address.offset; }

  int64_t streaming_from(int64_t kernel) const {
    while (kernel < count_ && !kernels_[kernel].stream_count) ++kernel;
    return kernel;
  }

  // A `ParallelFor` has no argument that could carry it.
  static inline thread_local Prefetcher* leader;

  const Kernel* const kernels_;
  const int64_t count_;
  char* const* const bases_;
  std::fenv_t environment_;
  std::atomic<int64_t> joined_ = 0;
  alignas(kApart) std::atomic<int64_t> upcoming_ = streaming_from(0);
  alignas(kApart) int64_t current_ = 0, status_ = kOk;
  Team team_;
};

}  // namespace opgraft

#define OPGRAFT_EXPORTED extern "C" __attribute__((visibility("default")))

// For the `Launch` of each kernel.
OPGRAFT_EXPORTED int32_t team_parallel_for(int64_t begin, int64_t end, int64_t grain,
                                           opgraft::Team::Body body, void* context) {
  return opgraft::Replay::parallel_for(begin, end, grain, body, context);
}

OPGRAFT_EXPORTED int64_t replay(const opgraft::Kernel* kernels, int64_t count, char* const* bases,
                                opgraft::ParallelFor pool, int64_t threads) {
  using namespace opgraft;
  const std::unique_ptr<Share[]> shares(new (std::nothrow) Share[threads]);
  if (!shares) return kOutOfMemory;
  Replay replay(kernels, count, bases, shares.get(), threads);
  const Status status = for_each_range(pool, threads, 1, [&](int64_t, int64_t) { replay.join(); });
  return status ? status : replay.outcome();
}
