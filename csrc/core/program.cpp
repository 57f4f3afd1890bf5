// What follows from a program's phases: where its values live, and where threads must wait.
#include "core/program.h"

#include <algorithm>

namespace fastrnn {
namespace {

constexpr Index kStageCost = 4, kNormCost = 24,
                kInstructionCost = 2;  // multiply-adds per element

// Calls visit(value, writes) for each value that the phase uses, or that one is a part of.
template <class Visit>
void for_each_use(const Program& program, const Phase& phase, const Visit& visit) {
  for (int slot = 0; slot < kSlots; ++slot) {
    if (phase.slots[slot]) visit(program.root(phase.slots[slot]), phase.writes(slot));
  }
  for (const Instruction& instruction : phase.code) {
    if (instruction.value) visit(instruction.value, instruction.operation == Operation::kStore);
  }
}

bool touches(const Program& program, const Phase& phase, Id id, bool only_writes = false) {
  bool found = false;
  for_each_use(program, phase,
               [&](Id used, bool writes) { found |= used == id && (writes || !only_writes); });
  return found;
}

void add_carries(const Program& program, Pass& pass) {
  for (int i = 0; i < int(pass.states.size()); ++i) {
    const Carried state = pass.states[i];
    const auto last = std::find_if(pass.step.rbegin(), pass.step.rend(), [&](const Phase& phase) {
      return touches(program, phase, state.now) || touches(program, phase, state.next);
    });
    Phase carry{.op = Op::kCarry, .written = 1ull << kTo, .state = i};
    carry.slots[kTo] = state.next;
    carry.units = program.values[state.next].units;
    pass.step.insert(last.base(), carry);
  }
}

struct Uses {
  std::vector<bool> read, written;
};

Uses note_uses(Program& program, const Pass& pass) {
  Uses uses{std::vector<bool>(program.values.size()), std::vector<bool>(program.values.size())};
  const auto value = [&](Id id) -> Value& { return program.values[program.root(id)]; };
  for (const auto* phases : {&pass.start, &pass.before, &pass.step, &pass.after}) {
    for (const Phase& phase : *phases) {
      for_each_use(program, phase, [&](Id id, bool writes) {
        (writes ? uses.written : uses.read)[id] = true;
        value(id).by_position |= phases == &pass.before || phases == &pass.after;
      });
      if (phase.op != Op::kStage) value(phase.slots[kFrom]).unpadded = true;
      if (phase.is_norm()) value(phase.slots[kTo]).unpadded = true;
      // Unlike a stage, a product needs somewhere to write even if nothing reads it.
      if (program.interpreted && phase.slots[kTo]) uses.read[phase.slots[kTo]] = true;
      if (phase.is_product()) program.values[phase.slots[kTo]].is_product = true;
    }
  }
  value(pass.input).by_position = true;
  for (Id id : pass.outputs) value(id).by_position = true;
  for (Id id : program.constant_values) value(id).by_position = value(id).unpadded = true;
  return uses;
}

void list_temporaries(const Program& program, Pass& pass, const Uses& uses) {
  for (Id id = 1; id < program.values.size(); ++id) {
    const bool is_state = std::ranges::any_of(
        pass.states, [&](Carried state) { return state.now == id || state.next == id; });
    const bool is_linked = id == pass.input && !program.interpreted;
    if (uses.read[id] && uses.written[id] && !is_state && !is_linked) {
      pass.temporaries.push_back(id);
    }
  }
}

void list_summands(Program& program) {
  for (const Phase& phase : program.backward.after) {
    for (Id id : {phase.slots[kFrom], phase.slots[kOther]}) {
      if (phase.is_sum() && id && !std::ranges::count(program.summands, id))
        program.summands.push_back(id);
    }
  }
}

void measure(Program& program, Pass& pass) {
  for (auto* phases : {&pass.before, &pass.step, &pass.after}) {
    for (Phase& phase : *phases) {
      const Value &from = program.values[phase.slots[kFrom]],
                  &to = program.values[phase.slots[kTo]];
      phase.cost = phase.is_norm() ? kNormCost * to.blocks : kStageCost;
      phase.cost += kInstructionCost * Index(phase.code.size());
      if (!phase.is_product()) continue;
      if (to.unpadded) phase.units = to.width();  // its blocks are as good as one
      phase.cost = to.width() / phase.units * from.width();
      ++pass.products;
      if (phases == &pass.step) pass.step_weights += to.width() * from.width();
      if (program.looks_up(phase)) program.table = phase.weight;
    }
  }
}

// A product reads all the units of its input, so nothing beside it may write that.
bool writes_input_of(const Program& program, const Phase& phase, const Phase& product) {
  return product.is_product() && touches(program, phase, program.root(product.slots[kFrom]), true);
}

bool can_join(const Program& program, std::span<const Phase> earlier, const Segment& segment,
              const Phase& phase) {
  // Cut along its units, a product can be shared out even if there is only one row.
  if (segment.whole_rows) return !phase.is_product();
  if (phase.takes_whole_rows()) return std::ranges::none_of(earlier, &Phase::is_product);
  return phase.units == segment.units && std::ranges::none_of(earlier, [&](const Phase& other) {
           return writes_input_of(program, phase, other) || writes_input_of(program, other, phase);
         });
}

void cut_into_segments(const Program& program, Pass& pass) {
  const auto phases_of = [&](const Segment& segment) {
    return std::span<const Phase>(pass.step).subspan(segment.first, segment.end - segment.first);
  };
  for (int i = 0; i < int(pass.step.size()); ++i) {
    const Phase& phase = pass.step[i];
    if (i == 0 ||
        !can_join(program, phases_of(pass.segments.back()), pass.segments.back(), phase)) {
      pass.segments.push_back({i, i, phase.units});
    }
    Segment& segment = pass.segments.back();
    segment.end = i + 1;
    segment.whole_rows |= phase.takes_whole_rows();
    segment.cost += phase.cost;
  }

  // That saves a wait at every step. Rows by position belong to one step, so the next leaves them
  // alone.
  const Segment &head = pass.segments.front(), &tail = pass.segments.back();
  pass.overlaps =
      pass.segments.size() > 1 && head.units == tail.units && !head.whole_rows &&
      !tail.whole_rows && std::ranges::none_of(phases_of(head), &Phase::is_product) &&
      std::ranges::all_of(phases_of(tail), [&](const Phase& phase) {
        return !phase.is_product() || program.values[program.root(phase.slots[kFrom])].by_position;
      });
}

}  // namespace

void complete(Program& program) {
  const Uses forward = note_uses(program, program.forward);
  const Uses backward = note_uses(program, program.backward);
  for (Id id = 1; id < program.values.size(); ++id) {
    Value& value = program.values[id];
    if (value.whole || value.param != kNone) program.aliases.push_back(id);
    if (value.param != kNone) program.params[value.param].is_read_by_stages = true;
    if (!forward.written[id] || !backward.read[id] || backward.written[id]) continue;
    program.taped.push_back(id);
    value.by_position = true;
  }
  for (const Named& state : program.states) program.units = larger(program.units, state.width);
  list_temporaries(program, program.forward, forward);
  list_temporaries(program, program.backward, backward);
  list_summands(program);
  for (Pass* pass : {&program.forward, &program.backward}) {
    add_carries(program, *pass);
    measure(program, *pass);
    cut_into_segments(program, *pass);
  }
}

}  // namespace fastrnn
