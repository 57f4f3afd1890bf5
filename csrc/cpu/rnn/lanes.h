// Runs a narrow layer with batch rows in the lanes, so that a few units still fill each vector.
//
// At each step a value is [width, rows], in the memory that its rows would take. To a stage, that
// is one long row. A product has the weights on its left, as they lie.
#pragma once

#include <algorithm>

#include "cpu/gemm/sums.h"
#include "cpu/rnn/context.h"
#include "cpu/rnn/views.h"

namespace fastrnn::cpu {

template <class T>
class LaneRunner {
 public:
  LaneRunner(const CallContext<T>& call, const Sweep& sweep, const Weights<T>& weights,
             const PartialSums<T>* sums, Arena& arena)
      : call_(call),
        sweep_(sweep),
        params_(weights.params),
        sums_(sums),
        context_{place_values<T>(sweep, {call.kernels}, call.schedule, weights, arena, rows_),
                 nullptr, program_.activations},
        biases_(arena.array<T*>(program_.params.size())),
        ones_(arena.array<T>(rows_)),
        staged_(arena.rows<T>(call.schedule.max_chunk_rows, widest())) {
    std::fill_n(ones_, rows_, 1);
    for (std::size_t i = 0; i < program_.params.size() && !call.problem.backward; ++i) {
      const Param& param = program_.params[i];
      biases_[i] = param.columns ? nullptr : arena.array<T>(param.rows * rows_);
      for (Index j = 0; biases_[i] && j < param.rows; ++j) {
        std::fill_n(biases_[i] + j * rows_, rows_, params_[i][j]);
      }
    }
  }

  // Both passes must agree on it, since the records are in lanes too.
  bool suits(const Group& group) const {
    return group.slots && group.live(group.slots - 1) == rows_ && !call_.schedule.has_resets();
  }

  // `first` is whether no chunk has yet written the shard's sums.
  void run(const Group& group, Index shard, const Executor<T>& executor, bool& first) const {
    const Pass& pass = *sweep_.pass;
    copy_states(group, true);
    group.for_each_chunk(call_.plan.chunk_rows, descending_, [&](Chunk chunk) {
      executor.checkpoint();
      transfer(chunk, true);
      for (Index i = 0; i < chunk.slots; ++i) {
        const Index slot = chunk.nth_slot(i, descending_);
        const Cursor at = call_.cursor_at(group.offsets[slot], chunk,
                                          descending_ ? group.slots - 1 - slot : slot);
        for (const auto* phases : {&pass.before, &pass.step, &pass.after}) {
          for (const Phase& phase : *phases) run(phase, at);
        }
      }
      for (const Phase& phase : pass.after) {
        if (phase.is_sum()) sum(phase, chunk, sums_[phase.weight][shard], !first);
      }
      transfer(chunk, false);
      first = false;
    });
    if (!call_.problem.end.empty()) copy_states(group, false);
  }

 private:
  Index widest() const { return std::ranges::max(program_.values, {}, &Value::width).width(); }

  Index width(const Phase& phase, int slot) const {
    return program_.values[phase.slots[slot]].width();
  }

  Rows<T> lanes(const Phase& phase, int slot, const Cursor& at) const {
    return {context_.views[phase.slots[slot]].at(at).data, rows_};
  }

  FASTRNN_INLINE void run(const Phase& phase, const Cursor& at) const {
    if (phase.only_with && !context_.views[phase.only_with].data) return;
    if (phase.op == Op::kStage) {
      call_.kernels.stages[phase.stage][program_.general](
          {&context_, phase.slots.data(), kNone, phase.units}, at, {0, 1, 0, phase.units * rows_});
    } else if (phase.is_product()) {
      const Index columns = program_.params[phase.weight].columns;
      const Rows<T> to = lanes(phase, kTo, at);
      Rows<T> addend = phase.slots[kAddend] ? to : Rows<T>{};
      if (phase.bias != kNone) addend = Rows<T>{biases_[phase.bias], rows_}.from(phase.first_row);
      call_.kernels.multiply({width(phase, kTo), rows_, width(phase, kFrom),
                              Rows<T>{params_[phase.weight], columns}.from(phase.first_row),
                              call_.kernels.operand(lanes(phase, kFrom, at)), to, addend,
                              phase.op == Op::kBackProduct});
    }
  }

