// The arithmetic of fastrnn.train, on the layers' threads. NumPy's would run on one thread, or on
// BLAS's, which then spin on the cores that the next layer needs.
#pragma once

#include "cpu/gemm/product.h"
#include "cpu/train/jobs.h"

namespace fastrnn::cpu {

template <class T>
struct Train {
  // Of dense matrices. The addend is one row.
  static void multiply(const Product<T>& product);
  static void copy(const T* from, Index count, T* to);

  // rows[i] = table[tokens[i]], and the gradient of that. Both are dense.
  struct Lookup {
    const Index* tokens;
    Index count, entries, width;

    // They have been checked, but another thread may have written to them since.
    Index token(Index i) const { return larger(0, smaller(tokens[i], entries - 1)); }
  };
  static void look_up(const Lookup& lookup, const T* table, T* rows);
  static void sum_by_token(const Lookup& lookup, const T* rows, T* table);

  static void update(const Update<T>& job);
  static void scale(T* x, Index count, T factor);
  static double sum_of_squares(const T* x, Index count);
};

}  // namespace fastrnn::cpu
