// What all the sweeps of a call share.
#pragma once

#include "core/layers.h"
#include "cpu/rnn/schedule.h"
#include "cpu/runtime/kernels.h"

namespace fastrnn::cpu {

template <class T>
struct CallContext {
  const Stack& stack;
  const Problem& problem;
  const Kernels<T>& kernels;
  const Plan& plan;
  const Schedule& schedule;
  const Position* tokens;  // for each position, the row of a table that it picks

  Cursor cursor_at(Index position, Chunk chunk, Index turn = 0) const {
    const Index now = turn % 2 * schedule.max_group_rows;
    return {
        {0, position, position - chunk.first + chunk.scratch, now, schedule.max_group_rows - now},
        schedule.positions + position};
  }

  // The group's rows of that sweep in a [L*D,B,width].
  GatheredRows state_rows(Dense states, const Sweep& sweep, Index width, const Group& group) const {
    return {states.rows(width).from(sweep.index * problem.batch * width), group.members};
  }

  GatheredRows last_rows(const Sweep& sweep, Index width, const Group& group) const {
    return {problem.last.rows(stack.output_width()).from(sweep.direction * width), group.members};
  }
};

}  // namespace fastrnn::cpu
