// The Layer class of an extension module: _call.py describes it. A Backend also supplies tape_size,
// kIsHost, run, Frozen, freeze and, on the host, sum_up.
#pragma once

#include <pybind11/stl.h>

#include <memory>
#include <optional>

#include "api/layer.h"
#include "bindings/arrays.h"
#include "bindings/unlocked.h"

namespace fastrnn::bindings {

inline api::Description read_description(const py::kwargs& given) {
  api::Description description;
  std::size_t known = 0;
  const auto read = [&]<class T>(const char* name, T& option) {
    if (!given.contains(name)) return;
    ++known;
    try {
      option = given[name].cast<T>();
    } catch (const py::cast_error&) {
      throw py::type_error(std::string(name) + " cannot be " + std::string(py::repr(given[name])));
    }
  };
  description.for_each_option(read);
  if (known < given.size())
    throw py::type_error("unknown option in " + std::string(py::repr(given)));
  return description;
}

inline Shape read_shape(const py::tuple& given) {
  if (given.size() > Shape::kMaxRank) throw py::value_error("x_shape must have at most 3 axes");
  Shape shape;
  for (const py::handle size : given) shape.sizes[shape.rank++] = PyLong_AsLongLong(size.ptr());
  if (PyErr_Occurred()) throw py::value_error("x_shape must hold integers");
  return shape;
}

template <class Backend>
class Layer {
  using States = std::optional<py::tuple>;

 public:
  explicit Layer(const py::kwargs& options)
      : layer_(std::make_shared<api::Layer>(read_description(options))) {
    for (const api::Declared& param : layer_->params()) names_.emplace_back(param.name);
  }

  const Stack& stack(bool training = true) const { return layer_->stack(training); }

  py::dict param_shapes() const { return shapes_of(layer_->params()); }
  py::dict constant_shapes() const { return shapes_of(layer_->constants()); }

  py::dict state_widths() const {
    py::dict widths;
    for (const Named& state : layer_->states()) widths[state.name.c_str()] = state.width;
    return widths;
  }

  Index summand_width(bool training) const {
    return layer_->stack(training).summand_column(stack().sweeps());
  }

  std::tuple<Index, Index, Index> tape_size(bool training) const {
    const TapeSize size = Backend::tape_size(layer_->stack(training));
    return {size.fixed, size.per_row, size.per_position};
  }

  // A copy that runs on these weights, packed. Its calls must be given the same ones, though only a
  // GPU reads them.
  Layer frozen(py::handle params, const std::string& precision, py::handle device) const {
    const auto rounding = Precision(api::choice("precision", precision, kFrozenPrecisionNames));
    Layer copy = *this;
    Backend backend(device);
    const Held held = hold(backend, params);
    const Unlocked unlocked;
    copy.frozen_ = Backend::freeze(layer_->stack(false), held.params, rounding);
    return copy;
  }

  py::tuple forward(py::handle params, py::handle x_in, const States& states_in,
                    const py::tuple& call_in, py::handle device) const {
    Backend backend(device);
    Results results(backend);
    const api::Call call = read_call(backend, call_in, false);
    if (frozen_ && (call.keep_tape || call.training)) {
      throw py::value_error("a frozen layer cannot be trained");
    }
    const Held held = frozen_ && Backend::kIsHost ? Held{} : hold(backend, params);
    const Stack& stack = layer_->stack(call.training);
    const Array x =
        stack.first.reads_tokens ? backend.view_anywhere(x_in, "x") : backend.view(x_in, "x");
    const api::TapeRule tape{.size = call.keep_tape ? Backend::tape_size(stack) : TapeSize{},
                             .skips_masked = Backend::kIsHost};
    const api::Checked checked(*layer_, call, held.params, x,
                               read_states(backend, states_in, false), tape, results.allocator());
    {
      const Unlocked unlocked;
      checked.check_tokens(x);
      backend.run(checked, frozen_.get());
    }
    py::object y = results.next(!layer_->single_step()), state = next_state(results);
    if (call.return_cells) y = py::make_tuple(y, results.next());
    return py::make_tuple(y, state, results.next(call.keep_tape));
  }

