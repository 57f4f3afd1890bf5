// exp, log, sigmoid and tanh on vectors, each with a relative error of a few units in the last
// place.
#pragma once

#include <math.h>

#include "cpu/runtime/kernels.h"
#include "cpu/simd/vector.h"

namespace fastrnn::cpu {
namespace {

template <class T>
struct ExpConstants;

// kSeries holds (e^r - 1 - r) / r² for |r| <= ln(2) / 2, and kBernoulli holds
// (r / (e^r - 1) - 1 + r / 2) / r² in powers of r². At -kLimit the power
// of two has an exponent field of 0, so e^x underflows to exactly zero.
template <>
struct ExpConstants<float> {
  static constexpr int kMantissaBits = 23, kBias = 127;
  static constexpr float kLimit = 88, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  static constexpr float kSeries[] = {0.499999981f, 0.166665432f, 0.0416672018f, 0.00836658044f,
                                      0.00138825102f};  // minimax
  static constexpr float kBernoulli[] = {0.0833331287f, -0.0013833764f};
};

template <>
struct ExpConstants<double> {
  static constexpr int kMantissaBits = 52, kBias = 1023;
  static constexpr double kLimit = 709, kLn2High = 0.693147180369123816490,
                          kLn2Low = 1.90821492927058770002e-10;
  static constexpr double kSeries[] = {
      1. / 2,     1. / 6,      1. / 24,      1. / 120,      1. / 720,       1. / 5040,
      1. / 40320, 1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
  static constexpr double kBernoulli[] = {1. / 12,       -1. / 720,     1. / 30240,
                                          -1. / 1209600, 1. / 47900160, -691. / 1307674368000};
};

// e^x = power · e^r, with |r| <= ln(2) / 2.
template <class V>
struct Reduced {
  V power, r;
};

// For |x| <= kLimit.
template <class V>
FASTRNN_INLINE Reduced<V> reduce(V x) {
  using T = Element<V>;
  using C = ExpConstants<T>;
  // Adding this rounds to an integer, and leaves that integer plus the bias in the low bits.
  constexpr T kShifter = T(3ull << (C::kMantissaBits - 1)) + C::kBias;
  const V shifted = x * T(1.44269504088896340736) + kShifter, n = shifted - kShifter;
  using Unsigned = Vec<std::make_unsigned_t<Element<Bits<V>>>>;
  return {V(Unsigned(shifted) << C::kMantissaBits), x - n * C::kLn2High - n * C::kLn2Low};
}

// Lowest power first.
template <class V, class T, int kTerms>
FASTRNN_INLINE V polynomial(V x, const T (&terms)[kTerms]) {
  V sum = x * terms[kTerms - 1] + terms[kTerms - 2];
  FASTRNN_UNROLL
  for (int i = kTerms - 3; i >= 0; --i) sum = sum * x + terms[i];
  return sum;
}

template <class V>
FASTRNN_INLINE V small_expm1(V r) {
  return r * r * polynomial(r, ExpConstants<Element<V>>::kSeries) + r;
}

template <class V>
FASTRNN_INLINE V exp_of_nonpositive(V x) {
  const auto [power, r] = reduce(at_least(splat(-ExpConstants<Element<V>>::kLimit), x));
  return power * small_expm1(r) + power;
}

// For finite, positive and normal x, or NaN.
template <class V>
FASTRNN_INLINE V log_of_positive(V x) {
  using T = Element<V>;
  using C = ExpConstants<T>;
  // x = 2^n·m with m within a factor of √2 of 1, and log m = 2·atanh(s).
  const Bits<V> n = (Bits<V>(x) - Bits<V>(splat(T(0.7071067811865476)))) >> C::kMantissaBits;
  const V m = V(Bits<V>(x) - (n << C::kMantissaBits));
  const V s = (m - 1) / (m + 1);
  V series{};
  FASTRNN_UNROLL
  for (int i = sizeof(T) == 4 ? 4 : 10; i > 0; --i)
    series = (series + T(2) / (2 * i + 1)) * (s * s);
  const V power = __builtin_convertvector(n, V);
  const V log = power * C::kLn2High + (2 * s + (s * series + power * C::kLn2Low));
  return x == x ? log : x;
}

template <class V>
FASTRNN_INLINE V clamp(V x, Element<V> limit) {
  return at_most(splat(limit), at_least(splat(-limit), x));
}

template <class V>
FASTRNN_INLINE V clamped_expm1(V x) {
  const auto [power, r] = reduce(clamp(x, 40));
  return power * small_expm1(r) + (power - 1);
}

// For what only the C library has.
template <class V>
FASTRNN_INLINE V by_lanes(V x, float (*of_float)(float), double (*of_double)(double)) {
  for (int i = 0; i < kLanes<Element<V>>; ++i) {
    x[i] = sizeof(x[i]) == 4 ? of_float(float(x[i])) : Element<V>(of_double(x[i]));
  }
  return x;
}

template <class V>
struct VectorMath {
  // As it divides anyway, it takes e^r as (b + r) / b, and b = r / (e^r - 1) has a short series.
  static FASTRNN_INLINE V sigmoid(V x) {
    using T = Element<V>;
    const auto [power, r] = reduce(-clamp(x, ExpConstants<T>::kLimit));
    const V b = r * r * polynomial(r * r, ExpConstants<T>::kBernoulli) + (1 - r * T(0.5));
    return b / (power * (b + r) + b);
  }

