// Whether sharing work pays while other programs want the cores. A thread that loses its core in
// the middle of a task holds up its team for milliseconds, which can cost more than it ever saved.
// The caller then runs all tasks itself for a while. They are the same tasks, so no bit changes.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace fastrnn::cpu {

using Clock = std::chrono::steady_clock;

// One for the process. Its updates may race, since losing one does no harm.
class Contention {
 public:
  // Offers the core. If another thread takes it for long, the cores are contended for some time.
  static void yield() {
    const Clock::time_point start = Clock::now();
    std::this_thread::yield();
    const Clock::time_point now = Clock::now();
    if (now - start < kLongYield) return;
    const Clock::time_point from = std::max(contended_until_.load(), now);
    contended_until_ = std::min(from + kMemory * (now - start), now + kLongest);
  }

  static bool allows_sharing(Clock::time_point now) { return now >= alone_until_.load(); }

  // Enters the time that helpers saved the caller. Without contention, a wait is no loss: it only
  // means that the tasks were unequal.
  static void settle(Clock::duration saved, Clock::time_point now) {
    if (now >= contended_until_.load()) return;
    const Clock::time_point from = std::max(alone_until_.load(), now - kCredit);
    alone_until_ = std::min(from - kRepayment * saved, now + kLongest);
  }

  // For tests.
  static void stop_sharing(bool stops) {
    alone_until_ = stops ? Clock::now() + kLongest : Clock::time_point{};
  }

 private:
  static constexpr std::chrono::microseconds kLongYield{200};
  static constexpr int kMemory = 10;  // so cores count as contended if they are a tenth of the time
  static constexpr int kRepayment = 40;  // so failed attempts take a fortieth of the time
  static constexpr std::chrono::milliseconds kCredit{2000}, kLongest{1000};

  static inline std::atomic<Clock::time_point> contended_until_{}, alone_until_{};
};

}  // namespace fastrnn::cpu
