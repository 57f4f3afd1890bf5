// The loop over layers and directions, which connects each sweep to the caller's arrays, the tape
// and the sweeps around it.
#pragma once

#include <vector>

#include "core/stack.h"

namespace fastrnn {

// Between a value and an array that has a row for each position.
struct Link {
  enum Kind {
    kHome,  // the value lives in that array, which is the back end's own
    kRead,  // it is copied from there before the steps
    kWrite  // it is copied there after them
  };
  Kind kind;
  Id value;
  Sequence array;
  bool dropped = false;  // the stack's dropout applies on the way
};

struct Sweep {
  const Program* program;
  const Pass* pass;
  int layer, direction;
  int index;        // into parameters and states
  bool reversed;    // its forward pass runs from the last step to the first
  bool descending;  // this pass does
  bool is_top;
  std::vector<Link> links;

  // Its own part of a problem's params, dparams or constants.
  template <class T>
  std::span<const T> own(std::span<const T> all, std::size_t each) const {
    return all.empty() ? all : all.subspan(index * each, each);
  }
};

// A Driver has buffer(width), which gives an array of its own, of its stored_type(), run(sweeps)
// for one layer's directions, and add(to, from, width). `tape` is null in inference.
template <class Driver, class Tape>
class LayerLoop {
 public:
  LayerLoop(const Stack& stack, const Problem& problem, const Tape* tape, Driver& driver)
      : stack_(stack), problem_(problem), tape_(tape), driver_(driver) {}

  void run() {
    Sweep sweeps[2];
    for (int i = 0; i < stack_.layers; ++i) {
      const int layer = problem_.backward ? stack_.layers - 1 - i : i;
      for (int direction = 0; direction < stack_.directions(); ++direction) {
        connect(sweeps[direction], layer, direction);
      }
      driver_.run(std::span<const Sweep>(sweeps, stack_.directions()));
      if (problem_.backward && stack_.bidirectional && input_of(layer)) {
        driver_.add(input_of(layer), second_dx_, stack_.program(layer).input_width());
      }
    }
  }

 private:
  void connect(Sweep& sweep, int layer, int direction) {
    const Program& program = stack_.program(layer);
    const Pass& pass = problem_.backward ? program.backward : program.forward;
    const bool reversed = stack_.reverse || direction == 1;
    sweep = {&program,
             &pass,
             layer,
             direction,
             layer * stack_.directions() + direction,
             reversed,
             reversed != problem_.backward,
             layer + 1 == stack_.layers,
             std::move(sweep.links)};
    sweep.links.clear();
    sweep.links.reserve(16);
    const auto link = [&](Link::Kind kind, Id value, const Sequence& array, bool dropped = false) {
      if (array) sweep.links.push_back({kind, value, array, dropped});
    };
    // A tape of another type than the driver's cannot be computed on where it lies.
    const Link::Kind outward = problem_.backward ? Link::kRead : Link::kWrite;
    const Link::Kind taped = tape_is_home() ? Link::kHome : outward;

    if (tape_) {
      tape_->for_each_field(layer, direction,
                            [&](Id id, const Sequence& field) { link(taped, id, field); });
    }
    if (!program.reads_tokens) {
      // Forward, only one direction may write x to the tape.
      if (tape_ && (problem_.backward || (direction == 0 && (layer == 0 || !tape_is_home())))) {
        link(taped, program.forward.input, tape_->input(layer));
      }
      Sequence input = input_of(layer);
      if (input && problem_.backward && direction == 1) input = second_dx();
      const Link::Kind inward = problem_.backward ? Link::kWrite : Link::kRead;
      link(input.order == Sequence::kOwn ? Link::kHome : inward, pass.input, input);
    }
    for (std::size_t i = 0; i < (sweep.is_top ? pass.outputs.size() : 1); ++i) {
      const Sequence joined = sweep.is_top ? problem_.outputs[i] : input_of(layer + 1);
      link(outward, pass.outputs[i], joined.from(direction * program.output_width(i)),
           !sweep.is_top && stack_.dropout.active());
    }
    const auto constants = sweep.own(problem_.constants, program.constants.size());
    for (std::size_t i = 0; i < constants.size(); ++i) {
      link(Link::kRead, program.constant_values[i], constants[i]);
    }
    if (!problem_.summands) return;
    const Sequence own = problem_.summands.from(stack_.summand_column(sweep.index));
    for (Id id : program.summands) link(Link::kWrite, id, own.from(program.summand_column(id)));
  }

  bool tape_is_home() const { return tape_ && stack_.dtype == driver_.stored_type(); }

  // A layer's input, or its gradient. Unless the tape holds it, two buffers take turns.
  Sequence input_of(int layer) {
    if (layer == 0) return problem_.x;
    if (tape_is_home() && !problem_.backward) return tape_->input(layer);
    Sequence& relay = relays_[layer % 2];
    return relay ? relay : relay = driver_.buffer(stack_.output_width());
  }

  // The directions run at the same time, so the second's dx waits here to be added.
  Sequence second_dx() {
    if (second_dx_) return second_dx_;
    return second_dx_ = driver_.buffer(larger(problem_.x ? stack_.first.input_width() : 0,
                                              stack_.layers > 1 ? stack_.output_width() : 0));
  }

  const Stack& stack_;
  const Problem& problem_;
  const Tape* tape_;
  Driver& driver_;
  Sequence relays_[2], second_dx_;
};

}  // namespace fastrnn
