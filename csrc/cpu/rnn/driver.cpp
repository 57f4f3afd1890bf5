// A pass over a stack: its plan and its tape, and then each layer's sweeps, shard by shard.
#include <algorithm>
#include <optional>

#include "cpu/backend.h"
#include "cpu/rnn/fingerprint.h"
#include "cpu/rnn/lanes.h"
#include "cpu/rnn/pipeline.h"
#include "cpu/rnn/tape.h"
#include "cpu/runtime/isa.h"

namespace fastrnn::cpu {
namespace {

template <class T>
struct FrozenWeights : Frozen {
  const Kernels<T>& kernels;  // the packing is theirs
  Arena arena{Arena::kLasting};
  std::vector<Weights<T>> sweeps;

  FrozenWeights(const Stack& stack, std::span<const Dense> params, Precision precision)
      : kernels(kernels_for<T>(precision, stack.first.units)) {
    Team alone;
    const Executor<T> executor(kernels, alone, Plan{.threads = 1});
    const std::size_t each = stack.first.params.size();
    for (int sweep = 0; sweep < stack.sweeps(); ++sweep) {
      const Program& program = stack.program(sweep / stack.directions());
      sweeps.emplace_back(program, program.forward, params.subspan(sweep * each, each), false,
                          Packing{true, true, true}, executor, arena);
    }
  }
};

// What core/layers.h calls.
template <class T>
struct Driver {
  const CallContext<T>& call;
  const FrozenWeights<T>* frozen;
  const Executor<T>& executor;
  Arena& arena;
  std::vector<Sweep> waiting = {};  // for a pipeline

  static DType stored_type() { return kDTypeOf<T>; }

  Sequence buffer(Index width) const {
    const Rows<T> rows = arena.rows<T>(call.schedule.count, call.kernels.stride(width));
    return Sequence::own(rows.data, rows.stride, kDTypeOf<T>);
  }

  void add(const Sequence& to, const Sequence& from, Index width) const {
    const Schedule& schedule = call.schedule;
    executor.copy({schedule.count, width, schedule.rows_of(to), schedule.rows_of(from), true});
  }

  void run(std::span<const Sweep> sweeps) {
    if (call.plan.split == Split::kPipeline) return waiting.push_back(sweeps[0]);
    const Index shards = call.plan.shards;
    Arena common;
    std::optional<Weights<T>> shared[2];
    PartialSums<T>* sums[2] = {};
    for (const Sweep& sweep : sweeps) {
      if (call.plan.share_packed) shared[sweep.direction] = weights_for(sweep, executor, common);
      if (call.problem.backward) sums[sweep.direction] = start_sums(sweep, common);
    }
    executor.for_each(
        call.plan.split, sweeps.size() * shards, [&](Index i, const Executor<T>& own) {
          const Sweep& sweep = sweeps[i >= shards];
          Arena scratch;
          const auto& ready = shared[sweep.direction];
          const Weights<T> weights = ready ? *ready : weights_for(sweep, own, scratch);
          run_shard(sweep, weights, sums[sweep.direction], i - sweep.direction * shards, own,
                    scratch);
        });
    for (const Sweep& sweep : sweeps) {
      if (call.problem.backward) finish_sums(sweep, sums[sweep.direction], common);
    }
  }

  void run_waiting() const {
    if (waiting.empty()) return;
    std::deque<SweepRunner<T>> runners;
    std::vector<PartialSums<T>*> sums;
    for (const Sweep& sweep : waiting) {
      sums.push_back(call.problem.backward ? start_sums(sweep, arena) : nullptr);
      runners.emplace_back(call, sweep, weights_for(sweep, executor, arena), sums.back(), arena);
    }
    run_pipeline(call, runners, executor);
    for (std::size_t i = 0; call.problem.backward && i < waiting.size(); ++i) {
      finish_sums(waiting[i], sums[i], arena);
    }
  }

 private:
  void run_shard(const Sweep& sweep, const Weights<T>& weights, const PartialSums<T>* sums,
                 Index shard, const Executor<T>& own, Arena& scratch) const {
    const SweepRunner<T> runner(call, sweep, weights, sums, scratch);
    std::optional<LaneRunner<T>> lanes;
    if (call.plan.in_lanes) lanes.emplace(call, sweep, weights, sums, scratch);
    bool first = true;
    for (const Group& group : call.schedule.groups(shard)) {
      lanes && lanes->suits(group) ? lanes->run(group, shard, own, first)
                                   : runner.run(group, shard, own, first);
    }
    if (first) runner.zero_sums(shard, own);
  }