  void sum(const Phase& phase, Chunk chunk, T* total, bool add) const {
    if (!total) return;
    const Cursor at = call_.cursor_at(chunk.first, chunk);
    const Id other = phase.slots[kOther];
    const Index columns = other ? width(phase, kOther) : 1;
    call_.kernels.lane_sums({chunk.slots, rows_, width(phase, kFrom), columns,
                             context_.views[phase.slots[kFrom]].at(at),
                             other ? context_.views[other].at(at) : Rows<T>{ones_},
                             Rows<T>{total, columns}.from(phase.first_row), add});
  }

  // Arrays of another type, and dropout, pass through rows of our own.
  void copy(Rows<T> lanes, GatheredRows other, Index steps, Index width, bool reads,
            Copy rules = {}) const {
    const bool direct = other && other.dtype == kDTypeOf<T> && !rules.mask;
    rules.rows = steps * rows_, rules.width = width;
    rules.to = reads ? staged_ : other, rules.from = reads ? other : staged_;
    if (reads && !direct) call_.kernels.copy(rules);
    call_.kernels.lane_copy({steps, rows_, width, lanes, direct ? other : staged_, reads});
    if (!reads && !direct) call_.kernels.copy(rules);
  }

  // An input, or its gradient, keeps the usual rows at its home, for the other sweeps.
  void transfer(Chunk chunk, bool reads) const {
    const Cursor at = call_.cursor_at(chunk.first, chunk);
    const RandomMask dropout(call_.stack.dropout, call_.problem.seed, sweep_.layer);
    bool has_read_input = false;
    for (const Link& link : sweep_.links) {
      has_read_input |= link.kind == Link::kRead && link.value == program_.forward.input;
    }
    for (const Link& link : sweep_.links) {
      const bool is_home = link.kind == Link::kHome;
      if (is_home && std::ranges::count(program_.taped, link.value)) continue;
      const bool comes_in = is_home ? link.value == program_.forward.input && !has_read_input
                                    : link.kind == Link::kRead;
      if (comes_in != reads) continue;
      const Index width = program_.values[link.value].width();
      copy(context_.views[link.value].at(at), call_.schedule.rows_of(link.array).from(chunk.first),
           chunk.slots, width, reads,
           {.mask = link.dropped ? &dropout : nullptr,
            .positions = at.positions,
            .first_column = sweep_.direction * width});
    }
  }

  void copy_states(const Group& group, bool loads) const {
    const Problem& problem = call_.problem;
    for (std::size_t i = 0; i < program_.states.size(); ++i) {
      const Index width = program_.states[i].width;
      const Rows<T> state = context_.views[sweep_.pass->states[i].now].at(
          call_.cursor_at(0, {}, loads ? 0 : group.slots));
      GatheredRows own =
          call_.state_rows(loads ? problem.start[i] : problem.end[i], sweep_, width, group);
      if (i == 0 && sweep_.is_top && problem.last && loads == problem.backward) {
        const GatheredRows last = call_.last_rows(sweep_, width, group);
        if (loads) {
          call_.kernels.copy({rows_, width, staged_, own});
          own = staged_;
          call_.kernels.copy({rows_, width, staged_, last, true});
        } else {
          copy(state, last, 1, width, false);
        }
      }
      copy(state, own, 1, width, loads);
    }
  }

  const CallContext<T>& call_;
  const Sweep& sweep_;
  const Program& program_ = *sweep_.program;
  const Index rows_ = call_.plan.group_rows;
  const bool descending_ = sweep_.descending;
  T* const* params_;
  const PartialSums<T>* sums_;
  const StageContext<T> context_;
  T** biases_;  // of each parameter that is one, for every row
  T* ones_;
  Rows<T> staged_;
};

}  // namespace fastrnn::cpu
