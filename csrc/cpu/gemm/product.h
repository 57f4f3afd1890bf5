// A matrix product as the kernels receive it.
#pragma once

#include "cpu/runtime/rows.h"

namespace fastrnn::cpu {

// A panel of b, one tile wide and this many elements deep, is reused by every row tile of a block.
inline constexpr Index kDepthBlock = 256;
// So few rows do not repay a copy of the weights.
inline constexpr Index kFewRows = 64;
// In integers, this many elements follow each block of depth, and say what the integers stand for.
inline constexpr Index kScaleElements = 2;

// The right-hand side of a product, [depth, columns].
template <class T>
struct Matrix {
  enum Layout {
    kStrips,      // (k, n) is at k * stride + n / lanes * strip_stride + n % lanes; padded
    kIntegers,    // strips in which each element holds several k: see rounding_kernel.h
    kPairs,       // strips in which each element holds k and k + 1, rounded to bfloat16
    kRowMajor,    // (k, n) is at k * stride + n
    kColumnMajor  // (k, n) is at n * stride + k
  };
  T* data = nullptr;
  Layout layout = kStrips;
  Index stride = 0, strip_stride = 0;

  // In strips, n must be a whole number of vectors. In pairs k must be even, and in integers 0.
  FASTRNN_INLINE Matrix from(Index k, Index n, Index lanes) const {
    Index offset = layout == kColumnMajor ? n * stride + k : k * stride + n;
    if (layout <= kPairs) {
      offset =
          (layout == kPairs ? k / 2 : k) * stride + (n >> __builtin_ctzll(lanes)) * strip_stride;
    }
    return {data + offset, layout, stride, strip_stride};
  }
};

template <class T>
struct CacheHints {
  // What the caller touches next, to be fetched while the arithmetic runs.
  const T *next = nullptr, *next_end = nullptr;
  // Start with the last columns. Steps alternate, so each begins on weights that are still cached.
  bool descending = false;
  Index weights = 0;  // in all the products that take turns with this one, if there are others
};

// c = a·b + addend. Writes exactly [rows, columns].
template <class T>
struct Product {
  Index rows, columns, depth;
  Rows<T> a;  // [rows, depth], or [depth, rows] if transposed
  Matrix<T> b;
  Rows<T> c;
  Rows<T> addend = {};  // nothing, c itself, or one row with stride 0
  bool transposed = false;
  CacheHints<T> hints = {};
};

// Row- or column-major weights as they were before packing.
struct Unrounded {
  Matrix<float> matrix;
  Index columns;  // in each block
  int blocks = 1;
  Index pitch = 0;  // between those
};

// A product whose b is packed as integers. It is repeated for `blocks` runs of columns, which lie
// `pitch` apart in b, c and the addend, so that a is rounded only once.
struct IntegerProduct : Product<float> {
  const float* balance;  // if given, what each of b's rows was divided by
  Unrounded exact;       // in 16 bits, for the outliers of a
  int blocks = 1;
  Index pitch = 0;
};

// Shallower or narrower weights stay in float32: rounding a would cost more than it saves.
inline constexpr Index kMinIntegerDepth = 32, kMinIntegerColumns = 96;

// Whether no row of some weights has ruled integers out.
FASTRNN_INLINE bool is_balanced(const float* balance, Index depth) {
  bool all = true;
  for (Index k = 0; k < depth; ++k) all &= balance[k] == balance[k];
  return all;
}

// sums = the column sums of a, times b element by element if given, plus what sums held if `add` is
// set.
template <class T>
struct ColumnDots {
  Index rows, width;
  Rows<T> a, b;
  T* sums;
  bool add;
};

}  // namespace fastrnn::cpu
