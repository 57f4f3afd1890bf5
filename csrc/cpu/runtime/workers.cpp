// Where a team's threads come from: our own pool, or an OpenMP runtime's.
#include <memory>
#include <system_error>
#include <utility>

#include "cpu/runtime/mailbox.h"
#include "platform/process.h"

namespace fastrnn::cpu {
namespace {

using platform::FloatMode;

// Long enough to bridge the Python between two calls, short enough to leave the core to others.
constexpr std::chrono::microseconds kSpinTime{200};

void work_forever(Mailbox& mailbox, Index first) {
  const FloatMode mode(FloatMode::kFlushDenormals);
  for (;;) {
    Backoff backoff;
    Clock::time_point deadline{};
    while (!mailbox.try_run(first)) {
      if (!backoff.wait()) continue;
      if (deadline == Clock::time_point{}) deadline = Clock::now() + kSpinTime;
      if (Clock::now() < deadline) continue;
      mailbox.sleep();
      break;
    }
  }
}

// Never destroyed, so the process may exit while its workers sleep.
struct Pool {
  std::atomic<bool> in_use{false};  // no mutex: a signal handler may call from the holding thread
  Mailbox mailboxes[kMaxThreads - 1];
  int workers = 0;

  // Returns the team's size, which is smaller if the system refuses a thread.
  int hire(int threads) {
    try {
      for (; workers < threads - 1; ++workers) {
        std::thread(work_forever, std::ref(mailboxes[workers]), workers + 1).detach();
      }
    } catch (const std::system_error&) {
      return workers + 1;
    }
    return threads;
  }
};

std::atomic<int> threads_wanted{1};
std::atomic<Pool*> shared_pool{nullptr};
std::atomic<bool> forked{false};
thread_local bool borrowing = false;

// A child has none of its parent's threads: it abandons the pool, and cannot trust OpenMP's.
void forget_threads() {
  shared_pool = nullptr;
  forked = true;
}

[[maybe_unused]] const bool watches_forks =
    (platform::on_fork(nullptr, nullptr, forget_threads), true);

Pool& pool() {
  Pool* existing = shared_pool;
  if (existing) return *existing;
  auto fresh = std::make_unique<Pool>();
  return shared_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

struct OpenMp {
  using Parallel = void(void (*)(void*), void*, unsigned, unsigned);
  const platform::Library library = platform::Library::if_loaded("libgomp.so.1");
  Parallel* const parallel = library.find<Parallel>("GOMP_parallel");
  int (*const thread_number)() = library.find<int()>("omp_get_thread_num");
  int (*const max_threads)() = library.find<int()>("omp_get_max_threads");
};

// One parallel region for the whole call: its first thread leads, the others watch their mailboxes.
void with_openmp_team(const OpenMp& openmp, int size, Callback<Team&> body) {
  const auto mailboxes = std::make_unique<Mailbox[]>(size - 1);
  std::atomic<bool> finished{false};
  std::exception_ptr error;
  Clock::time_point finish;
  auto member = [&] {
    const int number = openmp.thread_number();
    if (number == 0) {
      try {
        Team team(mailboxes.get(), size);
        body(team);
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      finished = true;
      finish = Clock::now();
    } else if (number < size) {
      const FloatMode mode(FloatMode::kFlushDenormals);
      for (Backoff backoff; !finished.load(std::memory_order_relaxed); backoff.wait()) {
        if (mailboxes[number - 1].try_run(number)) backoff = {};
      }
    }
  };
  // Asking for fewer than the runtime's usual threads would make it end the others.
  openmp.parallel([](void* f) { (*static_cast<decltype(member)*>(f))(); }, &member, 0, 0);
  const Clock::time_point now = Clock::now();  // the region ends only once every thread has come
  Contention::settle(finish - now, now);
  if (error) std::rethrow_exception(error);
}

}  // namespace

int thread_count() { return threads_wanted; }
void set_thread_count(int count) { threads_wanted = larger(1, smaller(count, kMaxThreads)); }

OpenMpChoice::OpenMpChoice(bool borrow) : previous_(std::exchange(borrowing, borrow)) {}
OpenMpChoice::~OpenMpChoice() { borrowing = previous_; }

void with_team(int threads, Callback<Team&> body) {
  if (threads > 1 && borrowing) {
    thread_local const OpenMp openmp;
    // Also in a forked child: a DataLoader's workers set it to one.
    if (openmp.parallel) threads = smaller(threads, openmp.max_threads());
    if (openmp.parallel && threads > 1 && !forked && Contention::allows_sharing(Clock::now())) {
      return with_openmp_team(openmp, threads, [&](Team& team) {
        // Inside the region: threads that the runtime starts inherit the caller's mode for good.
        const FloatMode mode(FloatMode::kFlushDenormals);
        body(team);
      });
    }
  }
  Pool* wanted = threads > 1 ? &pool() : nullptr;
  const auto release = [](Pool* held) { held->in_use = false; };
  const std::unique_ptr<Pool, decltype(release)> held(
      wanted && !wanted->in_use.exchange(true) ? wanted : nullptr);
  Team team(held ? held->mailboxes : nullptr, held ? held->hire(threads) : 1);
  const FloatMode mode(FloatMode::kFlushDenormals);
  body(team);
}

}  // namespace fastrnn::cpu
