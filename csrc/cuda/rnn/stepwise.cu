// The route that takes any program: cuBLAS for each product, and one launch for all that lies
// between two of them. A SimpleStep has kernels of its own, and uses this for all but the steps.
#include "cuda/rnn/interpreter.h"
#include "cuda/rnn/routes.h"
#include "cuda/rnn/tokens.h"
#include "cuda/runtime/sums.h"

namespace fastrnn::cuda {
namespace {

template <class T>
class PhaseRunner {
  using Kernel = PhaseList<T>;

 public:
  PhaseRunner(const CallContext& context, const Blas& blas, std::span<const PlacedSweep> sweeps)
      : context_(context), blas_(blas), sweeps_(sweeps) {}

  void run(const std::function<void()>& run_steps) {
    int first = 0;  // the lists' phases are numbered one after the other
    const auto run_list = [&](const std::vector<Phase>& phases, Scope scope, int turns) {
      scope_ = scope;
      for (int turn = 0; turn < turns; ++turn) {
        for (int i = 0; i < int(phases.size()); ++i) run(phases[i], first + i, turn);
      }
      flush();
      first += int(phases.size());
    };
    run_list(pass_.start, Scope::kEachRow, 1);
    run_list(pass_.before, Scope::kEachPosition, 1);
    if (run_steps) run_steps();
    run_list(pass_.step, Scope::kStep, run_steps ? 0 : timeline_.steps);
    run_list(pass_.after, Scope::kEachPosition, 1);
  }

 private:
  void run(const Phase& phase, int number, int turn) {
    if (sweeps_[0].skips(phase)) return;
    if (!phase.is_product() && !phase.is_sum()) return queue(phase, number, turn);
    flush();
    for (const PlacedSweep& sweep : sweeps_) {
      phase.is_sum() ? sum(sweep, phase) : multiply(sweep, phase, turn);
    }
    // For its bias, since the next to read it may be cuBLAS again.
    if (phase.is_product() && program_.interpreted) queue(phase, number, turn);
  }

  void multiply(const PlacedSweep& sweep, const Phase& phase, int turn) const {
    const int step = timeline_.step_at(turn, sweep.sweep->descending);
    const bool hoisted = scope_ != Scope::kStep;
    const Index first = hoisted ? 0 : context_.timeline.first(step);
    const Index rows = hoisted ? timeline_.count : context_.timeline.rows(step);
    const View &from = sweep.view(phase, kFrom), &to = sweep.view(phase, kTo);
    const Param& param = program_.params[phase.weight];
    const Dense weight = sweep.params[phase.weight];
    if (program_.looks_up(phase)) {
      return look_up(context_.call, rows, context_.tokens, weight, param.rows, param.columns,
                     static_cast<T*>(to.data), to.stride);
    }
    const Matrix own = rows_of(weight, phase);
    blas_.multiply(rows, to.units * to.blocks, from.units * from.blocks, from.matrix(first),
                   phase.op == Op::kProduct ? own.transposed() : own, to.matrix(first),
                   phase.slots[kAddend] != 0);
  }

  // The phase's part of a parameter, or of its gradient.
  Matrix rows_of(Dense param, const Phase& phase) const {
    const Index columns = larger(program_.params[phase.weight].columns, 1);
    const Index skipped = phase.first_row * columns * size_of(param.dtype);
    return {param ? static_cast<char*>(param.data) + skipped : nullptr, columns, param.dtype};
  }

  void sum(const PlacedSweep& sweep, const Phase& phase) const {
    if (phase.op == Op::kColumnSum) return sum_columns(sweep, phase);
    const Dense total = sweep.grads[phase.weight];
    if (!total) return;
    const View& from = sweep.view(phase, kFrom);
    const Index count = timeline_.count, width = from.units * from.blocks;
    const Index columns = program_.params[phase.weight].columns;
    if (program_.looks_up(phase)) {
      return sum_by_token<T>(context_.call, timeline_.count, context_.tokens, from.matrix(), width,
                             columns, total);
    }
    blas_.multiply(width, columns, count, from.matrix().transposed(),
                   sweep.view(phase, kOther).matrix(), rows_of(total, phase));
  }

  // Two biases often have the same gradient. The first one's phase then writes both.
  void sum_columns(const PlacedSweep& sweep, const Phase& phase) const {
    const auto is_twin = [&](const Phase& other) {
      return other.op == phase.op && other.slots == phase.slots;
    };
    const auto target = [&](const Phase& of) {
      const Matrix rows = rows_of(sweep.grads[of.weight], of);
      return Dense{const_cast<void*>(rows.data), rows.dtype};
    };
    const auto first = std::ranges::find_if(pass_.after, is_twin);
    const auto second = std::find_if(first + 1, pass_.after.end(), is_twin);
    const bool has_twin = second != pass_.after.end();
    if (has_twin && &*second == &phase) return;
    const View& from = sweep.view(phase, kFrom);
    ColumnSums<T>(context_.call, timeline_.count, from.units * from.blocks)
        .sum(from.matrix(), timeline_.count,
             SumTargets{target(phase), has_twin && &*first == &phase ? target(*second) : Dense{}},
             sweep.view(phase, kOther).matrix());
  }

