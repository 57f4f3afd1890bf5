// A pass over a stack: its timeline, its tape and its states, and then each layer on the planned
// route.
#include <utility>

#include "cuda/backend.h"
#include "cuda/rnn/placement.h"
#include "cuda/rnn/routes.h"
#include "cuda/rnn/tokens.h"

namespace fastrnn::cuda {
namespace {

// What core/layers.h calls.
template <class T>
class Driver {
 public:
  Driver(const CallContext& context, std::span<T* const> states, const Frozen* frozen)
      : context_(context), states_(states) {
    if (plan_.route == Route::kStepwise) return;
    buffers_.mail = call_.take<Words>(plan_.mail_vectors());
    // A graph would go on reading weights that a later call may free.
    if (!frozen || runtime::is_capturing(call_.stream())) {
      buffers_.weights = call_.take<Words>(plan_.weight_vectors());
      return;
    }
    const Index vectors = context.stack.layers * plan_.weight_vectors();
    packed_ = frozen->find({call_, plan_});
    buffers_.is_packed = bool(packed_);
    if (!packed_) packed_ = call_.take_lasting<Words>(vectors);
    runtime::declare_memory(packed_.get(), vectors * sizeof(Words), !buffers_.is_packed);
  }

  // Once every layer has run.
  void leave_weights_to(const Frozen& frozen) const {
    if (packed_ && !buffers_.is_packed && plan_.route != Route::kStepwise)
      frozen.keep(PackedWeights{{call_, plan_}, packed_});
  }

  DType stored_type() const { return context_.stored_type(); }

  Sequence buffer(Index width) const {
    const Index stride = Layout{}.stride(width);
    const Index bytes = checked_product(timeline_.count, stride * size_of(stored_type()));
    return Sequence::own(call_.take<char>(bytes), stride, stored_type());
  }

  void add(const Sequence& to, const Sequence& from, Index width) const {
    CopyPositions<T>{timeline_, to, from, int(width), true}.run(call_);
  }

  void run(std::span<const Sweep> sweeps) {
    std::vector<PlacedSweep> placed;
    for (const Sweep& sweep : sweeps) {
      transfer(placed.emplace_back(placers_[sweep.direction].place(sweep, states_)), Link::kRead);
    }
    std::function<void()> steps;
    if (has_simple_kernels(context_.stack)) steps = [&] { run_simple_steps(placed); };
    run_phases<T>(context_, blas_, placed, steps);
    last_plan(pass_) = plan_;
    for (const PlacedSweep& sweep : placed) {
      transfer(sweep, Link::kWrite);
      narrow_grads(sweep);
    }
  }

 private:
  void run_simple_steps(std::span<const PlacedSweep> placed) {
    const SimpleSweeps sweeps = simplify(context_, placed, keys_);
    const Program& program = *placed[0].sweep->program;
    if (packed_) buffers_.weights = packed_.get() + placed[0].sweep->layer * plan_.weight_vectors();
    if (plan_.route != Route::kStepwise && run_persistent(call_, program, plan_, sweeps, buffers_))
      return;
    plan_.route = Route::kStepwise;
    if (!step_buffers_.sums) step_buffers_ = take_step_buffers(context_);
    run_single_steps(context_, blas_, program, sweeps, step_buffers_);
  }

  void transfer(const PlacedSweep& placed, Link::Kind kind) const {
    const Sweep& sweep = *placed.sweep;
    for (const Link& link : sweep.links) {
      if (link.kind != kind || placers_[0].is_home(sweep, link)) continue;
      const View& view = placed.views[link.value];
      const Sequence own = Sequence::own(view.data, view.stride, view.dtype);
      const bool reads = kind == Link::kRead;
      CopyPositions<T>{timeline_,
                       reads ? own : link.array,
                       reads ? link.array : own,
                       view.units * view.blocks,
                       false,
                       link.dropped ? context_.stack.dropout : MaskRule{},
                       context_.seed,
                       sweep.layer,
                       sweep.direction * view.units}
          .run(call_);
    }
  }

  void narrow_grads(const PlacedSweep& placed) const {
    const std::vector<Param>& declared = placed.sweep->program->params;
    const auto grads = placed.sweep->own(context_.problem.dparams, declared.size());
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (placed.grads[i].data == grads[i].data) continue;
      copy_dense<T>(call_, grads[i], placed.grads[i], declared[i].size());
    }
  }

