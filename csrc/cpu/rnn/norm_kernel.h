// Layer norm and its gradient.
#pragma once

#include "cpu/simd/sums.h"

namespace fastrnn::cpu {
namespace {

template <class T, class Term>
FASTRNN_INLINE Vec<T> row_means(Index rows, Index width, Term term) {
  return sum_rows<T>(rows, width, term) / T(width);
}

template <class T>
void norm(const Norm<T>& arguments) {
  const Norm<T> job = arguments;
  for (Index first = 0; first < job.rows; first += kLanes<T>) {
    const Index rows = smaller(kLanes<T>, job.rows - first);
    const Rows<T> from = job.from.from(first), to = job.to.from(first),
                  saved = job.saved.from(first);
    const Vec<T> means = row_means<T>(rows, job.width,
                                      [&](Index i, Index j, Index n)
                                          FASTRNN_INLINE_LAMBDA { return load(from[i] + j, n); });
    const Vec<T> variances =
        row_means<T>(rows, job.width, [&](Index i, Index j, Index n) FASTRNN_INLINE_LAMBDA {
          const Vec<T> centred = load_or(from[i] + j, n, splat(means[i])) - means[i];
          return centred * centred;
        });
    const Vec<T> inverses = 1 / square_root(variances + T(kLayerNormEpsilon));
    for (Index i = 0; i < rows; ++i) {
      const T mean = means[i], inverse = inverses[i];
      for_each_vector<T>(job.width, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
        const Vec<T> standard = (load(from[i] + j) - mean) * inverse;
        if (saved) store(saved[i] + j, standard);
        store(to[i] + j,
              standard * load(job.gain + j, n) + (job.bias ? load(job.bias + j, n) : Vec<T>{}));
      });
      if (saved) saved[i][job.width] = inverse;
    }
  }
}

template <class T>
void norm_grad(const Norm<T>& arguments) {
  const Norm<T> job = arguments;
  for (Index first = 0; first < job.rows; first += kLanes<T>) {
    const Index rows = smaller(kLanes<T>, job.rows - first);
    const Rows<T> from = job.from.from(first), to = job.to.from(first),
                  saved = job.saved.from(first);
    const auto dstandard = [&](Index i, Index j, Index n) FASTRNN_INLINE_LAMBDA {
      return load(from[i] + j, n) * load(job.gain + j, n);
    };
    const Vec<T> shifts = row_means<T>(rows, job.width, dstandard);
    const Vec<T> slopes =
        row_means<T>(rows, job.width, [&](Index i, Index j, Index n) FASTRNN_INLINE_LAMBDA {
          return dstandard(i, j, n) * load(saved[i] + j, n);
        });
    for (Index i = 0; i < rows; ++i) {
      const T shift = shifts[i], slope = slopes[i], inverse = saved[i][job.width];
      for_each_vector<T>(job.width, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
        const Vec<T> grad = (dstandard(i, j, n) - shift - load(saved[i] + j) * slope) * inverse;
        store(to[i] + j, grad);
      });
    }
  }
}

}  // namespace
}  // namespace fastrnn::cpu
