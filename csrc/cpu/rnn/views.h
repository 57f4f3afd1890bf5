// Finds a place for each of a sweep's values. Those that this call does not need get none.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu/rnn/schedule.h"
#include "cpu/rnn/weights.h"

namespace fastrnn::cpu {

// With `lanes`, each block holds that many rows: see lanes.h.
template <class T>
const View<T>* place_values(const Sweep& sweep, const Layout<T>& layout, const Schedule& schedule,
                            const Weights<T>& weights, Arena& arena, Index lanes = 0) {
  const std::vector<Value>& values = sweep.program->values;
  View<T>* views = arena.array<View<T>>(values.size());
  std::uninitialized_value_construct_n(views, values.size());
  const auto pitch = [&](Id id) {
    return lanes ? values[id].units * lanes : layout.pitch(values[id]);
  };
  const auto scratch = [&](Id id, Index count, Cursor::Counter counter) {
    const Rows<T> rows = arena.rows<T>(count, layout.stride(layout.width(values[id])));
    views[id] = {rows.data, rows.stride, pitch(id), counter};
  };
  const auto temporary = [&](Id id) {
    if (views[id].data) return;
    values[id].by_position
        ? scratch(id, schedule.chunks_at_once * schedule.max_chunk_rows, Cursor::kInChunk)
        : scratch(id, schedule.max_group_rows, Cursor::kInGroup);
  };

  T* record = nullptr;
  for (const Link& link : sweep.links) {
    if (link.kind != Link::kHome) continue;
    T* data = as<T>(link.array.data);
    if (lanes) {
      if (link.value == sweep.program->taped[0]) record = data;
      if (!std::ranges::count(sweep.program->taped, link.value)) continue;
      data = record + (data - record) * lanes;
    }
    views[link.value] = {data, link.array.row_stride, pitch(link.value), Cursor::kInSchedule};
  }
  for (const Link& link : sweep.links) temporary(link.value);
  for (Id id : sweep.pass->temporaries) temporary(id);
  // Every task of a step reads all of the old state while it writes its own part of the new one.
  for (const Carried state : sweep.pass->states) {
    scratch(state.now, 2 * schedule.max_group_rows, Cursor::kNowRows);
    (views[state.next] = views[state.now]).counter = Cursor::kNextRows;
  }
  for (Id id : sweep.program->aliases) {
    const Value& value = values[id];
    if (value.param != kNone) views[id] = {weights.params[value.param], 0, value.units};
    if (!views[value.whole].data) continue;
    (views[id] = views[value.whole]).data += value.first_block * views[value.whole].pitch;
  }
  return views;
}

}  // namespace fastrnn::cpu
