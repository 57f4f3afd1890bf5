// Products of a few rows with column-major weights, which are read where they lie. A single step
// through weights that are not packed would otherwise spend most of its time transposing them.
#pragma once

#include "cpu/gemm/product.h"
#include "cpu/simd/halves.h"

namespace fastrnn::cpu {
namespace {

constexpr int kDotColumns = 4, kDotRows = kRegisters == 32 ? 4 : kRegisters == 16 ? 3 : 2;

// Each result costs a sum across a vector, which only a deep product repays for many rows.
template <class T>
FASTRNN_INLINE bool suits_dots(const Product<T>& job) {
  const Index most_rows = smaller(larger(job.depth / 4, 3), kFewRows);
  return job.b.layout == Matrix<T>::kColumnMajor && !job.transposed && job.rows <= most_rows;
}

// The last one stands in for those beyond it.
template <DType kStored, class T>
FASTRNN_INLINE const Stored<kStored, T>* column_of(const Product<T>& job, Index column) {
  return reinterpret_cast<const Stored<kStored, T>*>(job.b.data) +
         smaller(column, job.columns - 1) * job.b.stride;
}

// sums[r * kDotColumns + i] = row + r of a times column + i of b, not yet summed across the lanes.
// The tile fetches `fetches` bytes for each vector of depth, from `upcoming` on.
template <int kRows, DType kStored, class T>
FASTRNN_INLINE void dot_tile(const Product<T>& job, Index row, Index column, Vec<T>* sums,
                             const char* upcoming = nullptr, Index fetches = 0) {
  const Stored<kStored, T>* columns[kDotColumns];
  FASTRNN_UNROLL
  for (int i = 0; i < kDotColumns; ++i) {
    columns[i] = column_of<kStored>(job, column + i);
  }
  const Rows<T> a = job.a.from(row);
  Vec<T> own[kRows * kDotColumns] = {};
  for_each_vector<T>(job.depth, [&](Index k, Index lanes) FASTRNN_INLINE_LAMBDA {
    Vec<T> rows[kRows];
    FASTRNN_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = load(a[r] + k, lanes);
    FASTRNN_UNROLL
    for (int i = 0; i < kDotColumns; ++i) {
      Vec<T> weights = load_stored<kStored>(columns[i] + k, lanes);
      if constexpr (kRows > 1) __builtin_prefetch(upcoming + i * fetches / kDotColumns, 0, 2);
      FASTRNN_UNROLL
      for (int r = 0; r < kRows; ++r) own[r * kDotColumns + i] += rows[r] * weights;
    }
    upcoming += fetches;
  });
  FASTRNN_UNROLL
  for (int i = 0; i < kRows * kDotColumns; ++i) sums[i] = own[i];
}

template <DType kStored, class T>
void dot_row(const Product<T>& job) {
  constexpr int kN = kLanes<T>, kCount = larger(kN, kDotColumns);
  for (Index n = 0; n < job.columns; n += kCount) {
    Vec<T> sums[kCount / kN][kN];
    for (int i = 0; i < kCount; i += kDotColumns)
      dot_tile<1, kStored>(job, 0, n + i, &sums[0][0] + i);
    for (Index i = 0, first = n; i < kCount / kN && first < job.columns; ++i, first += kN) {
      Vec<T> result = sum_each(sums[i]);
      if (job.addend) result += load(job.addend[0] + first, job.columns - first);
      store(job.c[0] + first, result, job.columns - first);
    }
  }
}

template <int kRows, DType kStored, class T>
FASTRNN_INLINE void finish_dot_tile(const Product<T>& job, Index row, Index column,
                                    const char* upcoming, Index fetches) {
  constexpr int kN = kLanes<T>, kVectors = ceil_div(kRows * kDotColumns, kN);
  Vec<T> sums[kVectors][kN] = {};
  dot_tile<kRows, kStored>(job, row, column, &sums[0][0], upcoming, fetches);
  T results[kVectors * kN];
  FASTRNN_UNROLL
  for (int v = 0; v < kVectors; ++v) store(results + v * kN, sum_each(sums[v]));

  using Piece = typename VectorOf<T, kDotColumns * sizeof(T)>::Unaligned;
  const Rows<T> c = job.c.from(row, column), addend = job.addend.from(row, column);
  FASTRNN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const T* result = results + r * kDotColumns;
    if (column + kDotColumns > job.columns) {
      for (Index i = 0; column + i < job.columns; ++i)
        c[r][i] = result[i] + (addend ? addend[r][i] : 0);
    } else if (addend) {
      *reinterpret_cast<Piece*>(c[r]) =
          *reinterpret_cast<const Piece*>(result) + *reinterpret_cast<const Piece*>(addend[r]);
    } else {
      std::memcpy(c[r], result, sizeof(Piece));
    }
  }
}

// A few columns stay in L1 while the rows pass, and the tiles share the fetching of the next ones.
template <DType kStored, class T>
void dot_rows(const Product<T> job) {
  constexpr Index kBytes = kDotColumns * size_of(kStored);
  const Index tiles = ceil_div(job.rows, kDotRows), fetches = kBytes * kLanes<T> / tiles;
  const Index share = kBytes * job.depth / tiles;
  for (Index n = 0; n < job.columns; n += kDotColumns) {
    auto* upcoming = reinterpret_cast<const char*>(column_of<kStored>(job, n + kDotColumns));
    Index row = 0;
    for (; row + kDotRows <= job.rows; row += kDotRows, upcoming += share) {
      finish_dot_tile<kDotRows, kStored>(job, row, n, upcoming, fetches);
    }
    if (job.rows - row == 1) finish_dot_tile<1, kStored>(job, row, n, upcoming, fetches);
    if constexpr (kDotRows > 2) {
      if (job.rows - row == 2) finish_dot_tile<2, kStored>(job, row, n, upcoming, fetches);
    }
    if constexpr (kDotRows > 3) {
      if (job.rows - row == 3) finish_dot_tile<3, kStored>(job, row, n, upcoming, fetches);
    }
  }
}

template <DType kStored, class T>
FASTRNN_INLINE void dots(const Product<T>& job) {
  job.rows == 1 ? dot_row<kStored>(job) : dot_rows<kStored>(job);
}

}  // namespace
}  // namespace fastrnn::cpu
