// The positions of a call, step by step. Where the host knows the rows' lengths, it ranks the rows
// longest first, and only live steps get a position. Otherwise all do, and flags tell them apart.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/stack.h"
#include "cuda/runtime/launch.h"

namespace fastrnn::cuda {

// One byte for each position.
enum Flag : std::uint8_t {
  kLive = 1,
  kStartsSegment = 2,  // other than the row's first
  kEndsSegment = 4,    // other than its last
  kInvalid = 8,        // the row's length is out of range, so its input reads as NaN
};

// As kernels see it.
struct Timeline {
  int batch, steps, count;
  const int* offsets;  // [T + 1]: each step's first position; null if each has B
  const Index* order;  // [B]: the row of each rank; null if they are the same
  std::uint8_t* flags;
  std::uint8_t* drops_initial;  // [B] by rank: a reset comes before the row's first live step
  std::int32_t* ends;           // [B] by rank: the step after the row's last live one
  Position* places;             // the row and step of each position

  // -1 if there is none.
  FASTRNN_DEVICE int position(int rank, int step) const {
    return offsets ? packed_position(rank, step) : step * batch + rank;
  }

  FASTRNN_DEVICE int packed_position(int rank, int step) const {
    const int at = offsets[step] + rank, end = offsets[step + 1];
    return at | -int(at >= end);
  }

  // A packed batch's order may come from the device unchecked.
  FASTRNN_DEVICE int row_of(int rank) const {
    return order ? int(smaller(larger(order[rank], 0), batch - 1)) : rank;
  }

  FASTRNN_DEVICE int step_of(int at) const {
    if (!offsets) return at / batch;
    return partition_point(steps, [&](int step) { return offsets[step + 1] <= at; });
  }

  FASTRNN_INLINE int step_at(int turn, bool descending) const {
    return descending ? steps - 1 - turn : turn;
  }
};

// The flag of the boundary that a sweep crosses after a step.
FASTRNN_INLINE int boundary_after(bool descending) {
  return descending ? kStartsSegment : kEndsSegment;
}

class HostTimeline {
 public:
  Timeline device{};  // without flags and places, which `Describe` fills

  HostTimeline(Call& call, const Problem& problem) {
    const Padding& padding = problem.padding;
    const Index* order = padding.order;
    Index steps = problem.steps, count = problem.batch * steps;
    if (padding.batch_sizes) {
      count_up(padding.batch_sizes, steps);
    } else if (padding.lengths && padding.lengths_on_host && problem.batch) {
      order = rank_rows(call, {padding.lengths, std::size_t(problem.batch)}, steps);
    }
    if (!offsets_.empty()) steps = offsets_.size() - 1, count = offsets_.back();
    if (count > INT32_MAX)
      throw std::length_error("on a GPU, x must have fewer than 2**31 positions");
    const std::vector<int> narrow(offsets_.begin(), offsets_.end());
    device = {int(problem.batch), int(steps), int(count),
              narrow.empty() ? nullptr : call.upload(narrow.data(), narrow.size()), order};
  }

  Index first(int step) const {
    return device.offsets ? offsets_[step] : Index(step) * device.batch;
  }
  Index rows(int step) const { return first(step + 1) - first(step); }

 private:
  void count_up(const Index* sizes, Index steps) {
    offsets_.assign(steps + 1, 0);
    std::partial_sum(sizes, sizes + steps, offsets_.begin() + 1);
  }

  const Index* rank_rows(Call& call, std::span<const Index> given, Index steps) {
    std::vector<Index> lengths(given.begin(), given.end()), order(given.size());
    for (Index& length : lengths) length = std::clamp<Index>(length, 0, steps);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](Index a, Index b) { return lengths[a] > lengths[b]; });
    std::vector<Index> sizes(lengths[order[0]]);
    for (Index step = 0, rows = order.size(); step < Index(sizes.size()); ++step) {
      while (lengths[order[rows - 1]] <= step) --rows;
      sizes[step] = rows;
    }
    count_up(sizes.data(), sizes.size());
    return call.upload(order.data(), order.size());
  }

  std::vector<Index> offsets_;
};

// One row's live steps and resets.
struct RowHistory {
  const Timeline& timeline;
  const Padding& padding;  // with no lengths that are on the host
  int rank, row;

  FASTRNN_DEVICE bool is_live(int step) const {
    return timeline.position(rank, step) >= 0 && padding.is_live(row, step);
  }

  // The first live step from `step` on, in that direction; or the first beyond the ends.
  FASTRNN_DEVICE int next_live(int step, int direction) const {
    while (step >= 0 && step < timeline.steps && !is_live(step)) step += direction;
    return step;
  }

  FASTRNN_DEVICE int end() const {
    if (padding.lengths) return has_bad_length() ? timeline.steps : int(padding.lengths[row]);
    if (!timeline.offsets) return next_live(timeline.steps - 1, -1) + 1;
    return partition_point(timeline.steps,
                           [&](int step) { return timeline.position(rank, step) >= 0; });
  }

  FASTRNN_DEVICE bool has_bad_length() const {
    return padding.lengths && (padding.lengths[row] < 0 || padding.lengths[row] > timeline.steps);
  }

  // Whether a reset lies after one live step, up to the next one. A reset on padding waits.
  FASTRNN_DEVICE bool resets_between(int before, int step) const {
    bool found = false;
    while (step < timeline.steps && step > before)
      found |= *padding.reset.at<std::uint8_t>(row, step--);
    return found;
  }

  FASTRNN_DEVICE int flag(int step) const {
    if (has_bad_length()) return kLive | kInvalid;
    if (!is_live(step)) return 0;
    if (!padding.reset) return kLive;
    const int before = next_live(step - 1, -1);
    return kLive | (before >= 0 && resets_between(before, step) ? kStartsSegment : 0) |
           (resets_between(step, next_live(step + 1, 1)) ? kEndsSegment : 0);
  }
};

// Fills the places and, going forward, the flags and ends. Going backward those come from the tape.
struct Describe {
  Timeline timeline;
  Padding padding;
  bool forward;

  Describe(const Timeline& timeline, const Problem& problem)
      : timeline(timeline), padding(problem.padding), forward(!problem.backward) {
    if (padding.lengths_on_host) padding.lengths = nullptr;
  }

  FASTRNN_INLINE Index threads() const { return larger(timeline.count, timeline.batch); }

  FASTRNN_DEVICE void operator()(int at) const {
    if (forward && at < timeline.batch) {
      timeline.ends[at] = history_of(at).end();
      timeline.drops_initial[at] = drops_initial(at);
    }
    if (at >= timeline.count) return;
    const int step = timeline.step_of(at);
    const RowHistory history = history_of(at - timeline.position(0, step));
    timeline.places[at] = {history.row, step};
    if (forward) timeline.flags[at] = history.flag(step);
  }

  // Other threads of the same launch may ask.
  FASTRNN_DEVICE bool drops_initial(int rank) const {
    if (!forward) return timeline.drops_initial[rank];
    const RowHistory history = history_of(rank);
    return padding.reset && history.resets_between(-1, history.next_live(0, 1));
  }

  FASTRNN_DEVICE RowHistory history_of(int rank) const {
    return {timeline, padding, rank, timeline.row_of(rank)};
  }
};

}  // namespace fastrnn::cuda
