// The parts of fastrnn.train that are kernels, as they receive their work.
#pragma once

#include "cpu/runtime/rows.h"

namespace fastrnn::cpu {

// Adam's step, or without a `mean`, RMSProp's. The caller folds Adam's corrections into `eps` and
// `rate`.
template <class T>
struct Update {
  Index count;
  T* param;
  const T* grad;
  T *mean_square, *mean;
  double decay, momentum, eps, rate;
};

template <class T>
struct TrainKernels {
  void (*update)(const Update<T>&);
  void (*scale)(T* x, Index count, T factor);
  // These two sum in double.
  double (*sum_of_squares)(const T* x, Index count);
  void (*sum_of_rows)(Rows<const T> rows, const Index* picks, Index count, Index width, T* sum);
};

}  // namespace fastrnn::cpu