  static FASTRNN_INLINE V tanh(V x) {
    const V grown = clamped_expm1(x + x);  // tanh(20) rounds to 1
    return grown / (grown + 2);
  }

  // The square of e^(x/2) overflows and underflows where e^x does.
  static FASTRNN_INLINE V exp(V x) {
    using T = Element<V>;
    const auto [power, r] = reduce(clamp(x * T(0.5), ExpConstants<T>::kLimit));
    const V root = power * small_expm1(r) + power;
    return root * root;
  }

  static FASTRNN_INLINE V expm1(V x) { return x > 40 ? exp(x) : clamped_expm1(x); }

  static FASTRNN_INLINE V log(V x) {
    constexpr auto kInfinity = Element<V>(__builtin_inf());
    const V special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(Element<V>(__builtin_nan(""))) : x;
    return x > 0 && x < kInfinity ? log_of_positive(x) : special;
  }

  // The quotient makes up for what the sum has rounded away.
  static FASTRNN_INLINE V log1p(V x) {
    const V sum = x + 1, kept = sum - 1;
    return kept == 0 ? x : kept == x ? log(sum) : log(sum) * (x / kept);
  }

  static FASTRNN_INLINE V erf(V x) { return by_lanes(x, ::erff, ::erf); }
  static FASTRNN_INLINE V erfc(V x) { return by_lanes(x, ::erfcf, ::erfc); }
  static FASTRNN_INLINE V sqrt(V x) { return square_root(x); }
  static FASTRNN_INLINE V relu(V x) { return at_least(V{}, x); }
  static FASTRNN_INLINE V abs(V x) { return at_least(-x, x); }
  static FASTRNN_INLINE V at_most_one(V x) { return at_most(splat(Element<V>(1)), x); }
  static FASTRNN_INLINE V where_positive(V test, V x) { return test <= 0 ? V{} : x; }
};

template <class T>
void evaluate(Function function, const T* from, T* to, Index count) {
  for (Index i = 0; i < count; i += kLanes<T>) {
    const Vec<T> x = load(from + i, count - i);
    store(to + i,
          function == Function::kExp       ? exp_of_nonpositive(x)
          : function == Function::kLog     ? log_of_positive(x)
          : function == Function::kSigmoid ? VectorMath<Vec<T>>::sigmoid(x)
                                           : VectorMath<Vec<T>>::tanh(x),
          count - i);
  }
}

}  // namespace
}  // namespace fastrnn::cpu

// Vector types differ between instruction sets, so each object instantiates its own.
template <class V>
struct fastrnn::Math : cpu::VectorMath<V> {};
