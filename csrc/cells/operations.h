// What an interpreted stage is made of: a list of instructions that every unit runs on its own
// registers.
#pragma once

#include "cells/activations.h"

namespace fastrnn {

enum class Operation {
  // On one register.
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kSqrt,
  kErf,
  kErfc,
  kSigmoid,
  kTanh,
  // On two. A comparison gives 0 or 1.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kLess,
  kLessEqual,
  kEqual,
  // On a derivative b: times a, over a, or times the slope where the function's result is a. A zero
  // stays zero whatever a is, since it may stand for a result that nothing uses.
  kScale,
  kUnscale,
  kSigmoidGrad,
  kTanhGrad,
  // On three.
  kSelect,
  // Between a register and something else.
  kLoad,
  kSpread,
  kStore,
  kNumber,
  kDraw
};

inline constexpr const char* kOperationNames[] = {
    "exp",       "expm1",  "log",        "log1p",    "sqrt",     "erf",     "erfc",
    "sigmoid",   "tanh",   "add",        "subtract", "multiply", "divide",  "maximum",
    "minimum",   "less",   "less_equal", "equal",    "scale",    "unscale", "sigmoid_grad",
    "tanh_grad", "select", "load",       "spread",   "store",    "number",  "draw"};

inline constexpr int kArithmetic = int(Operation::kLoad);  // the operations that `compute` takes

FASTRNN_INLINE constexpr int operands_of(Operation operation) {
  return operation < Operation::kAdd ? 1 : operation < Operation::kSelect ? 2 : 3;
}

template <class V>
FASTRNN_INLINE V compute(Operation operation, V a, V b, V c) {
  using enum Operation;
  const V zero{}, one = zero + 1;
  switch (operation) {
    case kExp:
      return Math<V>::exp(a);
    case kExpm1:
      return Math<V>::expm1(a);
    case kLog:
      return Math<V>::log(a);
    case kLog1p:
      return Math<V>::log1p(a);
    case kSqrt:
      return Math<V>::sqrt(a);
    case kErf:
      return Math<V>::erf(a);
    case kErfc:
      return Math<V>::erfc(a);
    case kSigmoid:
      return Math<V>::sigmoid(a);
    case kTanh:
      return Math<V>::tanh(a);
    case kAdd:
      return a + b;
    case kSubtract:
      return a - b;
    case kMultiply:
      return a * b;
    case kDivide:
      return a / b;
    case kMaximum:
      return a == a ? (a > b ? a : b) : a;  // NaN on either side goes through
    case kMinimum:
      return a == a ? (a < b ? a : b) : a;
    case kLess:
      return a < b ? one : zero;
    case kLessEqual:
      return a <= b ? one : zero;
    case kEqual:
      return a == b ? one : zero;
    case kScale:
      return b == 0 ? zero : b * a;
    case kUnscale:
      return b == 0 ? zero : b / a;
    case kSigmoidGrad:
      return b == 0 ? zero : StandardFunctions<V>::gate_grad(a, b);
    case kTanhGrad:
      return b == 0 ? zero : StandardFunctions<V>::activation_grad(a, b);
    default:
      return a != 0 ? b : c;
  }
}

}  // namespace fastrnn
