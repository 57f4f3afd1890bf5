// The CPU back end's entry points. They need no lock, and any number may run at once.
#pragma once

#include <memory>

#include "core/loss.h"
#include "core/stack.h"

namespace fastrnn::cpu {

// A stack's weights, packed once for many inference calls.
struct Frozen {
  virtual ~Frozen() = default;
};

std::unique_ptr<Frozen> freeze(const Stack& stack, std::span<const Dense> params,
                               Precision precision);

TapeSize tape_size(const Stack& stack);

// With `frozen`, the problem needs no params and must have no tape.
void run(const Stack& stack, const Problem& problem, const Frozen* frozen);

void sum_up(const Stack& stack, const SumProblem& problem);

// The strides lead from one class to the next.
void loss(const LossProblem& problem, Index logit_stride, Index grad_stride);
void linear_loss(const LinearLossProblem& problem);

}  // namespace fastrnn::cpu