  void queue(const Phase& phase, int number, int turn) {
    if (!kernel_.views) upload();
    if (kernel_.item_count == Kernel::kMaxItems) flush();
    kernel_.items[kernel_.item_count++] = {number, turn};
    units_ = larger(units_, phase.units);
    whole_rows_ |= phase.is_norm() || program_.interpreted;
    for (const PlacedSweep& sweep : sweeps_) {
      rows_ = larger(
          rows_, scope_ == Scope::kEachRow ? timeline_.batch
                 : scope_ == Scope::kEachPosition
                     ? timeline_.count
                     : context_.timeline.rows(timeline_.step_at(turn, sweep.sweep->descending)));
    }
  }

  void flush() {
    if (kernel_.item_count == 0) return;
    const int threads = int(smaller(round_up(units_, kWarp), Kernel::kMaxThreads));
    kernel_.scope = scope_;
    kernel_.rows = int(rows_);
    kernel_.pieces = whole_rows_ ? 1 : int(ceil_div(units_, threads));
    const Launch shape{Index(sweeps_.size()) * rows_ * kernel_.pieces, threads,
                       Kernel::kMaxThreads / kWarp * sizeof(T)};
    program_.interpreted ? launch(context_.call, shape, Interpret<T>{kernel_, code_})
                         : launch(context_.call, shape, RunPhases<T>{kernel_});
    kernel_.item_count = 0;
    units_ = rows_ = 0;
    whole_rows_ = false;
  }

  void upload() {
    std::vector<View> views;
    std::vector<DevicePhase<T>> phases;
    std::vector<Instruction> code;
    for (const PlacedSweep& sweep : sweeps_) {
      views.insert(views.end(), sweep.views.begin(), sweep.views.end());
      for (const auto* list : {&pass_.start, &pass_.before, &pass_.step, &pass_.after}) {
        for (const Phase& phase : *list) {
          phases.push_back(on_device(sweep, phase, int(code.size())));
          code.insert(code.end(), phase.code.begin(), phase.code.end());
        }
      }
    }
    if (!code.empty()) code_ = context_.call.upload(code.data(), code.size());
    kernel_ = {timeline_,
               context_.call.upload(views.data(), views.size()),
               context_.call.upload(phases.data(), phases.size()),
               int(views.size() / sweeps_.size()),
               int(phases.size() / sweeps_.size()),
               {sweeps_.front().sweep->descending, sweeps_.back().sweep->descending},
               program_.activations,
               context_.seed,
               sweeps_[0].sweep->layer};
  }

  DevicePhase<T> on_device(const PlacedSweep& sweep, const Phase& phase,
                           int first_instruction) const {
    DevicePhase<T> copy{phase.op,
                        phase.stage,
                        int(phase.units),
                        phase.mask == kNone ? MaskRule{} : program_.masks[phase.mask],
                        static_cast<const T*>(sweep.param(phase.weight).data),
                        static_cast<const T*>(sweep.param(phase.bias).data),
                        first_instruction,
                        first_instruction + int(phase.code.size()),
                        {}};
    std::ranges::copy(phase.slots, copy.slots);
    if (phase.op == Op::kCarry) copy.slots[kFrom] = pass_.states[phase.state].now;
    return copy;
  }

  const CallContext& context_;
  const Blas& blas_;
  const std::span<const PlacedSweep> sweeps_;
  const Program& program_ = *sweeps_[0].sweep->program;
  const Pass& pass_ = *sweeps_[0].sweep->pass;
  const Timeline& timeline_ = context_.timeline.device;

  // The launch that is being put together.
  Kernel kernel_{};
  const Instruction* code_ = nullptr;
  Scope scope_ = Scope::kEachRow;
  Index units_ = 0, rows_ = 0;
  bool whole_rows_ = false;
};

}  // namespace

template <class T>
void run_phases(const CallContext& context, const Blas& blas, std::span<const PlacedSweep> sweeps,
                const std::function<void()>& run_steps) {
  PhaseRunner<T>(context, blas, sweeps).run(run_steps);
}

template void run_phases<float>(const CallContext&, const Blas&, std::span<const PlacedSweep>,
                                const std::function<void()>&);
template void run_phases<double>(const CallContext&, const Blas&, std::span<const PlacedSweep>,
                                 const std::function<void()>&);

}  // namespace fastrnn::cuda
