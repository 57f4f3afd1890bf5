#include "cpu/runtime/team.h"

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "cpu/runtime/mailbox.h"
#include "platform/process.h"
#include "platform/processor.h"

namespace fastrnn::cpu {

// The last phase in which one task of a lockstep team was begun, and finished. They are apart so
// that the threads that wait on one do not slow the claim on the other.
struct Progress {
  alignas(2 * kCacheLine) std::atomic<Index> claimed{0};
  alignas(2 * kCacheLine) std::atomic<Index> done{0};
};

namespace {

constexpr std::chrono::milliseconds kInterruptPeriod{100};
constexpr std::chrono::milliseconds kLongTask{10};  // beside which a lost core matters little
constexpr Index kStallSpins = 200;                  // before the first yield
void (*interrupt_check)() = nullptr;

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void require_stack(Index bytes) {
  const std::size_t left = platform::stack_left();
  if (left >= std::size_t(bytes)) return;
  throw std::runtime_error("this call needs " + std::to_string(bytes >> 10) +
                           " KiB of stack and its thread has " + std::to_string(left >> 10) +
                           " left: raise threading.stack_size() or ulimit -s");
}

void Team::fail() {
  if (!failed_.exchange(true)) error_ = std::current_exception();
}

void Team::checkpoint() {
  if (failed_.load(std::memory_order_relaxed)) throw std::exception();  // error_ has the cause
  if (!interrupt_check || std::this_thread::get_id() != caller_) return;
  const Clock::time_point now = Clock::now();
  if (now < next_check_) return;
  const bool due = next_check_ != Clock::time_point{};
  next_check_ = now + kInterruptPeriod;
  if (!due) return;
  const platform::FloatMode mode(platform::FloatMode::kStandard);
  interrupt_check();
}

void Team::share(Index count, Callback<Index> task) {
  const Share work{task, count, smaller(count, size_), this};
  const auto post = [&] {
    for (Index i = 1; i < work.stride; ++i) mailboxes_[i - 1].post(work);
  };
  const Clock::time_point start = Clock::now();
  const bool at_once = Contention::allows_sharing(start);
  if (at_once) post();
  const Clock::duration own = work.timed_run(0);
  if (at_once) {
    const Clock::duration others = collect(work, own);
    const Clock::time_point end = Clock::now();
    Contention::settle(own + others - (end - start), end);
  } else if (own > kLongTask) {
    post();
    collect(work, own);
  } else {
    for (Index i = 1; i < work.stride; ++i) work.run(i);
  }
  if (failed_) std::rethrow_exception(error_);
}

Clock::duration Team::collect(const Share& work, Clock::duration own) {
  // Either of two shares may have lost its core, so the shorter tells what the work takes. It
  // counts for half, since tasks run slower side by side.
  const auto worth = [&](Index i) { return std::min(own, mailboxes_[i - 1].took) / 2; };
  Clock::duration total{};
  for (Index i = 1; i < work.stride; ++i) {
    if (mailboxes_[i - 1].try_run(i)) total += mailboxes_[i - 1].took - worth(i);
  }
  Backoff backoff;
  for (Index i = 1; i < work.stride; ++i) {
    while (mailboxes_[i - 1].state.load(std::memory_order_acquire) != Mailbox::kEmpty) {
      if (backoff.wait()) Share{[this](Index) { checkpoint(); }, 1, 1, this}.run(0);
    }
    total += worth(i);
  }
  return total;
}

void Team::in_lockstep(Index tasks, Callback<Team&> body) {
  const Index members = smaller(tasks, size_);
  if (members == 1 || !Contention::allows_sharing(Clock::now())) {
    Team alone;
    return body(alone);
  }
  const auto progress = std::make_unique<Progress[]>(tasks);
  std::atomic<bool> finished{false};
  run(members, [&](Index member) {
    if (finished) return;
    Team team;
    team.progress_ = progress.get();
    team.member_ = member;
    body(team);
    finished = true;
  });
}

void Team::run_phase(Index count, Callback<Index> task) {
  // An absent thread's task is taken over after about a microsecond, and from then on at once.
  const Index phase = ++phase_, patience = std::exchange(took_over_, false) ? 0 : 48;
  const auto attempt = [&](Index i) {
    Index last = progress_[i].claimed.load(std::memory_order_relaxed);
    if (last >= phase || !progress_[i].claimed.compare_exchange_strong(last, phase)) return false;
    task(i);
    progress_[i].done.store(phase, std::memory_order_release);
    return true;
  };
  if (member_ < count) attempt(member_);
  Backoff backoff;
  Clock::time_point stalled{};
  for (Index i = 0, spins = 0; i < count; ++i) {
    while (progress_[i].done.load(std::memory_order_acquire) < phase) {
      if (++spins > patience && attempt(i)) {
        took_over_ = true;
        break;
      }
      if (member_ == 0 && spins == kStallSpins) stalled = Clock::now();
      backoff.wait();
    }
  }
  if (stalled == Clock::time_point{}) return;
  // The run around all the phases will take this time for work, in which each helper saved half.
  const Clock::time_point now = Clock::now();
  Contention::settle((stalled - now) * (count + 1) / 2, now);
}

}  // namespace fastrnn::cpu
