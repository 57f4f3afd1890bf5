// From a placed sweep to what the kernels of a SimpleStep receive.
#include "core/mask.h"
#include "cuda/rnn/routes.h"

namespace fastrnn::cuda {
namespace {

// The rule of the first state's mask, if the states are blended. The others' differ only in stream.
MaskRule blend_rule(const Program& program) {
  const int first = program.simple->first_blend_mask;
  return first == kNone ? MaskRule{} : program.masks[first];
}

// That keeps 64-bit work out of the time loop.
void hash_keys(const CallContext& context, const Sweep& sweep, std::uint64_t* keys) {
  const MaskRule first = blend_rule(*sweep.program);
  const Position* places = context.timeline.device.places;
  const std::uint64_t* seed = context.seed;
  const int layer = sweep.layer, states = int(sweep.program->states.size());
  for_each(context.call, context.timeline.device.count, states,
           [=] FASTRNN_LAMBDA(Index at, int i) {
             const RandomMask mask(MaskRule{first.stream + i}, *seed, layer);
             keys[at * states + i] = mask.key(places[at].row, places[at].step);
           });
}

SimpleSweep arrays_of(const PlacedSweep& placed) {
  const Pass& pass = *placed.sweep->pass;
  const SimpleStep& step = *placed.sweep->program->simple;
  const auto rows = [&](Id id) {
    const View& view = placed.views[id];
    return PositionRows{static_cast<char*>(view.data), int(view.stride * size_of(view.dtype))};
  };
  const auto slot = [&](int index) { return rows(step.slots[index]); };
  const View& vector = placed.views[step.slots[kVector]];
  SimpleSweep simple{.descending = placed.sweep->descending,
                     .weight_hh = placed.param(step.weight),
                     .bias_ih = placed.views[step.slots[kFromInput]].bias,
                     .bias_hh = placed.param(step.bias),
                     .vector = Dense{vector.data, vector.dtype},
                     .factors = rows(step.factors),
                     .gates = slot(kGates),
                     .from_input = slot(kFromInput),
                     .operand = rows(step.operand),
                     .dinput = slot(grad(kFromInput)),
                     .dstate = slot(grad(kFromState)),
                     .dvector = slot(grad(kVector))};
  for (std::size_t i = 0; i < pass.states.size(); ++i) {
    simple.saved[i] = slot(kSaved + int(i));
    simple.outputs[i] = rows(pass.outputs[i]);
    simple.states[i] = static_cast<float*>(placed.views[pass.states[i].now].data);
  }
  return simple;
}

}  // namespace

std::uint64_t* take_blend_keys(const CallContext& context) {
  const Program& program = context.stack.first;
  if (!has_simple_kernels(context.stack) || !blend_rule(program).threshold) return nullptr;
  return context.call.take<std::uint64_t>(Index(program.states.size()) *
                                          context.timeline.device.count);
}

SimpleSweeps simplify(const CallContext& context, std::span<const PlacedSweep> sweeps,
                      std::uint64_t* keys) {
  const Program& program = *sweeps[0].sweep->program;
  const MaskRule blend = blend_rule(program);
  SimpleSweeps simple{.hidden = int(program.units),
                      .timeline = context.timeline.device,
                      .activations = program.activations,
                      .blends = program.simple->first_blend_mask != kNone,
                      .threshold = blend.threshold,
                      .share = float(blend.scale),
                      .keys = keys};
  std::ranges::transform(sweeps, simple.of, arrays_of);
  const auto& outputs = simple.of[0].outputs;
  simple.general = program.general || simple.blends || program.simple->factors ||
                   std::any_of(outputs + 1, std::end(outputs), [](auto rows) { return rows.data; });
  if (keys) hash_keys(context, *sweeps[0].sweep, keys);
  return simple;
}

}  // namespace fastrnn::cuda
