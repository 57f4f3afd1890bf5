// The entry for every front end's losses: arrays in, a checked problem out.
#pragma once

#include "api/array.h"
#include "core/loss.h"

namespace fastrnn::api {

// What both losses take.
struct LossArguments {
  Array targets, weights, lengths, dloss;
  Index ignore_index = -100;
  double label_smoothing = 0;
  bool time_major = false;
  std::string reduction = "mean";
  std::string precision = "highest";  // of the linear loss's products
};

// On the host, the classes need not be adjacent.
struct StridedLoss : LossProblem {
  Index logit_stride, grad_stride;
};

// Results: the loss, then its gradient if that is wanted and there is no `out` to receive it. Half
// logits have a float32 loss.
StridedLoss loss_problem(const Array& logits, const LossArguments& arguments, bool with_grad,
                         const Array& out, const Allocate& allocate);

struct WantedGrads {
  bool x, weight, bias;
};

// Results: the loss, then the wanted gradients of x, the weight and the bias.
LinearLossProblem linear_loss_problem(const Array& x, const Array& weight, const Array& bias,
                                      const LossArguments& arguments, WantedGrads wanted,
                                      const Allocate& allocate);

// The checks that read all of the arrays. They call nothing of the front end's.
void check_values(const Criterion& criterion, const LossArguments& arguments);

}  // namespace fastrnn::api
