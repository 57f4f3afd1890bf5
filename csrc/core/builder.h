// Writes a program. Each call describes a piece of the forward pass together with its gradient, so
// backward phases go to the front of their lists.
#pragma once

#include <utility>

#include "core/program.h"

namespace fastrnn {

// A value, its gradient, and where the backward pass finds the value.
struct Variable {
  Id value = 0, grad = 0, saved = 0;
};

struct State {
  Variable now, next;
  Variable output;  // its value at every step
};

// Whether a piece needs the state, or can run for many positions at once.
enum class When { kHoisted, kEachStep };

using Bindings = std::vector<std::pair<int, Id>>;  // a slot and its value

class Builder {
 public:
  Program program;

  Id value(Index units, int blocks = 1);
  Variable variable(Index units, int blocks = 1);
  Id part(Id whole, int first_block, int blocks);
  Variable part(Variable whole, int first_block, int blocks);

  int param(const std::string& name, Index rows, Index columns = 0);
  int mask(const MaskRule& rule);
  Variable input(Index width);
  State state(const std::string& name, Index width);
  Id constant(const std::string& name, Index units, int blocks);
  // A parameter as a value that stages can read. Its gradient is summed over the positions.
  Variable per_unit(int param, Index units);
  // Factors that a row keeps for its whole sequence.
  Id drawn(int mask, Index width);

  // `to` takes the rows of the weight and the bias from `first_row` on.
  void product(When when, Variable from, Variable to, int weight, int bias, Index first_row = 0);
  void norm(When when, Variable from, Variable to, int gain, int bias);
  Variable scaled(When when, Variable from, Id factors);

  template <class Stage>
  Phase stage(const Bindings& reads, const Bindings& writes) const {
    Phase phase = phase_of(Op::kStage, reads, writes);
    phase.stage = Stages::index_of<Stage>();
    return phase;
  }

  // The results are valid until the next phase is added.
  Phase& forward(When when, const Phase& phase);
  Phase& backward(When when, const Phase& phase);

  Program finish() &&;

 private:
  Phase phase_of(Op op, const Bindings& reads, const Bindings& writes) const;
  void sum(Op op, int param, Index first_row, Id from, Id other = 0);
};

}  // namespace fastrnn
