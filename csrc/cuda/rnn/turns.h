// The order in which a persistent kernel's threads take their rows and steps.
#pragma once

#include "cuda/rnn/group.h"

namespace fastrnn::cuda {

// The laps of a task's first step, then those of its second, and so on to its longest row's end.
// Between its turns, a lap's states and last flag wait in shared memory, if there are laps.
template <int kStates, bool kHasLaps>
class Turns {
 public:
  using States = Values<float, kStates>;

  int steps;            // that remain, with this one
  int step, rank;       // this thread's
  const int lookahead;  // in positions

  FASTRNN_DEVICE Turns(const Job& job, const Member& member)
      : steps(uniform(longest_row(job, member))),
        rank(member.first_rank + member.local_row),
        lookahead(pinned(stride_of(job, member) * kPrefetchSteps * job.sweeps.timeline.batch)),
        stride_(uniform(stride_of(job, member))),
        rows_(job.plan.rows),
        laps_(kHasLaps ? job.plan.laps : 1),
        first_rank_(pinned(rank)),
        carried_(pinned(shared_address(job.plan.carried_offset) + 4 * thread_index())) {
    step = stride_ < 0 ? steps - 1 : 0;
  }

  FASTRNN_DEVICE void advance() {
    if (!kHasLaps || ++lap_ == laps_) lap_ = 0, step += stride_, --steps;
    rank = first_rank_ + lap_ * rows_;
  }

  FASTRNN_DEVICE int next_rank() const { return is_last_lap() ? first_rank_ : rank + rows_; }
  FASTRNN_DEVICE int next_step() const { return is_last_lap() ? step + stride_ : step; }

  // Calls visit() at each lap of this step, and comes back to the first.
  template <class Visit>
  FASTRNN_DEVICE void for_each_lap(const Visit& visit) {
    FASTRNN_NO_UNROLL
    for (lap_ = 0; lap_ < laps_; ++lap_, rank += rows_) visit();
    lap_ = 0, rank = first_rank_;
  }

  // Padding beyond the task's longest row gets its zeros, and costs no product and no exchange.
  template <class Output, class Step>
  FASTRNN_DEVICE void clear_the_rest(const Timeline& timeline, const Step& unit) {
    FASTRNN_NO_UNROLL
    for (int later = steps; !timeline.offsets && later < timeline.steps; ++later)
      for_each_lap([&]() FASTRNN_ALWAYS_INLINE { unit.store(Output{unit.position(rank, later)}); });
  }

  FASTRNN_DEVICE States state() const {
    States state;
    FASTRNN_UNROLL
    for (int i = 0; i < kStates; ++i) state[i] = kHasLaps ? word<float>(i) : held_[i];
    return state;
  }

  FASTRNN_DEVICE void keep(const States& state) {
    FASTRNN_UNROLL
    for (int i = 0; i < kStates; ++i) (kHasLaps ? word<float>(i) : held_[i]) = state[i];
  }

  FASTRNN_DEVICE int& flag() { return kHasLaps ? word<int>(kStates) : held_flag_; }

 private:
  // Inputs go to registers a turn or two early, which hides L2's latency, and to L2 this many steps
  // early, which hides memory's.
  static constexpr int kPrefetchSteps = 5;

  FASTRNN_DEVICE bool is_last_lap() const { return !kHasLaps || lap_ + 1 == laps_; }

  static FASTRNN_DEVICE int longest_row(const Job& job, const Member& member) {
    const Timeline& timeline = job.sweeps.timeline;
    const int end = minimum(member.first_rank + job.plan.laps * job.plan.rows, timeline.batch);
    int longest = 0;
    for (int rank = member.first_rank + thread_index() % kWarp; rank < end; rank += kWarp)
      longest = maximum(longest, timeline.ends[rank]);
    for (int mask = kWarp / 2; mask; mask /= 2)
      longest = maximum(longest, shuffle_xor(longest, mask));
    return longest;
  }

  static FASTRNN_DEVICE int stride_of(const Job& job, const Member& member) {
    return job.sweeps.of[member.direction].descending ? -1 : 1;
  }

  template <class T>
  FASTRNN_DEVICE T& word(int i) const {
    return (&in_shared<T>(carried_ +
                          lap_ * (kStates + 1) * 4 * kPersistentThreads))[i * kPersistentThreads];
  }

  const int stride_, rows_, laps_, first_rank_, carried_;
  int lap_ = 0, held_flag_ = 0;
  States held_{};
};

}  // namespace fastrnn::cuda
