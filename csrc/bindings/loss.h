// The loss functions of an extension module. A Backend also supplies loss and linear_loss.
#pragma once

#include <pybind11/stl.h>

#include <tuple>

#include "api/loss.h"
#include "bindings/arrays.h"
#include "bindings/unlocked.h"

namespace fastrnn::bindings {

// (targets, weights, lengths, dloss, ignore_index, label_smoothing, time_major, reduction)
using CriterionTuple =
    std::tuple<py::object, py::object, py::object, py::object, Index, double, bool, std::string>;

template <class Backend>
api::LossArguments read_criterion(Backend& backend, const CriterionTuple& given) {
  const auto& [targets, weights, lengths, dloss, ignore_index, smoothing, time_major, reduction] =
      given;
  return {backend.view_anywhere(targets, "targets"),
          backend.view_anywhere(weights, "weights"),
          backend.view_anywhere(lengths, "lengths"),
          backend.view_anywhere(dloss, "dloss"),
          ignore_index,
          smoothing,
          time_major,
          reduction};
}

// Returns (loss, dlogits).
template <class Backend>
py::tuple loss(py::handle logits, const CriterionTuple& criterion, bool with_grad, py::object out,
               py::handle device) {
  Backend backend(device);
  Results results(backend);
  const Array scores = backend.view(logits, "logits");
  const api::LossArguments arguments = read_criterion(backend, criterion);
  const api::StridedLoss problem = api::loss_problem(scores, arguments, with_grad,
                                                     backend.view(out, "out"), results.allocator());
  {
    const Unlocked unlocked;
    api::check_values(problem.criterion, arguments);
    backend.loss(problem);
  }
  const py::object value = results.next();
  return py::make_tuple(value, out.is_none() ? results.next(with_grad) : out);
}

// Returns (loss, dx, dweight, dbias).
template <class Backend>
py::tuple linear_loss(py::handle x, py::handle weight, py::handle bias,
                      const CriterionTuple& criterion, bool x_grad, bool weight_grad,
                      bool bias_grad, const std::string& precision, py::handle device) {
  Backend backend(device);
  Results results(backend);
  const Array arrays[] = {backend.view(x, "x"), backend.view(weight, "weight"),
                          backend.view(bias, "bias")};
  api::LossArguments arguments = read_criterion(backend, criterion);
  arguments.precision = precision;
  const LinearLossProblem problem =
      api::linear_loss_problem(arrays[0], arrays[1], arrays[2], arguments,
                               {x_grad, weight_grad, bias_grad}, results.allocator());
  {
    const Unlocked unlocked;
    api::check_values(problem.criterion, arguments);
    backend.linear_loss(problem);
  }
  const py::object made[] = {results.next(), results.next(x_grad), results.next(weight_grad),
                             results.next(bias_grad && !bias.is_none())};
  return py::make_tuple(made[0], made[1], made[2], made[3]);
}

template <class Backend>
void define_losses(py::module_& module) {
  module.def("loss", &loss<Backend>);
  module.def("linear_loss", &linear_loss<Backend>);
}

}  // namespace fastrnn::bindings
