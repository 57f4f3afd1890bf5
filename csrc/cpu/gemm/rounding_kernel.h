// Rounds one block of an operand's depth to integers, with a step for each row of a or column of b.
//
// In a block of E elements, element e holds the depths e, e + E, and so on. A sum does not mind the
// order, and this one needs no shuffles.
#pragma once

#include "cpu/gemm/integer_formats.h"

namespace fastrnn::cpu {
namespace {

constexpr Index kN = kLanes<float>;
// Adding this rounds to an integer, and leaves that in the low bits.
constexpr float kShifter = 3 << 22;
// Anything smaller counts as zeros: the inverse of its step would overflow.
constexpr float kLeastSize = 1e-33f;

FASTRNN_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & INT32_MAX); }

// Every lane of the result combines all of x's.
template <int kSpan = kN / 2, class Combine>
FASTRNN_INLINE Floats fold(Floats x, Combine combine) {
  x = combine(x, shuffle(x, x, [](int i) { return i ^ kSpan; }));
  if constexpr (kSpan > 1) x = fold<kSpan / 2>(x, combine);
  return x;
}

FASTRNN_INLINE Floats sum_of(Floats x) {
  return fold(x, [](Floats a, Floats b) { return a + b; });
}

FASTRNN_INLINE Floats max_of(Floats x) {
  return fold(x, [](Floats a, Floats b) { return at_least(a, b); });
}

// One element in each lane, from shifted(i), the i-th of its values plus kShifter.
template <class Format, class Shifted>
FASTRNN_INLINE Floats joined(Shifted shifted) {
  constexpr int kBits = 32 / Format::kPerElement;
  Vec<std::uint32_t> element{};
  FASTRNN_UNROLL
  for (int i = 0; i < Format::kPerElement; ++i) {
    element |= (Vec<std::uint32_t>(shifted(i)) & ((1u << kBits) - 1)) << i * kBits;
  }
  return Floats(element);
}

// Values that lie one after the other, each times its factor if there are any.
struct Line {
  const float *values, *factors;
  Index depth;

  FASTRNN_INLINE Floats at(Index k, Index n) const {
    return factors ? load(values + k, n) * load(factors + k, n) : load(values + k, n);
  }
};

// Of a line, or of each of a vector's columns.
struct Size {
  Floats peak{}, norm{};

  // By Cauchy-Schwarz, no sum of products of two such operands overflows 32 bits. NaN stays.
  FASTRNN_INLINE Floats int16_step() const {
    return at_least(peak * (1.f / 32767), norm * (1.f / 46000));
  }
};

// The norm is NaN unless all the values are finite.
FASTRNN_INLINE Size size_of(const Line& line) {
  Floats peak{}, squares[2] = {};
  Index k = 0;
  for (; k + 2 * kN <= line.depth; k += 2 * kN) {
    const Floats first = line.at(k, kN), second = line.at(k + kN, kN);
    peak = at_least(peak, at_least(magnitude(first), magnitude(second)));
    squares[0] += first * first, squares[1] += second * second;
  }
  for (; k < line.depth; k += kN) {
    const Floats x = line.at(k, line.depth - k);
    peak = at_least(peak, magnitude(x)), squares[0] += x * x;
  }
  peak = max_of(peak);
  if ((peak[0] > 1e-15f && peak[0] < 1e15f) || peak[0] == 0) {
    return {peak, square_root(sum_of(squares[0] + squares[1]))};
  }
  // Faded gradients' squares would underflow.
  Floats shares{};
  for (k = 0; k < line.depth; k += kN) {
    const Floats share = line.at(k, line.depth - k) / peak;
    shares += share * share;
  }
  return {peak, peak * square_root(sum_of(shares))};
}

FASTRNN_INLINE Floats inverse_of(Floats step) {
  return step > kLeastSize / 32767 ? 1 / step : Floats{};
}

// Writes the elements of line / step + zero, then those two, and may spoil the rest of a vector.
template <class Format>
FASTRNN_INLINE void round_line(const Line& line, Floats step, Floats zero, float* to) {
  constexpr Index kLast = Format::kPerElement - 1;
  const Index elements = ceil_div(line.depth, Format::kPerElement);
  const Floats inverse = inverse_of(step), shift = zero + kShifter;
  const auto round = [&](Index e, auto lanes) FASTRNN_INLINE_LAMBDA {
    store(to + e, joined<Format>([&](int i) FASTRNN_INLINE_LAMBDA {
            const Index k = i * elements + e;
            return line.at(k, lanes(k)) * inverse + shift;
          }));
  };
  Index e = 0;
  for (; kLast * elements + e + kN <= line.depth; e += kN) round(e, [](Index) { return kN; });
  for (; e < elements; e += kN) round(e, [&](Index k) { return larger(line.depth - k, 0); });
  to[elements] = step[0], to[elements + 1] = zero[0];
}

