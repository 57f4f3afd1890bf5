// Runs one pass of one direction of one layer, a group of rows at a time.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/rnn/context.h"
#include "cpu/rnn/phases.h"
#include "cpu/rnn/views.h"

namespace fastrnn::cpu {

template <class T>
class SweepRunner {
  using Run = typename Phases<T>::Run;

 public:
  // `sums` has the gradient of each parameter.
  SweepRunner(const CallContext<T>& call, const Sweep& sweep, const Weights<T>& weights,
              const PartialSums<T>* sums, Arena& arena)
      : call_(call),
        sweep_(sweep),
        sums_(sums),
        descending_(sweep.descending),
        context_{place_values<T>(sweep, {call.kernels}, call.schedule, weights, arena),
                 draw_masks(arena), sweep.program->activations, sweep.direction, call.problem.seed},
        phases_(sweep, call.kernels, context_, weights, call.schedule.has_resets(), arena) {
    // In a listed program, other results may follow from a state's gradient.
    if (call.problem.end.empty() && !sweep.program->interpreted) {
      unwanted_ = &context_.views[sweep.pass->states[0].next];
    }
    if (sweep.program->taped.empty()) return;
    const View<T>& first = context_.views[sweep.program->taped[0]];
    if (first.counter == Cursor::kInSchedule) records_ = {first.data, first.stride};
  }

  SweepRunner(const SweepRunner&) = delete;

  // `first` is whether no chunk has yet written the shard's sums.
  void run(const Group& group, Index shard, const Executor<T>& executor, bool& first) const {
    begin(group);
    group.for_each_chunk(call_.plan.chunk_rows, descending_, [&](Chunk chunk) {
      const ChunkSums<T> sums{executor, chunk.count, std::exchange(first, false)};
      for (int part = 0; part < kParts; ++part) run(Part(part), group, chunk, shard, sums);
    });
    end(group);
  }

  // The pieces of that, for a pipeline.

  bool is_descending() const { return descending_; }

  void begin(const Group& group) const {
    load_states(group);
    for (const BoundPhase<T>& phase : phases_.start) {
      phases_.run(phase, {{}, group.members}, {0, group.rows, 0, phase.units});
    }
  }

  void run(Part part, const Group& group, Chunk chunk, Index shard,
           const ChunkSums<T>& sums) const {
    if (part == Part::kBefore) {
      transfer(Link::kRead, chunk, sums.executor);
      run_hoisted(phases_.before, chunk, shard, sums);
    } else if (part == Part::kSteps) {
      run_steps(group, chunk, sums.executor);
    } else {
      run_hoisted(phases_.after, chunk, shard, sums);
      transfer(Link::kWrite, chunk, sums.executor);
    }
  }

  void end(const Group& group) const {
    if (!call_.problem.end.empty()) store_states(group);
  }

  // For a shard that has no chunk.
  void zero_sums(Index shard, const Executor<T>& executor) const {
    for (std::size_t i = 0; sums_ && i < sweep_.program->params.size(); ++i) {
      sums_[i].zero(shard, executor);
    }
  }

 private:
  struct Step {
    Cursor cursor;
    Index slot, rows = 0;
    Index prefetched, prefetched_rows;  // the positions whose records are needed next
    const View<T>* unread = nullptr;    // no product needs to write it
  };

  // A billion weights, which take about a tenth of a second to come from memory.
  static constexpr Index kGrainsPerCheckpoint = 7000;
  static constexpr Index kMaxSequenceWeights = 8 << 10;  // they stay in L1
  static constexpr Index kAllColumns = INT32_MAX;

  const RandomMask* draw_masks(Arena& arena) const {
    const std::vector<MaskRule>& rules = sweep_.program->masks;
    RandomMask* masks = rules.empty() ? nullptr : arena.array<RandomMask>(rules.size());
    for (std::size_t i = 0; i < rules.size(); ++i) {
      masks[i] = {rules[i], call_.problem.seed, sweep_.layer};
    }
    return masks;
  }

  // Around the steps.

  void transfer(Link::Kind kind, Chunk chunk, const Executor<T>& executor) const {
    for (const Link& link : sweep_.links) {
      if (link.kind != kind) continue;
      const Value& value = sweep_.program->values[link.value];
      const View<T>& view = context_.views[link.value];
      const Cursor at = call_.cursor_at(chunk.first, chunk);
      const GatheredRows own = view.at(at),
                         other = call_.schedule.rows_of(link.array).from(chunk.first);
      const RandomMask dropout =
          link.dropped ? RandomMask(call_.stack.dropout, call_.problem.seed, sweep_.layer)
                       : RandomMask();
      executor.copy({.rows = chunk.count,
                     .width = (value.blocks - 1) * view.pitch + value.units,
                     .to = kind == Link::kRead ? own : other,
                     .from = kind == Link::kRead ? other : own,
                     .mask = link.dropped ? &dropout : nullptr,
                     .positions = at.positions,
                     .first_column = sweep_.direction * value.units});
    }
  }