  py::tuple backward(py::handle params, py::handle tape, const py::tuple& x_shape, py::handle dy,
                     py::handle dcells, const States& dstates_in, const py::tuple& call_in,
                     bool input_grad, bool state_grad, const std::optional<py::tuple>& skipped,
                     py::handle device) const {
    Backend backend(device);
    Results results(backend);
    const api::Call call = read_call(backend, call_in, true);
    const Held held = hold(backend, params);
    const std::vector<Array> dstates = read_states(backend, dstates_in, true);
    api::Checked::Upstream upstream{read_shape(x_shape),
                                    backend.view(tape, "tape"),
                                    backend.view(dy, "dy"),
                                    backend.view(dcells, "dy's cells"),
                                    dstates,
                                    input_grad,
                                    state_grad};
    upstream.summands = !skipped;
    for (const py::str& name : names_) {
      upstream.param_grads.push_back(skipped && (skipped->empty() || !skipped->contains(name)));
    }
    const api::Checked checked(*layer_, call, held.params, upstream, results.allocator());
    {
      const Unlocked unlocked;
      backend.run(checked, nullptr);
    }
    const py::object dx = results.next(input_grad && !stack().first.reads_tokens);
    const py::object dstate = next_state(results, state_grad);
    if (upstream.summands) return py::make_tuple(results.next(), dx, dstate);
    py::dict grads;
    for (std::size_t i = 0; i < names_.size(); ++i) {
      if (upstream.param_grads[i]) grads[names_[i]] = results.next();
    }
    return py::make_tuple(grads, dx, dstate);
  }

  py::list sum_up(const py::tuple& summands, bool training, const std::vector<bool>& wanted,
                  py::handle device) const {
    if (wanted.size() != names_.size())
      throw py::value_error("wanted must have a flag for each parameter");
    Backend backend(device);
    Results results(backend);
    std::vector<Array> parts;
    for (const py::handle part : summands) parts.push_back(backend.view(part, "summands"));
    const SumProblem problem =
        api::sum_problem(*layer_, training, parts, wanted, results.allocator());
    {
      const Unlocked unlocked;
      backend.sum_up(layer_->stack(training), problem);
    }
    py::list grads;
    for (const bool is_wanted : wanted) grads.append(results.next(is_wanted));
    return grads;
  }

 private:
  struct Held {
    std::vector<Dense> params;
    std::vector<py::object> objects;  // another thread may replace the dict's entries
  };

  static py::dict shapes_of(const std::vector<api::Declared>& all) {
    py::dict shapes;
    for (const auto& [name, label, shape] : all) {
      shapes[name.c_str()] =
          py::tuple(py::cast(std::vector(shape.sizes, shape.sizes + shape.rank)));
    }
    return shapes;
  }

  // From a dict, or from a tuple in the order of the names.
  Held hold(Backend& backend, py::handle params) const {
    const bool by_name = PyDict_Check(params.ptr());
    if (by_name && py::len(params) != names_.size()) reject_unknown_names(params);
    if (!by_name && !(PyTuple_Check(params.ptr()) && py::len(params) == names_.size())) {
      throw py::value_error("params must be " + std::to_string(names_.size()) + " arrays");
    }
    Held held;
    held.params.reserve(names_.size());
    held.objects.reserve(names_.size());
    for (std::size_t i = 0; i < names_.size(); ++i) {
      PyObject* value = by_name ? PyDict_GetItem(params.ptr(), names_[i].ptr())
                                : PyTuple_GET_ITEM(params.ptr(), i);
      held.objects.push_back(py::reinterpret_borrow<py::object>(value ? value : Py_None));
      const Array array = backend.view(held.objects.back(), layer_->params()[i].label.c_str());
      held.params.push_back(layer_->checked_param(i, array));
    }
    return held;
  }

