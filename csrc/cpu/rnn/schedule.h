// The order in which live steps are computed. Padding never reaches a kernel.
//
// The batch is cut into shards of about equal work, and each shard's rows, longest first, into
// groups. Slot s of a group holds the s-th live step of each row that has one, so the rows of a
// slot are always the group's first few. Positions are numbered group by group, slot by slot, and
// every buffer between layers and on the tape has one row per position.
#pragma once

#include <span>

#include "cpu/rnn/timeline.h"
#include "cpu/runtime/plan.h"

namespace fastrnn::cpu {

// A run of slots, which are positions [first, first + count).
struct Chunk {
  Index slot, slots, first, count;
  Index scratch = 0;  // its first row, among those of the values that last for a chunk

  Index nth_slot(Index i, bool descending) const { return slot + (descending ? slots - 1 - i : i); }
};

struct Group {
  Index rows, slots;
  const Position* members;  // [rows], with step 0
  const Index* offsets;     // [slots + 1]: each slot's first position

  Index live(Index slot) const { return slot < slots ? offsets[slot + 1] - offsets[slot] : 0; }

  // Visits chunks of nearly equal size, each below chunk_rows + rows positions.
  template <class Visit>
  void for_each_chunk(Index chunk_rows, bool descending, const Visit& visit) const {
    if (slots == 0) return;
    const Index total = offsets[slots] - offsets[0];
    const Index target = total <= chunk_rows ? total : ceil_div(total, ceil_div(total, chunk_rows));
    for (Index edge = descending ? slots : 0; descending ? edge > 0 : edge < slots;) {
      Index low = edge, high = edge;
      while (offsets[high] - offsets[low] < target && (descending ? low > 0 : high < slots)) {
        descending ? --low : ++high;
      }
      visit(Chunk{low, high - low, offsets[low], offsets[high] - offsets[low]});
      edge = descending ? low : high;
    }
  }
};

class Schedule {
 public:
  Index count;          // of positions
  Position* positions;  // [count]
  Index max_group_rows = 0, max_chunk_rows = 0;
  int chunks_at_once;  // in a sweep

  Schedule(const Timeline& timeline, const Plan& plan, const Padding& padding, Arena& arena);

  bool has_resets() const { return starts_; }

  // An array's row for each position.
  GatheredRows rows_of(const Sequence& array) const {
    const bool packed = array.order == Sequence::kPacked;
    return {array, array.order == Sequence::kOwn ? nullptr : packed ? packed_rows_ : positions};
  }

  // A row's `slot`-th live step.
  Index step_of(Index row, Index slot) const {
    return live_steps_ ? live_steps_[row][slot] / 2 : slot;
  }

  std::span<const Group> groups(Index shard) const {
    return {groups_ + first_group_[shard], groups_ + first_group_[shard + 1]};
  }

  // Calls visit(row) for each of the group's rows in [begin, end) that starts a segment at `slot`.
  template <class Visit>
  void for_each_start(const Group& group, Index slot, Index begin, Index end,
                      const Visit& visit) const {
    if (!starts_) return;
    for (Index row = begin; row < smaller(end, group.live(slot)); ++row) {
      if (starts_[group.offsets[slot] + row]) visit(row);
    }
  }

 private:
  Group lay_out(const Timeline& timeline, const Position* members, Index rows, Index first,
                Arena& arena);

  void place_packed_rows(const Timeline& timeline, const Padding& padding, Arena& arena);

  const std::uint32_t** live_steps_ = nullptr;  // [B]: each row's part of the timeline's
  Position* packed_rows_ = nullptr;             // [count]
  bool* starts_ = nullptr;                      // [count]
  Group* groups_;
  Index* first_group_;  // [shards + 1]
};

}  // namespace fastrnn::cpu