  Weights<T> weights_for(const Sweep& sweep, const Executor<T>& packer, Arena& memory) const {
    if (frozen) return frozen->sweeps[sweep.index];
    const Program& program = *sweep.program;
    const Plan& plan = call.plan;
    // A table of many tokens is not worth building for a few look-ups.
    const bool repays = program.reads_tokens
                            ? call.schedule.count >= program.input_width() / 8 * plan.shards
                            : plan.pack_input;
    return {program,
            *sweep.pass,
            sweep.own(call.problem.params, program.params.size()),
            sweep.layer > 0 || call.problem.x,
            {repays && (plan.pack || call.problem.backward), plan.pack, false,
             call.schedule.max_chunk_rows <= kFewRows && !plan.in_lanes},
            packer,
            memory};
  }

  // A table's gradient is summed with a row for each token, and one of halves in full precision.
  PartialSums<T>* start_sums(const Sweep& sweep, Arena& memory) const {
    const Program& program = *sweep.program;
    const auto grads = sweep.own(call.problem.dparams, program.params.size());
    PartialSums<T>* sums = memory.array<PartialSums<T>>(grads.size());
    for (int i = 0; i < int(grads.size()); ++i) {
      const Param& param = program.params[i];
      const bool is_table = i == program.table;
      const Index size = is_table ? param.columns * call.kernels.stride(param.rows) : param.size();
      const bool apart = grads[i] && (is_table || grads[i].dtype != kDTypeOf<T>);
      sums[i] = {apart ? memory.array<T>(size) : grads[i].data, size, call.plan.shards, memory};
    }
    return sums;
  }

