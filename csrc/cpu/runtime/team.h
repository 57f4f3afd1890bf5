// Threads. The caller waits for tasks, never for threads: it runs any task that no worker has
// started, so a worker that is asleep, or has lost its core between tasks, costs nothing.
#pragma once

#include <atomic>
#include <exception>
#include <thread>

#include "cpu/runtime/contention.h"
#include "cpu/runtime/rows.h"

namespace fastrnn::cpu {

inline constexpr int kMaxThreads = 1024;

int thread_count();
void set_thread_count(int count);

// While it is alive: whether this thread's calls run on the workers of an OpenMP runtime that is
// already loaded, if there is one, rather than compete with their spinning.
class OpenMpChoice {
 public:
  explicit OpenMpChoice(bool borrow);
  OpenMpChoice(const OpenMpChoice&) = delete;
  ~OpenMpChoice();

 private:
  const bool previous_;
};

// During a long call, the calling thread runs `check` ten times a second. What it throws ends the
// call.
void set_interrupt_check(void (*check)());

// Throws unless this thread has that much stack left. A large frame could skip the guard page, and
// silently overwrite what lies beyond.
void require_stack(Index bytes);

// A reference to a callable, which must outlive it.
template <class Argument>
class Callback {
 public:
  template <class F>
  Callback(const F& f)
      : context_(&f), call_([](const void* f, Argument x) { (*static_cast<const F*>(f))(x); }) {}
  void operator()(Argument x) const { call_(context_, x); }

 private:
  const void* context_;
  void (*call_)(const void*, Argument);
};

// In lockstep, each thread polls all the others.
inline constexpr int kMaxLockstepTasks = 128;

struct Mailbox;
struct Progress;
struct Share;

class Team {
 public:
  Team() = default;  // the calling thread alone
  Team(Mailbox* mailboxes, int size) : mailboxes_(mailboxes), size_(size) {}

  // Runs task(0) to task(count - 1). Task i goes to thread i whenever that thread is ready, so its
  // data stays in one core's cache. The first exception is thrown here once all tasks have ended.
  template <class Task>
  void run(Index count, const Task& task) {
    if (progress_) return run_phase(count, task);
    if (count > 1 && size_ > 1) return share(count, task);
    // What one run reads last is still in the cache when the next begins.
    const bool descending = count > 1 && ++phase_ % 2 == 0;
    for (Index i = 0; i < count; ++i) task(descending ? count - 1 - i : i);
  }

  // For a long series of short runs, of at most `tasks` tasks each. Every thread executes all of
  // body(team) on its own stack, which must neither throw nor write outside a task, and team.run
  // gives each task to one of them. Between two runs, a thread then reads little but one flag from
  // each other.
  void in_lockstep(Index tasks, Callback<Team&> body);

  // Tasks call this between pieces of their work. It throws if the call is to end early.
  void checkpoint();

 private:
  friend struct Share;
  void fail();  // records the exception being handled
  void share(Index count, Callback<Index> task);
  // Takes back or awaits the posted shares. Returns how long the caller would have taken for them.
  Clock::duration collect(const Share& work, Clock::duration own);
  void run_phase(Index count, Callback<Index> task);

  Mailbox* mailboxes_ = nullptr;  // one for each thread after the caller
  int size_ = 1;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_check_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
  Index phase_ = 0;  // counts the runs
  // In lockstep only.
  Progress* progress_ = nullptr;
  Index member_ = 0;
  bool took_over_ = false;  // another's task, in the last phase
};

// Runs body with a team of at most `threads`, with denormals flushed to zero on all of them. While
// another call has the workers, the team is the caller alone.
void with_team(int threads, Callback<Team&> body);

}  // namespace fastrnn::cpu
