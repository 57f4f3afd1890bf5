// A pass's phases, bound to the memory and the weights of one sweep.
#pragma once

#include <span>

#include "cpu/gemm/sums.h"
#include "cpu/rnn/weights.h"

namespace fastrnn::cpu {

template <class T>
struct BoundPhase : StageJob<T> {
  const Phase* phase;
  StageKernel<T> stage;
  const Linear<T>* linear;
  const View<T>*from, *to;
  bool adds;
};

template <class T>
class Phases {
 public:
  using List = std::span<const BoundPhase<T>>;

  struct Run {
    List phases;
    Index units = 0, cost = 0;  // as in a Segment
    bool whole_rows = false;
  };

  List start, before, after;
  std::span<const Run> segments;

  // Leaves out what this call does not need.
  Phases(const Sweep& sweep, const Kernels<T>& kernels, const StageContext<T>& context,
         const Weights<T>& weights, bool has_resets, Arena& arena)
      : program_(*sweep.program),
        kernels_(kernels),
        views_(context.views),
        params_(weights.params) {
    const Pass& pass = *sweep.pass;
    BoundPhase<T>* end = arena.array<BoundPhase<T>>(pass.start.size() + pass.before.size() +
                                                    pass.step.size() + pass.after.size());
    const Linear<T>* next_linear = weights.linears;
    const auto bind = [&](std::span<const Phase> phases) {
      const BoundPhase<T>* first = end;
      for (const Phase& phase : phases) {
        const Linear<T>* linear = phase.is_product() ? next_linear++ : nullptr;
        if (phase.only_with && !views_[phase.only_with].data) continue;
        if (phase.op == Op::kCarry && !has_resets) continue;
        *end++ = {{&context, phase.slots.data(), phase.mask, linear ? linear->units() : phase.units,
                   phase.code.data(), phase.code.data() + phase.code.size(), phase.registers},
                  &phase,
                  phase.op == Op::kStage         ? kernels.stages[phase.stage][program_.general]
                  : phase.op == Op::kInterpreted ? kernels.interpret
                                                 : nullptr,
                  linear,
                  &views_[phase.slots[kFrom]],
                  &views_[phase.slots[kTo]],
                  phase.slots[kAddend] != 0};
      }
      return List(first, end - first);
    };
    start = bind(pass.start);
    before = bind(pass.before);
    Run* runs = arena.array<Run>(pass.segments.size());
    segments = {runs, pass.segments.size()};
    for (const Segment& segment : pass.segments) {
      const List phases =
          bind({&pass.step[segment.first], std::size_t(segment.end - segment.first)});
      // A narrow layer's product may have its blocks joined.
      const bool joined = std::ranges::any_of(
          phases, [&](const BoundPhase<T>& bound) { return bound.units != segment.units; });
      *runs++ = {phases, segment.units, segment.cost, segment.whole_rows || joined};
    }
    after = bind(pass.after);
  }

  // Anything but a carry or a sum, on this thread.
  FASTRNN_INLINE void run(const BoundPhase<T>& bound, const Cursor& at, const Area& area,
                          const CacheHints<T>& hints = {}) const {
    if (bound.stage) return bound.stage(bound, at, area);
    if (!bound.linear) return reduce(*bound.phase, at, area);
    bound.linear->apply(kernels_, bound.from->at(at), bound.to->at(at), bound.adds, area, hints);
  }

  // The same on `count` rows at once, shared out.
  void run(const BoundPhase<T>& bound, const Cursor& at, Index count, const Position* tokens,
           const Executor<T>& executor) const {
    const Phase& phase = *bound.phase;
    if (bound.linear && program_.looks_up(phase)) {
      return bound.linear->look_up(executor, tokens, rows(phase, kTo, at), count);
    }
    if (!bound.linear && !bound.stage) {
      return executor.spread(count, phase.cost * phase.units,
                             [&](Index first, Index rows) { reduce(phase, at, {first, rows}); });
    }
    executor.tile(count, bound.units, phase.cost * phase.units / bound.units,
                  [&](Area area) { run(bound, at, area); });
  }

  // Adds the share of some positions to a parameter's gradient.
  void sum(const Phase& phase, const Cursor& at, const Position* tokens, const ChunkSums<T>& sums,
           T* total) const {
    sums.add(program_, phase, total, rows(phase, kFrom, at), rows(phase, kOther, at), tokens);
  }

  FASTRNN_INLINE Rows<T> rows(const Phase& phase, int slot, const Cursor& at) const {
    return views_[phase.slots[slot]].at(at);
  }

 private:
  // A row sum or a norm.
  void reduce(const Phase& phase, const Cursor& at, Area area) const {
    if (phase.op == Op::kRowSum) {
      return kernels_.row_sums(area.rows, program_.values[phase.slots[kFrom]].units,
                               rows(phase, kFrom, at).from(area.row),
                               rows(phase, kTo, at).from(area.row));
    }
    (phase.op == Op::kNorm ? kernels_.norm : kernels_.norm_grad)(
        {area.rows, program_.params[phase.weight].rows, rows(phase, kFrom, at).from(area.row),
         rows(phase, kTo, at).from(area.row), rows(phase, kOther, at).from(area.row),
         params_[phase.weight], phase.bias == kNone ? nullptr : params_[phase.bias]});
  }

  const Program& program_;
  const Kernels<T>& kernels_;
  const View<T>* views_;
  T* const* params_;
};

}  // namespace fastrnn::cpu