  void run_hoisted(typename Phases<T>::List list, Chunk chunk, Index shard,
                   const ChunkSums<T>& sums) const {
    const Cursor at = call_.cursor_at(chunk.first, chunk);
    const Position* tokens = call_.tokens ? call_.tokens + chunk.first : nullptr;
    for (const BoundPhase<T>& bound : list) {
      const Phase& phase = *bound.phase;
      if (!phase.is_sum()) {
        phases_.run(bound, at, chunk.count, tokens, sums.executor);
      } else if (T* total = sums_[phase.weight][shard]) {
        if (sums.first && sweep_.program->looks_up(phase))
          sums_[phase.weight].zero(shard, sums.executor);
        phases_.sum(phase, at, tokens, sums, total);
      }
    }
  }

  // The states.

  Rows<T> state_at(std::size_t i, Index turn) const {
    return context_.views[sweep_.pass->states[i].now].at(call_.cursor_at(0, {}, turn));
  }

  void load_states(const Group& group) const {
    // Descending, a short row joins late, and finds its state in whichever set of rows is current.
    const bool joins_late = descending_ && group.slots && group.live(group.slots - 1) < group.rows;
    for (std::size_t i = 0; i < sweep_.pass->states.size(); ++i) {
      const Index width = sweep_.program->states[i].width;
      for (int turn = 0; turn <= joins_late; ++turn) {
        const Rows<T> state = state_at(i, turn);
        call_.kernels.copy({group.rows, width, state,
                            call_.state_rows(call_.problem.start[i], sweep_, width, group)});
        if (i == 0 && sweep_.is_top && call_.problem.backward && call_.problem.last) {
          call_.kernels.copy(
              {group.rows, width, state, call_.last_rows(sweep_, width, group), true});
        }
        if (!descending_) reset(group, 0, state, {0, group.rows, 0, width});
      }
    }
  }

  void store_states(const Group& group) const {
    // Ascending, a short row leaves its state where its last step wrote it.
    for (Index steps = group.slots, row = 0, end; row < group.rows; --steps, row = end) {
      end = descending_ || steps == 0 ? group.rows : group.live(steps - 1);
      for (std::size_t i = 0; end > row && i < sweep_.pass->states.size(); ++i) {
        const Index width = sweep_.program->states[i].width;
        const Rows<T> state = state_at(i, steps).from(row);
        call_.kernels.copy({end - row, width,
                            call_.state_rows(call_.problem.end[i], sweep_, width, group).from(row),
                            state});
        if (i == 0 && sweep_.is_top && !call_.problem.backward && call_.problem.last) {
          call_.kernels.copy(
              {end - row, width, call_.last_rows(sweep_, width, group).from(row), state});
        }
      }
    }
  }

  // Zeroes the rows of a state that a reset keeps from crossing the boundary before `slot`. A
  // reversed sweep ends at the first boundary, so a reset there drops nothing.
  void reset(const Group& group, Index slot, Rows<T> state, Area area) const {
    if (slot == 0 && sweep_.reversed) return;
    call_.schedule.for_each_start(group, slot, area.row, area.row + area.rows, [&](Index row) {
      std::memset(state[row] + area.column, 0, area.columns * sizeof(T));
    });
  }

  // The steps.

  // Returns false unless the step is narrow, and only a product and a cell.
  bool run_as_sequence(const Group& group, Chunk chunk, const Executor<T>& executor) const {
    const Program& program = *sweep_.program;
    if (!program.simple || program.general || !program.masks.empty() || call_.problem.backward ||
        call_.schedule.has_resets() || sweep_.pass->step_weights > kMaxSequenceWeights) {
      return false;
    }
    const auto kernel = call_.kernels.sequences[program.simple->cell];
    const Linear<T>& linear = *phases_.segments[0].phases[0].linear;
    const auto is_wanted = [&](Id id) { return context_.views[id].data != nullptr; };
    if (!kernel || linear.matrix().layout != Matrix<T>::kStrips ||
        std::ranges::any_of(std::span(sweep_.pass->outputs).subspan(1), is_wanted)) {
      return false;
    }
    executor.checkpoint();
    kernel({{&context_, program.simple->slots.data(), kNone, program.units},
            linear.matrix(),
            linear.bias(),
            linear.all_columns(),
            chunk.slots,
            descending_},
           step_at(group, chunk, 0).cursor);
    return true;
  }