  const CallContext& context_;
  const std::span<T* const> states_;
  Call& call_ = context_.call;
  const Timeline& timeline_ = context_.timeline.device;
  const Blas blas_{call_, context_.stack.precision};
  const PassKind pass_ = context_.problem.backward ? PassKind::kBackward : PassKind::kForward;
  Plan plan_ = plan_sweeps(context_.stack, timeline_.batch, timeline_.steps, pass_, call_.machine(),
                           forced_plan());
  std::uint64_t* const keys_ = take_blend_keys(context_);
  PersistentBuffers buffers_;
  std::shared_ptr<Words> packed_;  // for a frozen stack
  StepBuffers step_buffers_;
  Placer<T> placers_[2] = {Placer<T>(context_), Placer<T>(context_)};
};

// In as few launches as they fit. The first of those that load them also describes the timeline.
template <class T>
void copy_states(const CallContext& context, std::span<T* const> states, bool loads) {
  const Stack& stack = context.stack;
  const Problem& problem = context.problem;
  const Describe describe(context.timeline.device, problem);
  const std::span<const Dense> given = loads ? problem.start : problem.end;
  for (std::size_t first = 0; first < given.size(); first += kMaxCellStates) {
    CopyStates<T> copies{describe,           loads,          loads != problem.backward,
                         stack.directions(), stack.sweeps(), int(stack.first.units),
                         stack.reverse};
    for (std::size_t i = first; i < given.size() && i < first + kMaxCellStates; ++i) {
      copies.each[i - first] = {states[i], given[i],
                                i == 0 && !copies.at_initial ? problem.last : Dense{},
                                int(stack.first.states[i].width)};
    }
    copies.describes = loads && first == 0;
    copies.run(context.call);
  }
}

// Zeroes the results that no position will write.
template <class T>
void zero_the_rest(const CallContext& context) {
  const Stack& stack = context.stack;
  const Problem& problem = context.problem;
  const Index all = problem.batch * problem.steps, count = context.timeline.device.count;
  const auto zero = [&](const Sequence& array, Index width) {
    if (array.order != Sequence::kGrid || count == all) return;
    copy_dense<T>(context.call, Dense{array.data, array.dtype}, Dense{}, all * width);
  };
  if (problem.summands) zero(problem.summands, problem.summands.step_stride);
  if (problem.backward) zero(problem.x, stack.first.input_width());
  for (std::size_t i = 0; !problem.backward && i < problem.outputs.size(); ++i) {
    zero(problem.outputs[i], stack.directions() * stack.first.output_width(i));
  }
  for (std::size_t i = 0; count == 0 && i < problem.dparams.size(); ++i) {
    copy_dense<T>(context.call, problem.dparams[i], Dense{}, stack.param(i).size());
  }
}

void store_seed(const Call& call, std::uint64_t seed, const std::uint64_t* offset,
                std::uint64_t* stored) {
  for_each(call, 1, 1, [=] FASTRNN_LAMBDA(Index, int) { *stored = seed + (offset ? *offset : 0); });
}

template <class T>
void run_pass(Call& call, const Stack& stack, const Problem& problem,
              const std::uint64_t* seed_offset, const Frozen* frozen) {
  call.reserve(call.machine().blas_workspace);
  HostTimeline timeline(call, problem);
  Timeline& device = timeline.device;
  const Tape tape(call, stack, problem, device.count);
  device.flags = tape.flags;
  device.drops_initial = tape.drops_initial;
  device.ends = tape.ends;
  device.places = call.take<Position>(device.count);
  const CallContext context{call, stack, problem, timeline, tape.seed, tape.tokens};
  std::vector<T*> states;
  for (const Named& state : stack.first.states) {
    states.push_back(call.take<T>(checked_product(stack.sweeps() * problem.batch, state.width)));
  }
  copy_states<T>(context, states, true);
  if (!problem.backward) {
    const bool draws = stack.dropout.active() || !stack.first.masks.empty();
    if (draws) store_seed(call, problem.seed, seed_offset, tape.seed);
    if (stack.first.reads_tokens)
      read_tokens(call, device, problem.x, stack.first.input_width(), tape.tokens);
    if (problem.tape) take_fingerprint(call, stack, problem.params, tape.fingerprint);
  }
  zero_the_rest<T>(context);
  if (device.count) {
    Driver<T> driver(context, states, frozen);
    LayerLoop<Driver<T>, Records<Layout>>(stack, problem, tape.records ? &*tape.records : nullptr,
                                          driver)
        .run();
    if (frozen) driver.leave_weights_to(*frozen);
  }
  copy_states<T>(context, states, false);
  if (problem.backward) spoil_if_changed(call, stack, problem, device.count, tape.fingerprint);
}

}  // namespace

TapeSize tape_size(const Stack& stack) { return Tape::size(stack); }

void run(Call& call, const Stack& stack, const Problem& problem, const std::uint64_t* seed_offset,
         const Frozen* frozen) {
  visit_float(stack.compute_type(), [&](auto zero) {
    run_pass<decltype(zero)>(call, stack, problem, seed_offset, frozen);
  });
}

}  // namespace fastrnn::cuda
