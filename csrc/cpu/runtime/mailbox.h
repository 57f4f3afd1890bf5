// How work passes from one thread to another.
#pragma once

#include <condition_variable>
#include <mutex>

#include "cpu/runtime/team.h"
#include "platform/processor.h"

namespace fastrnn::cpu {

// Tasks first, first + stride, ... below count.
struct Share {
  Callback<Index> task;
  Index count, stride;
  Team* team;

  void run(Index first) const {
    try {
      for (Index i = first; i < count; i += stride) task(i);
    } catch (const std::exception&) {
      team->fail();
    }
  }

  Clock::duration timed_run(Index first) const {
    const Clock::time_point start = Clock::now();
    run(first);
    return Clock::now() - start;
  }
};

// Where the caller leaves work for one thread. Whoever moves it from posted to taken runs it.
struct alignas(2 * kCacheLine) Mailbox {
  enum State { kEmpty, kPosted, kTaken };
  std::atomic<State> state{kEmpty};
  std::atomic<bool> asleep{false};
  union {
    Share share;
  };
  Clock::duration took;  // the last share
  std::mutex mutex;
  std::condition_variable wake;

  Mailbox() {}

  void post(const Share& work) {
    share = work;
    state = kPosted;
    if (asleep) {
      const std::lock_guard lock(mutex);
      wake.notify_one();
    }
  }

  bool try_run(Index first) {
    State expected = kPosted;
    if (state.load(std::memory_order_relaxed) != kPosted ||
        !state.compare_exchange_strong(expected, kTaken, std::memory_order_acquire)) {
      return false;
    }
    took = Share(share).timed_run(first);
    state.store(kEmpty, std::memory_order_release);
    return true;
  }

  // Returns at the next post, even if the caller has taken that work back by then: more follows.
  void sleep() {
    std::unique_lock lock(mutex);
    asleep = true;
    if (state != kPosted) wake.wait(lock);
    asleep = false;
  }
};

// Spins for some microseconds, then offers the core: the awaited thread may be queued on it.
class Backoff {
 public:
  // Returns whether it yielded.
  bool wait() {
    if (++spins_ % 256 == 0) return Contention::yield(), true;
    platform::pause();
    return false;
  }

 private:
  unsigned spins_ = 0;
};

}  // namespace fastrnn::cpu