  void finish_sums(const Sweep& sweep, const PartialSums<T>* sums, Arena& memory) const {
    const Program& program = *sweep.program;
    const auto grads = sweep.own(call.problem.dparams, program.params.size());
    for (int i = 0; i < int(grads.size()); ++i) {
      if (!grads[i]) continue;
      const Param& param = program.params[i];
      const bool exact = grads[i].dtype == kDTypeOf<T>;
      sums[i].combine(executor);
      T* total = sums[i][0];
      if (i == program.table) {
        const Matrix<T> table{total, Matrix<T>::kColumnMajor, call.kernels.stride(param.rows)};
        total = exact ? as<T>(grads[i].data) : memory.array<T>(param.size());
        executor.pack(call.kernels.operand({total, param.columns}), table, param.rows,
                      param.columns);
      }
      if (!exact) executor.copy({1, param.size(), {grads[i].rows(0), nullptr}, Rows<T>{total}});
    }
  }
};

// Zeroes the steps of a result that the schedule skips.
template <class T>
void zero_padding(const Executor<T>& executor, const Schedule& schedule, const Timeline& timeline,
                  const Sequence& array, Index width) {
  if (!array || array.order == Sequence::kPacked || timeline.is_full()) return;
  const Index size = size_of(array.dtype);
  executor.spread(timeline.batch, 4 * timeline.steps * width, [&](Index first, Index count) {
    for (Index row = first; row < first + count; ++row) {
      for (Index step = 0, slot = 0; step < timeline.steps; ++step) {
        if (slot < timeline.lengths[row] && schedule.step_of(row, slot) == step) {
          ++slot;
        } else {
          const Index offset = row * array.row_stride + step * array.step_stride;
          std::memset(static_cast<char*>(array.data) + offset * size, 0, width * size);
        }
      }
    }
  });
}

template <class T>
void run_layers(const CallContext<T>& call, const Timeline& timeline, const Tape<T>* tape,
                const FrozenWeights<T>* frozen, const Executor<T>& executor, Arena& arena) {
  const auto& [stack, problem, kernels, plan, schedule, tokens] = call;
  Driver<T> driver{call, frozen, executor, arena};
  LayerLoop(stack, problem, tape ? &tape->records() : nullptr, driver).run();
  driver.run_waiting();
  if (problem.backward) {
    zero_padding(executor, schedule, timeline, problem.summands, problem.summands.step_stride);
    return zero_padding(executor, schedule, timeline, problem.x, stack.first.input_width());
  }
  for (std::size_t i = 0; i < problem.outputs.size(); ++i) {
    zero_padding(executor, schedule, timeline, problem.outputs[i],
                 stack.directions() * stack.first.output_width(i));
  }
}

template <class T>
void run_forward(const Stack& stack, const Problem& problem, const FrozenWeights<T>* frozen) {
  const Kernels<T>& kernels = frozen ? frozen->kernels : kernels_for<T>(stack);
  Arena arena;
  const Timeline timeline = Timeline::of(problem, arena);
  const Plan plan = plan_stack(stack, problem.batch, timeline.longest, timeline.positions,
                               problem.tape, machine_of(kernels, thread_count()), forced_plan());
  const Schedule schedule(timeline, plan, problem.padding, arena);
  std::optional<Tape<T>> tape;
  if (problem.tape) tape.emplace(stack, kernels, problem, timeline.positions);

  Position* tokens = nullptr;
  if (stack.first.reads_tokens) {
    tokens = tape ? tape->tokens() : arena.array<Position>(schedule.count);
    const GatheredRows x = schedule.rows_of(problem.x);
    for (Index i = 0; i < schedule.count; ++i) {
      // They have been checked, but another thread may have written to them since.
      tokens[i] = {
          std::int32_t(std::clamp<Index>(*x.row<Index>(i), 0, stack.first.input_width() - 1))};
    }
  }

  with_team(plan.threads, [&](Team& team) {
    const Executor<T> executor(kernels, team, plan);
    if (tape) {
      tape->write({problem.batch, problem.steps, timeline.positions, problem.tape_bytes,
                   kernels.lanes, plan, fingerprint(stack, problem.params, executor),
                   timeline.live_steps != nullptr, problem.padding.batch_sizes != nullptr},
                  timeline);
    }
    run_layers<T>({stack, problem, kernels, plan, schedule, tokens}, timeline,
                  tape ? &*tape : nullptr, frozen, executor, arena);
  });
}

template <class T>
void run_backward(const Stack& stack, const Problem& problem) {
  const Kernels<T>& kernels = kernels_for<T>(stack);
  Arena arena;
  const TapeHeader header = Tape<T>::read_header(problem, kernels);
  const Tape<T> tape(stack, kernels, problem, header.positions);
  const Timeline timeline =
      Timeline::checked(problem, tape.lengths(), header.lists_steps ? tape.live_steps() : nullptr,
                        header.positions, arena);
  const Schedule schedule(timeline, header.plan, problem.padding, arena);

  const Position* tokens = stack.first.reads_tokens ? tape.tokens() : nullptr;
  for (Index i = 0; tokens && i < schedule.count; ++i) {
    if (tokens[i].row < 0 || tokens[i].row >= stack.first.input_width()) {
      throw std::invalid_argument("tape is damaged");
    }
  }

  with_team(std::min(header.plan.threads, thread_count()), [&](Team& team) {
    const Executor<T> executor(kernels, team, header.plan);
    if (header.fingerprint != fingerprint(stack, problem.params, executor)) {
      throw std::invalid_argument(
          "params changed between forward and backward: call backward before the optimiser's step");
    }
    run_layers<T>({stack, problem, kernels, header.plan, schedule, tokens}, timeline, &tape,
                  nullptr, executor, arena);
  });
}

}  // namespace

std::unique_ptr<Frozen> freeze(const Stack& stack, std::span<const Dense> params,
                               Precision precision) {
  return visit_float(stack.compute_type(), [&]<class T>(T) -> std::unique_ptr<Frozen> {
    return std::make_unique<FrozenWeights<T>>(stack, params, precision);
  });
}

TapeSize tape_size(const Stack& stack) {
  return visit_float(stack.compute_type(),
                     [&]<class T>(T) { return Tape<T>(stack, current_kernels<T>()).size(); });
}

void run(const Stack& stack, const Problem& problem, const Frozen* frozen) {
  visit_float(stack.compute_type(), [&]<class T>(T) {
    if (problem.backward) return run_backward<T>(stack, problem);
    run_forward(stack, problem, static_cast<const FrozenWeights<T>*>(frozen));
  });
}

}  // namespace fastrnn::cpu
