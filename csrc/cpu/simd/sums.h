// Sums along rows and along columns.
#pragma once

#include "cpu/runtime/kernels.h"
#include "cpu/simd/vector.h"

namespace fastrnn::cpu {
namespace {

// Lane i is the sum over row i of term(i, offset, n). Taking a vector's worth of rows at a time
// shares the slow sum across lanes, and the square root that follows, between them.
template <class T, class Term>
FASTRNN_INLINE Vec<T> sum_rows(Index rows, Index width, Term term) {
  Vec<T> sums[kLanes<T>] = {};
  for (Index i = 0; i < rows; ++i) {
    Vec<T> sum{}, other{};  // two chains of additions, in turn
    for_each_vector<T>(width, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
      const Vec<T> next = other + term(i, j, n);
      other = sum;
      sum = next;
    });
    sums[i] = sum + other;
  }
  return sum_each(sums);
}

template <class T>
void row_sums(Index rows, Index width, Rows<T> from, Rows<T> to) {
  for (Index first = 0; first < rows; first += kLanes<T>) {
    const Index count = smaller(kLanes<T>, rows - first);
    const Vec<T> sums =
        sum_rows<T>(count, width, [&](Index i, Index j, Index n) FASTRNN_INLINE_LAMBDA {
          return load(from[first + i] + j, n);
        });
    for (Index i = 0; i < count; ++i) *to[first + i] = sums[i];
  }
}

template <class T, int kVectors>
FASTRNN_INLINE void sum_columns(const ColumnDots<T>& job, Index first) {
  Vec<T> sums[kVectors] = {};
  constexpr Index kBlock = 32;  // rows: short sums round less
  for (Index top = 0; top < job.rows; top += kBlock) {
    Vec<T> block[kVectors] = {};
    for (Index i = top; i < smaller(top + kBlock, job.rows); ++i) {
      FASTRNN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Index j = first + v * kLanes<T>;
        block[v] += job.b ? load(job.a[i] + j) * load(job.b[i] + j) : load(job.a[i] + j);
      }
    }
    FASTRNN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] += block[v];
  }
  FASTRNN_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Index j = first + v * kLanes<T>, n = job.width - j;
    store(job.sums + j, job.add ? load(job.sums + j, n) + sums[v] : sums[v], n);
  }
}

template <class T>
void column_dots(const ColumnDots<T>& arguments) {
  const ColumnDots<T> job = arguments;
  Index j = 0;
  for (; job.width - j > 3 * kLanes<T>; j += 4 * kLanes<T>) sum_columns<T, 4>(job, j);
  for (; job.width - j > kLanes<T>; j += 2 * kLanes<T>) sum_columns<T, 2>(job, j);
  if (j < job.width) sum_columns<T, 1>(job, j);
}

}  // namespace
}  // namespace fastrnn::cpu
