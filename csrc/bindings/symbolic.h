// Runs a built-in layer's forward step on Python's symbols, which gives the graph from which its
// tangents are derived. So its mathematics stands only in cells/. See _scan/layers.py.
#pragma once

#include <pybind11/stl.h>

#include <map>

#include "bindings/arrays.h"
#include "core/program.h"

namespace fastrnn::bindings {

struct Symbol {
  py::object node;

  Symbol(double number = 0) : node(py::float_(number)) {}
  explicit Symbol(py::object given) : node(std::move(given)) {}

  template <class... Others>
  Symbol apply(const char* operation, const Others&... others) const {
    return Symbol(node.attr("apply")(operation, Symbol(others).node...));
  }

  friend Symbol operator+(const Symbol& a, const Symbol& b) { return Symbol(a.node + b.node); }
  friend Symbol operator-(const Symbol& a, const Symbol& b) { return Symbol(a.node - b.node); }
  friend Symbol operator*(const Symbol& a, const Symbol& b) { return Symbol(a.node * b.node); }
  friend Symbol operator/(const Symbol& a, const Symbol& b) { return Symbol(a.node / b.node); }
};

}  // namespace fastrnn::bindings

template <>
struct fastrnn::Math<fastrnn::bindings::Symbol> {
  using V = bindings::Symbol;
  static V sigmoid(const V& x) { return x.apply("sigmoid"); }
  static V tanh(const V& x) { return x.apply("tanh"); }
  static V relu(const V& x) { return where_positive(x, x); }
  static V abs(const V& x) { return x.apply("less", 0).apply("select", 0 - x, x); }
  static V at_most_one(const V& x) { return (1 - x).apply("less_equal", 0).apply("select", 1, x); }
  static V where_positive(const V& test, const V& x) {
    return test.apply("less_equal", 0).apply("select", 0, x);
  }
};

namespace fastrnn::bindings {

class SymbolicStep {
 public:
  // `graph` makes the nodes that are not pointwise.
  SymbolicStep(const Program& program, py::object graph)
      : program_(program), graph_(std::move(graph)) {}

  // Returns the next states.
  py::list run(const py::object& x, const py::list& states) {
    const Pass& pass = program_.forward;
    set(pass.input, x);
    for (std::size_t i = 0; i < pass.states.size(); ++i) set(pass.states[i].now, states[i]);
    for (const Id id : program_.aliases) {
      if (const int param = program_.values[id].param; param != kNone)
        set(id, graph_.attr("vector")(param, 0, program_.values[id].width()));
    }
    for (const auto* phases : {&pass.start, &pass.before, &pass.step}) {
      for (const Phase& phase : *phases) run(phase, phases != &pass.start);
    }
    py::list next;
    for (const Carried state : pass.states) next.append(get(state.next));
    return next;
  }

 private:
  struct Unit : GeneralFunctions<Symbol, double> {
    SymbolicStep& step;
    const Phase& phase;
    Symbol factor;

    bool has(int slot) const { return phase.slots[slot]; }
    Symbol load(int slot, int block = 0) const { return step.block(phase.slots[slot], block); }
    void store(int slot, const Symbol& value, int block = 0) {
      step.block(phase.slots[slot], block) = value;
    }
    Symbol mask() const { return factor; }
  };

  void run(const Phase& phase, bool each_step) {
    const Id to = phase.slots[kTo];
    if (phase.op == Op::kProduct) {
      set(to, graph_.attr("product")(get(phase.slots[kFrom]), phase.weight, phase.bias,
                                     phase.first_row, program_.values[to].width()));
    } else if (phase.op == Op::kNorm) {
      set(to, graph_.attr("norm")(get(phase.slots[kFrom]), phase.weight, phase.bias,
                                  kLayerNormEpsilon));
    } else if (phase.op == Op::kStage) {
      Unit unit{{program_.activations}, *this, phase};
      if (phase.mask != kNone) {
        const MaskRule& rule = program_.masks[phase.mask];
        unit.factor = Symbol(
            graph_.attr("mask")(rule.stream, rule.threshold, rule.scale, each_step, phase.units));
      }
      Stages::visit(phase.stage, [&]<class Stage>(Stage) { Stage::run(unit); });
    }
  }

  Symbol& block(Id id, int block) {
    return blocks_[{program_.root(id), program_.values[id].first_block + block}];
  }

  py::object get(Id id) {
    py::list parts;
    for (int i = 0; i < program_.values[id].blocks; ++i) parts.append(block(id, i).node);
    return graph_.attr("join")(parts);
  }

  void set(Id id, const py::object& node) {
    const Value& value = program_.values[id];
    for (int i = 0; i < value.blocks; ++i) {
      block(id, i) = Symbol(graph_.attr("take")(node, i * value.units, value.units));
    }
  }

  const Program& program_;
  py::object graph_;
  std::map<std::pair<Id, int>, Symbol> blocks_;
};

template <class Bound>
void define_symbolic(py::module_& module) {
  module.def("symbolic_step", [](const Bound& bound, int layer, bool training, py::object graph,
                                 const py::object& x, const py::list& states) {
    const Stack& stack = bound.stack(training);
    if (stack.first.interpreted || !stack.first.constants.empty() || layer < 0 ||
        layer >= stack.layers)
      throw py::value_error("there is no such built-in layer");
    return SymbolicStep(stack.program(layer), std::move(graph)).run(x, states);
  });
  // Of the mask on what a layer passes up.
  module.def("dropout_rule", [](const Bound& bound) {
    const MaskRule& rule = bound.stack(true).dropout;
    return py::make_tuple(rule.stream, rule.threshold, rule.scale);
  });
}

}  // namespace fastrnn::bindings
