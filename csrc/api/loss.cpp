#include "api/loss.h"

#include <sstream>
#include <utility>

namespace fastrnn::api {
namespace {

// The arguments, checked against the array that has the positions.
class Positions {
 public:
  Criterion criterion;
  Shape loss_shape;

  Positions(const Array& scores, Index classes, const LossArguments& a)
      : axes_(scores.shape.rank - 1) {
    if (axes_ != 1 && axes_ != 2) {
      scores.reject("have shape [batch, steps, width] or [batch, width]", scores.shape.text());
    }
    if (!(a.label_smoothing >= 0 && a.label_smoothing <= 1)) {
      std::ostringstream message;
      message << "label_smoothing must lie between 0 and 1, got " << a.label_smoothing;
      throw std::invalid_argument(message.str());
    }
    extent_ = axes_ == 2 ? Extent::of(scores, a.time_major) : Extent{scores.shape[0], 1, false};
    extent_.check_limits(scores);
    const Shape positions = axes_ == 2 ? extent_.shape() : Shape{extent_.batch};
    const char* axes = axes_ == 2 ? extent_.axes() : "[batch]";
    if (!a.targets) a.targets.reject("be integers", "None");
    if (a.lengths && axes_ == 1) a.lengths.reject("go with a time axis", "only [batch] positions");

    Criterion& c = criterion;
    c.batch = extent_.batch;
    c.steps = extent_.steps;
    c.classes = classes;
    c.targets = sequence(a.targets.of(DType::kInt64).shaped(positions, axes));
    c.weights = sequence(a.weights.of(DType::kFloat64).shaped(positions, axes));
    c.lengths = checked_lengths(a.lengths, extent_);
    c.ignore_index = a.ignore_index;
    c.smoothing = a.label_smoothing;
    c.reduction = Reduction(choice("reduction", a.reduction, kReductionNames));
    c.time_major = extent_.time_major;
    if (c.reduction == Reduction::kNone) loss_shape = positions;
    if (c.reduction == Reduction::kPerSequence || c.reduction == Reduction::kPerStep) {
      loss_shape = {c.results()};
    }
    c.dloss_is_scalar = a.dloss.shape.rank == 0;
    if (!c.dloss_is_scalar) a.dloss.shaped(loss_shape, "the shape of the loss");
    c.dloss = static_cast<const double*>(a.dloss.of(DType::kFloat64).dense());
    checked_product(c.batch * c.steps, 64);
    if (c.classes == 0) throw std::invalid_argument("logits must have at least one class, got 0");
  }

  Sequence sequence(const Array& array) const { return array.sequence(extent_.time_major, axes_); }

 private:
  int axes_;
  Extent extent_{};
};

Array like(const Array& array, bool wanted, const Allocate& allocate) {
  if (!wanted || !array) return {};
  return Array::dense_at(allocate(array.shape, array.dtype), array.shape, array.dtype);
}

// Takes the stride of the classes out of an array on the host, so that the rest is a Sequence.
Index take_class_stride(Array& array) {
  if (!array || !array.on_host || array.shape.last() == 1) return 1;
  return std::exchange(array.strides[array.shape.rank - 1], 1);
}

}  // namespace

StridedLoss loss_problem(const Array& logits, const LossArguments& arguments, bool with_grad,
                         const Array& out, const Allocate& allocate) {
  const DType dtype = logits.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  if (logits.on_host || !is_half(logits.dtype))
    logits.of(dtype);  // only a GPU's kernel reads halves
  const Positions positions(logits, logits.shape.last(), arguments);
  out.of(logits.dtype).shaped(logits.shape, "the shape of logits");
  if (!out.writable) out.reject("be writable", "a read-only array");
  void* loss = allocate(positions.loss_shape, dtype);
  Array from = logits, to = out ? out : like(logits, with_grad, allocate);
  const Index logit_stride = take_class_stride(from), grad_stride = take_class_stride(to);
  return {
      {logits.dtype, positions.criterion, positions.sequence(from), loss, positions.sequence(to)},
      logit_stride,
      grad_stride};
}

LinearLossProblem linear_loss_problem(const Array& x, const Array& weight, const Array& bias,
                                      const LossArguments& arguments, WantedGrads wanted,
                                      const Allocate& allocate) {
  if (weight.shape.rank != 2 || weight.shape[0] == 0 || weight.shape[1] == 0) {
    weight.reject("have shape [classes, width], both at least 1", weight.shape.text());
  }
  const Index classes = weight.shape[0], width = x.shape.last();
  if (x.dtype != DType::kFloat64) x.of(DType::kFloat32);
  const Positions positions(x, classes, arguments);
  const bool has_bfloat16_weight =
      weight.on_host && weight.dtype == DType::kBFloat16 && x.dtype == DType::kFloat32;
  if (weight.of(has_bfloat16_weight ? weight.dtype : x.dtype).shape[1] != width) {
    weight.reject("have shape [classes, " + std::to_string(width) + "], by the width of x",
                  weight.shape.text());
  }
  bias.of(x.dtype).shaped({classes}, "[classes]");
  const bool allows_float16 = arguments.precision == "fp16";  // from PyTorch's float16 alone
  const auto precision = allows_float16
                             ? Precision::kTf32
                             : Precision(choice("precision", arguments.precision, kPrecisionNames));
  if (precision != Precision::kHighest && x.dtype == DType::kFloat64) {
    throw std::invalid_argument("precision must be 'highest' with float64 weights, got '" +
                                arguments.precision + "'");
  }
  return {x.dtype,
          positions.criterion,
          width,
          positions.sequence(x),
          weight.dense(),
          bias.dense(),
          allocate(positions.loss_shape, x.dtype),
          positions.sequence(like(x, wanted.x, allocate)),
          like(weight, wanted.weight, allocate).data,
          like(bias, wanted.bias, allocate).data,
          precision,
          has_bfloat16_weight,
          allows_float16};
}

void check_values(const Criterion& criterion, const LossArguments& a) {
  if (!a.targets.on_host || !a.weights.on_host || !a.lengths.on_host) return;
  const Criterion c = criterion;
  for (Index row = 0; row < c.batch; ++row) {
    for (Index step = 0; step < c.steps; ++step) {
      const double weight = c.weight(row, step);
      const Index target = c.target(row, step);
      if (weight != 0 && (target < 0 || target >= c.classes)) {
        a.targets.reject("lie between 0 and " + std::to_string(c.classes - 1) +
                             " or equal ignore_index (" + std::to_string(c.ignore_index) + ")",
                         std::to_string(target) + Extent::position(row, step));
      }
      if (weight < 0 && c.is_mean()) {
        a.weights.reject(
            "not be negative under a mean (signed factors need reduction='sum' or 'none')",
            std::to_string(weight) + Extent::position(row, step));
      }
    }
  }
}

}  // namespace fastrnn::api