// The largest sum, in size, of the first two or the last two bytes of an element.
FASTRNN_INLINE Floats largest_pair(const Line& line) {
  const Index elements = ceil_div(line.depth, 4);
  Floats peak{};
  for (Index first : {Index(0), 2 * elements}) {
    for_each_vector<float>(elements, [&](Index e, Index n) FASTRNN_INLINE_LAMBDA {
      const auto at = [&](Index k) { return line.at(k, larger(smaller(n, line.depth - k), 0)); };
      peak = at_least(peak, magnitude(at(first + e) + at(first + elements + e)));
    });
  }
  return max_of(peak);
}

// A column of weights, or a row of the values that they multiply.
template <class Format, bool kWeights>
FASTRNN_INLINE void round_line(const Line line, float* to) {
  if constexpr (Format::kPerElement == 2) {
    round_line<Format>(line, size_of(line).int16_step(), Floats{}, to);
  } else {
    Floats below{}, above{}, poison{};  // the last is NaN unless all the values are finite
    for_each_vector<float>(line.depth, [&](Index k, Index n) FASTRNN_INLINE_LAMBDA {
      const Floats x = load(line.values + k, n);
      below = at_most(x, below), above = at_least(x, above);
      poison = Floats(Ints(poison) | Ints(x * 0));
    });
    below = max_of(-below), above = max_of(above), poison = sum_of(poison);
    const Line plain{line.values, nullptr, line.depth};
    if constexpr (kWeights) {
      Floats peak = at_least(below, above);
      if constexpr (requires { Format::kLimitsPairs; }) peak = at_least(peak, largest_pair(plain));
      return round_line<Format>(plain, peak / 127 + poison, Floats{}, to);
    }
    // Values need not lie around zero, but zero stays exact. That moves the range by up to half a
    // step, and the two margins keep it from rounding outwards.
    const Floats step = (below + above) * (1 / 254.99f) + poison;
    const Floats zero = (below * inverse_of(step) + 0.005f + kShifter) - kShifter;
    round_line<Format>(plain, step, zero + float(Format::kLowest), to);
  }
}

// One vector of a row-major operand's columns, with each row times its factor.
class Columns {
 public:
  // Each column's sum of squares, plain and with the rows' `weights`.
  Floats squares{}, weighted{};
  Floats peak{};

  FASTRNN_INLINE Columns(Rows<const float> from, Index depth, Index lanes, const float* factors,
                         const float* weights)
      : elements_(ceil_div(depth, 2)) {
    Floats sums[2][2] = {}, top{};
    const auto take = [&](Index k, Floats* sum) FASTRNN_INLINE_LAMBDA {
      __builtin_prefetch(from[k] + 2 * kN, 0, 2);
      const Floats x = scaled_[k] = load(from[k], lanes) * factors[k];
      sum[0] += x * x, sum[1] += x * x * weights[k];
      return magnitude(x);
    };
    for (Index k = 0; k + 1 < depth; k += 2) {
      top = at_least(top, at_least(take(k, sums[0]), take(k + 1, sums[1])));
    }
    if (depth % 2) top = at_least(top, take(depth - 1, sums[0])), scaled_[depth] = Floats{};
    squares = sums[0][0] + sums[1][0], weighted = sums[0][1] + sums[1][1], peak = top;
  }

  // Writes the elements, and then the steps times `scale`.
  template <class Format>
  FASTRNN_INLINE void round(Rows<float> to, Floats scale) const {
    const Floats step = Size{peak, square_root(squares)}.int16_step(), inverse = inverse_of(step);
    const Index elements = elements_;
    for (Index e = 0; e < elements; ++e) {
      store(to[e], joined<Format>([&](int i) FASTRNN_INLINE_LAMBDA {
              return scaled_[i * elements + e] * inverse + kShifter;
            }));
    }
    store(to[elements], step * scale);
  }

 private:
  Index elements_;
  Floats scaled_[2 * kDepthBlock];  // the rows of weights often share a few cache sets
};

}  // namespace
}  // namespace fastrnn::cpu
