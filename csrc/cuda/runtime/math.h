// Arithmetic on a GPU's scalars.
#pragma once

#include <math.h>

#include "cells/activations.h"
#include "cuda/runtime/primitives.h"

namespace fastrnn::cuda {

FASTRNN_DEVICE float exponential(float x) { return fast_exp(x); }
FASTRNN_DEVICE double exponential(double x) { return ::exp(x); }
FASTRNN_DEVICE float reciprocal(float x) { return fast_reciprocal(x); }
FASTRNN_DEVICE double reciprocal(double x) { return 1 / x; }

// Unlike `smaller` and `larger`, these stay within 32 bits.
FASTRNN_DEVICE int minimum(int a, int b) { return a < b ? a : b; }
FASTRNN_DEVICE int maximum(int a, int b) { return a < b ? b : a; }

// The first number below `count` for which `holds` is false, or `count`. It must be true up to
// there.
template <class Predicate>
FASTRNN_DEVICE int partition_point(int count, const Predicate& holds) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    holds(middle) ? low = middle + 1 : high = middle;
  }
  return low;
}

template <class T>
FASTRNN_DEVICE T not_a_number() {
  return bits_as<float>(0x7FC00000u);
}

template <class T>
struct ScalarMath {
  static FASTRNN_DEVICE T sigmoid(T x) { return reciprocal(1 + exponential(-x)); }
  static FASTRNN_DEVICE T tanh(T x) { return ::tanh(x); }
  static FASTRNN_DEVICE T exp(T x) { return ::exp(x); }
  static FASTRNN_DEVICE T expm1(T x) { return ::expm1(x); }
  static FASTRNN_DEVICE T log(T x) { return ::log(x); }
  static FASTRNN_DEVICE T log1p(T x) { return ::log1p(x); }
  static FASTRNN_DEVICE T sqrt(T x) { return ::sqrt(x); }
  static FASTRNN_DEVICE T erf(T x) { return ::erf(x); }
  static FASTRNN_DEVICE T erfc(T x) { return ::erfc(x); }
  static FASTRNN_DEVICE T relu(T x) { return x < 0 ? 0 : x; }
  static FASTRNN_DEVICE T abs(T x) { return x < 0 ? -x : x; }
  static FASTRNN_DEVICE T at_most_one(T x) { return x > 1 ? 1 : x; }
  static FASTRNN_DEVICE T where_positive(T test, T x) { return test <= 0 ? 0 : x; }
};

// Between a type in memory and the one that arithmetic on it uses.
FASTRNN_DEVICE float widen(float x) { return x; }
FASTRNN_DEVICE double widen(double x) { return x; }
FASTRNN_DEVICE float widen(Half x) { return from_half(x); }
FASTRNN_DEVICE float widen(BFloat16 x) { return bits_as<float>(std::uint32_t(x.bits) << 16); }

FASTRNN_DEVICE void narrow(float x, float& to) { to = x; }
FASTRNN_DEVICE void narrow(double x, double& to) { to = x; }
FASTRNN_DEVICE void narrow(float x, Half& to) { to = to_half(x); }
FASTRNN_DEVICE void narrow(float x, BFloat16& to) { to = to_bfloat16(x); }

template <class Stored, class T>
FASTRNN_DEVICE Stored narrowed(T x) {
  Stored stored;
  narrow(x, stored);
  return stored;
}

// Of an array that holds T or halves.
template <class T>
FASTRNN_DEVICE T read_element(const void* data, DType dtype, Index i) {
  if (dtype == DType::kFloat16) return widen(static_cast<const Half*>(data)[i]);
  if (dtype == DType::kBFloat16) return widen(static_cast<const BFloat16*>(data)[i]);
  return static_cast<const T*>(data)[i];
}

template <class T>
FASTRNN_DEVICE void write_element(void* data, DType dtype, Index i, T value) {
  if (dtype == DType::kFloat16) return narrow(float(value), static_cast<Half*>(data)[i]);
  if (dtype == DType::kBFloat16) return narrow(float(value), static_cast<BFloat16*>(data)[i]);
  static_cast<T*>(data)[i] = value;
}

// Calls visit(Stored{}) with T, or with the half type that `dtype` names.
FASTRNN_EITHER_SIDE
template <class T, class Visitor>
FASTRNN_INLINE void visit_stored(DType dtype, const Visitor& visit) {
  if constexpr (sizeof(T) == 4) {
    if (dtype == DType::kFloat16) return visit(Half{});
    if (dtype == DType::kBFloat16) return visit(BFloat16{});
  }
  visit(T{});
}

// Over each run of `lanes` lanes, a power of two. Every lane gets the same bits.
template <class T>
FASTRNN_DEVICE T sum_lanes(T value, int lanes = kWarp) {
  for (int mask = lanes / 2; mask; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

}  // namespace fastrnn::cuda

template <>
struct fastrnn::Math<float> : fastrnn::cuda::ScalarMath<float> {};
template <>
struct fastrnn::Math<double> : fastrnn::cuda::ScalarMath<double> {};
