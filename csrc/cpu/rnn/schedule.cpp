#include "cpu/rnn/schedule.h"

#include <algorithm>
#include <numeric>

namespace fastrnn::cpu {

Schedule::Schedule(const Timeline& timeline, const Plan& plan, const Padding& padding, Arena& arena)
    : count(timeline.positions),
      positions(arena.array<Position>(count)),
      chunks_at_once(plan.split == Split::kPipeline ? kParts : 1),
      groups_(arena.array<Group>(timeline.batch / plan.group_rows + plan.shards)),
      first_group_(arena.array<Index>(plan.shards + 1)) {
  if (const std::uint32_t* next = timeline.live_steps) {
    starts_ = arena.array<bool>(count);
    live_steps_ = arena.array<const std::uint32_t*>(timeline.batch);
    for (Index row = 0; row < timeline.batch; next += timeline.lengths[row++])
      live_steps_[row] = next;
  }
  Position* members = arena.array<Position>(timeline.batch);
  const std::int32_t* lengths = timeline.lengths;
  Index row = 0, assigned = 0, placed = 0, made = 0;

  for (Index shard = 0; shard < plan.shards; ++shard) {
    // Neighbouring rows stay together, so two threads seldom write one cache line of y.
    const Index begin = row;
    const double quota = double(count) * (shard + 1) / plan.shards;
    for (; row < timeline.batch && assigned + lengths[row] / 2.0 <= quota; ++row) {
      members[row] = {std::int32_t(row), 0};
      assigned += lengths[row];
    }
    if (!timeline.is_full()) {
      std::sort(members + begin, members + row, [&](Position a, Position b) {
        return lengths[a.row] != lengths[b.row] ? lengths[a.row] > lengths[b.row] : a.row < b.row;
      });
    }

    first_group_[shard] = made;
    const Index rows = row - begin, parts = ceil_div(rows, plan.group_rows);
    for (Index part = 0; part < parts; ++part) {
      const auto start = [&](Index i) {
        return plan.in_lanes ? smaller(i * plan.group_rows, rows) : rows * i / parts;
      };
      const Index first = start(part), size = start(part + 1) - first;
      const Group group = groups_[made++] =
          lay_out(timeline, members + begin + first, size, placed, arena);
      const Index held = group.offsets[group.slots] - placed;
      placed += held;
      max_group_rows = larger(max_group_rows, size);
      max_chunk_rows = larger(max_chunk_rows, smaller(held, plan.chunk_rows + size));
    }
  }
  first_group_[plan.shards] = made;
  if (starts_ && std::find(starts_, starts_ + count, true) == starts_ + count) starts_ = nullptr;
  if (padding.batch_sizes) place_packed_rows(timeline, padding, arena);
}

void Schedule::place_packed_rows(const Timeline& timeline, const Padding& padding, Arena& arena) {
  std::int32_t* ranks = arena.array<std::int32_t>(timeline.batch);
  for (std::int32_t rank = 0; rank < timeline.batch; ++rank) {
    ranks[padding.order ? padding.order[rank] : rank] = rank;
  }
  Index* first_rows = arena.array<Index>(timeline.steps);
  std::exclusive_scan(padding.batch_sizes, padding.batch_sizes + timeline.steps, first_rows,
                      Index(0));
  packed_rows_ = arena.array<Position>(count);
  for (Index i = 0; i < count; ++i) {
    packed_rows_[i] = {
        std::int32_t(smaller(first_rows[positions[i].step] + ranks[positions[i].row], count - 1))};
  }
}

Group Schedule::lay_out(const Timeline& timeline, const Position* members, Index rows, Index first,
                        Arena& arena) {
  const Index slots = timeline.lengths[members[0].row];
  Index* offsets = arena.array<Index>(slots + 1);
  offsets[0] = first;
  for (Index slot = 0, live = rows; slot < slots; ++slot) {
    while (timeline.lengths[members[live - 1].row] <= slot) --live;
    offsets[slot + 1] = offsets[slot] + live;
  }

  for (std::int32_t slot = 0; slot < slots; ++slot) {
    const Index live = offsets[slot + 1] - offsets[slot];
    Position* own = positions + offsets[slot];
    for (Index i = 0; i < live; ++i) own[i] = {members[i].row, slot};
    for (Index i = 0; live_steps_ && i < live; ++i) {
      const std::uint32_t entry = live_steps_[members[i].row][slot];
      own[i].step = entry / 2;
      starts_[offsets[slot] + i] = entry % 2;
    }
  }
  return {rows, slots, members, offsets};
}

}  // namespace fastrnn::cpu
