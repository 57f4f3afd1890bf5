// The two functions that a cell applies, for its gates and for the rest. Their gradients take the
// function's result and the gradient of that.
#pragma once

#include "cells/list.h"

namespace fastrnn {

// Each back end defines this for its value types, with the static functions sigmoid(x), tanh(x),
// relu(x), abs(x), at_most_one(x) and where_positive(test, x), and those that operations.h calls.
// All of them let NaN through.
template <class V>
struct Math;

enum class Activation { kTanh, kRelu, kLinear, kSigmoid, kSoftsign };

inline constexpr const char* kActivationNames[] = {"tanh", "relu", "linear", "sigmoid", "softsign"};

struct Activations {
  Activation activation = Activation::kTanh;
  double gate_slope = 0;  // of a hard sigmoid; 0 stands for the smooth one

  bool operator==(const Activations&) const = default;
};

// Every stage is compiled twice: for these, and for a choice made at run time.
template <class V>
struct StandardFunctions {
  static constexpr bool kGeneral = false;

  FASTRNN_INLINE StandardFunctions(const Activations& = {}) {}
  static FASTRNN_INLINE V gate(V x) { return Math<V>::sigmoid(x); }
  static FASTRNN_INLINE V gate_grad(V y, V dy) { return dy * (y * (1 - y)); }
  static FASTRNN_INLINE V activation(V x) { return Math<V>::tanh(x); }
  static FASTRNN_INLINE V activation_grad(V y, V dy) { return dy * (1 - y * y); }
};

// T is the type of V's elements.
template <class V, class T>
class GeneralFunctions {
  using Standard = StandardFunctions<V>;

 public:
  static constexpr bool kGeneral = true;

  FASTRNN_INLINE GeneralFunctions(const Activations& chosen)
      : kind_(chosen.activation), slope_(T(chosen.gate_slope)) {}

  FASTRNN_INLINE V gate(V x) const {
    if (slope_ == 0) return Standard::gate(x);
    return Math<V>::at_most_one(Math<V>::relu(slope_ * x + T(0.5)));
  }

  FASTRNN_INLINE V gate_grad(V y, V dy) const {
    if (slope_ == 0) return Standard::gate_grad(y, dy);
    return Math<V>::where_positive(y * (1 - y), slope_ * dy);
  }

  FASTRNN_INLINE V activation(V x) const {
    if (kind_ == Activation::kRelu) return Math<V>::relu(x);
    if (kind_ == Activation::kTanh) return Standard::activation(x);
    if (kind_ == Activation::kSigmoid) return Standard::gate(x);
    return kind_ == Activation::kSoftsign ? x / (1 + Math<V>::abs(x)) : x;
  }

  FASTRNN_INLINE V activation_grad(V y, V dy) const {
    if (kind_ == Activation::kRelu) return Math<V>::where_positive(y, dy);
    if (kind_ == Activation::kTanh) return Standard::activation_grad(y, dy);
    if (kind_ == Activation::kSigmoid) return Standard::gate_grad(y, dy);
    const V room = 1 - Math<V>::abs(y);
    return kind_ == Activation::kSoftsign ? dy * room * room : dy;
  }

 private:
  Activation kind_;
  T slope_;
};

}  // namespace fastrnn