  // Only very large weights, which every step reads whole, need checkpoints within a chunk.
  void run_steps(const Group& group, Chunk chunk, const Executor<T>& executor) const {
    if (group.rows == 1 && run_as_sequence(group, chunk, executor)) return;
    const Index units = sweep_.program->units, weights = larger(sweep_.pass->step_weights, units);
    const Index most =
        larger(1, kGrainsPerCheckpoint * smaller(call_.plan.grain, INT32_MAX) / weights);
    for (Index done = 0; done < chunk.slots; done += most) {
      executor.checkpoint();
      const Index end = smaller(done + most, chunk.slots);
      const Index rows = group.live(chunk.nth_slot(descending_ ? end - 1 : done, descending_));
      executor.in_lockstep(rows, units, weights / units, [&, done, end](const Executor<T>& member) {
        run_steps(group, chunk, done, end, member);
      });
    }
  }

  void run_steps(const Group group, Chunk chunk, Index first, Index end,
                 const Executor<T>& executor) const {
    const bool overlaps = sweep_.pass->overlaps;
    const Run &head = phases_.segments.front(), &tail = phases_.segments.back();
    Step previous;
    for (Index i = first; i < end; ++i) {
      const Step step = step_at(group, chunk, i);
      if (overlaps) {
        const Run both{{}, tail.units, tail.cost + head.cost, tail.whole_rows};
        share_out(both, larger(previous.rows, step.rows), executor, [&](Area area) {
          run(tail, group, previous, area);
          run(head, group, step, area);
        });
        previous = step;
      }
      for (std::size_t s = overlaps; s < phases_.segments.size() - overlaps; ++s) {
        const Run& segment = phases_.segments[s];
        share_out(segment, step.rows, executor,
                  [&](Area area) { run(segment, group, step, area); });
      }
    }
    share_out(tail, previous.rows, executor, [&](Area area) { run(tail, group, previous, area); });
  }

  FASTRNN_INLINE Step step_at(const Group& group, Chunk chunk, Index i) const {
    const Index slot = chunk.nth_slot(i, descending_);
    // A backward step ends with its product, so what that can fetch is the next step's.
    const bool ahead = call_.problem.backward && i + 1 < chunk.slots;
    const Index prefetched = ahead ? chunk.nth_slot(i + 1, descending_) : slot;
    const Index turn = descending_ ? group.slots - 1 - slot : slot;
    return {call_.cursor_at(group.offsets[slot], chunk, turn),
            slot,
            group.live(slot),
            group.offsets[prefetched],
            group.live(prefetched),
            turn + 1 == group.slots ? unwanted_ : nullptr};
  }

  // It returns when all its tasks have ended; there is no other synchronisation.
  template <class Task>
  FASTRNN_INLINE void share_out(const Run& segment, Index rows, const Executor<T>& executor,
                                const Task& task) const {
    if (!segment.whole_rows) return executor.tile(rows, segment.units, segment.cost, task);
    executor.spread(rows, segment.units * segment.cost,
                    [&](Index row, Index count) { task(Area{row, count, 0, kAllColumns}); });
  }

  FASTRNN_INLINE void run(const Run& segment, const Group& group, const Step& step,
                          Area whole) const {
    if (whole.row >= step.rows) return;
    for (const BoundPhase<T>& bound : segment.phases) {
      const Area area = whole.within(step.rows, bound.units);
      if (bound.stage) {
        bound.stage(bound, step.cursor, area);
      } else if (bound.phase->op == Op::kCarry) {
        reset(group, step.slot + !descending_, bound.to->at(step.cursor), area);
      } else if (bound.to != step.unread) {
        phases_.run(bound, step.cursor, area, hints(step, area, bound.units));
      }
    }
  }

  // A product fetches the tape's records meanwhile, unless threads share them.
  FASTRNN_INLINE CacheHints<T> hints(const Step& step, Area area, Index units) const {
    const bool odd = step.slot % 2;
    if (!records_ || area.columns < units) return {.descending = odd};
    const Index end = smaller(area.row + area.rows, step.prefetched_rows);
    return {records_[step.prefetched + smaller(area.row, end)], records_[step.prefetched + end],
            odd};
  }

  const CallContext<T>& call_;
  const Sweep& sweep_;
  const PartialSums<T>* sums_;
  const bool descending_;
  const StageContext<T> context_;
  const Phases<T> phases_;
  Rows<T> records_;
  const View<T>* unwanted_ = nullptr;  // the gradient that the last step would leave in h
};

}  // namespace fastrnn::cpu