  void reject_unknown_names(py::handle params) const {
    const py::dict known = param_shapes();
    for (const py::handle name : py::list(py::reinterpret_borrow<py::object>(params))) {
      if (known.contains(name)) continue;
      throw py::value_error("params[" + std::string(py::repr(name)) +
                            "] is none of the layer's parameters, which are " +
                            std::string(py::repr(py::list(known))));
    }
  }

  // From a fastrnn._call.Call. pybind11 would ask a named tuple's class for each field.
  api::Call read_call(Backend& backend, const py::tuple& given, bool backward) const {
    if (given.size() != 13) throw py::type_error("call must be a Call");
    const auto field = [&](int i) { return py::handle(PyTuple_GET_ITEM(given.ptr(), i)); };
    const auto array = [&](int i, const char* name) {
      return backend.view_anywhere(field(i), name);
    };
    const auto flag = [&](int i) { return field(i).ptr() == Py_True; };
    const std::uint64_t seed = PyLong_AsUnsignedLongLong(field(11).ptr());
    if (PyErr_Occurred()) throw py::value_error("seed must lie between 0 and 2**64 - 1");
    api::Call call{.lengths = array(0, "lengths"),
                   .mask = backward ? Array{} : array(1, "mask"),
                   .reset = backward ? Array{} : array(2, "reset"),
                   .batch_sizes = array(3, "batch_sizes"),
                   .order = array(4, "order"),
                   .return_sequences = flag(6),
                   .return_cells = flag(7),
                   .training = flag(8),
                   .keep_tape = flag(9),
                   .dense_tape = flag(10),
                   .seed = seed,
                   .seed_offset = array(12, "seed_offset")};
    const py::tuple constants = py::reinterpret_borrow<py::object>(field(5));
    const std::vector<api::Declared>& declared = layer_->constants();
    for (std::size_t i = 0; i < constants.size(); ++i) {
      call.constants.push_back(backend.view(
          constants[i], i < declared.size() ? declared[i].label.c_str() : "constants"));
    }
    return call;
  }

  std::vector<Array> read_states(Backend& backend, const States& given, bool backward) const {
    std::vector<Array> states;
    const std::size_t count = given ? given->size() : 0, known = layer_->states().size();
    states.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
      states.push_back(backend.view(PyTuple_GET_ITEM(given->ptr(), i),
                                    layer_->state_label(std::min(i, known - 1), backward)));
    }
    return states;
  }

  // A single array, or a tuple of several.
  py::object next_state(Results<Backend>& results, bool exists = true) const {
    if (layer_->states().size() == 1) return results.next(exists);
    py::tuple state(layer_->states().size());
    for (std::size_t i = 0; i < state.size(); ++i)
      PyTuple_SET_ITEM(state.ptr(), i, results.next(exists).release().ptr());
    return state;
  }

  std::shared_ptr<const api::Layer> layer_;
  std::vector<py::str> names_;
  std::shared_ptr<const typename Backend::Frozen> frozen_;
};

template <class Backend>
void define_layer(py::module_& module) {
  using Bound = Layer<Backend>;
  py::class_<Bound> layer(module, "Layer", py::module_local());
  layer.def(py::init<const py::kwargs&>())
      .def("param_shapes", &Bound::param_shapes)
      .def("constant_shapes", &Bound::constant_shapes)
      .def("state_widths", &Bound::state_widths)
      .def("tape_size", &Bound::tape_size)
      .def("forward", &Bound::forward)
      .def("backward", &Bound::backward)
      .def("frozen", &Bound::frozen);
  if constexpr (Backend::kIsHost) {
    layer.def("summand_width", &Bound::summand_width).def("sum_up", &Bound::sum_up);
  }
}

}  // namespace fastrnn::bindings
