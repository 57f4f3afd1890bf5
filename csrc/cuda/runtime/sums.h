// Sums over positions, in an order that depends on the sizes alone.
#pragma once

#include "cuda/runtime/blas.h"
#include "cuda/runtime/launch.h"
#include "cuda/runtime/math.h"

namespace fastrnn::cuda {

// Where a sum goes. Either may be absent.
struct SumTargets {
  Dense first, second;
  bool accumulates = false;
};

// Each `span` rows become one. `factors` multiplies the matrix first, unless it is absent. A lane
// takes kWidth columns, and a block's warps take turns at the rows.
template <class T, class Stored, int kWidth>
struct FoldRows {
  static constexpr int kWarps = 16, kMaxThreads = kWarps * kWarp, kInFlight = 4;
  static constexpr int kColumns = kWarp * kWidth;  // of a block
  Matrix matrix, factors;
  Index rows, columns, span;
  SumTargets targets;

  void run(const Call& call) const {
    const Index blocks = ceil_div(rows, span) * ceil_div(columns, kColumns);
    launch(call, Launch{blocks, kMaxThreads, kWarps * kColumns * sizeof(T)}, *this);
  }

  FASTRNN_DEVICE void operator()() const {
    const int strips = int(ceil_div(columns, kColumns)), part = block_index() / strips;
    const Index first_column = Index(block_index() % strips) * kColumns;
    T* of_warps = reinterpret_cast<T*>(shared_memory());
    reinterpret_cast<Sums*>(of_warps)[thread_index()] =
        sum_up(part * span + thread_index() / kWarp, smaller(rows, (part + 1) * span),
               first_column + thread_index() % kWarp * kWidth);
    sync_block();
    const Index column = first_column + thread_index();
    if (thread_index() >= kColumns || column >= columns) return;
    T sum = 0;
    FASTRNN_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) sum += of_warps[warp * kColumns + thread_index()];
    store(targets.first, part * columns + column, sum);
    store(targets.second, part * columns + column, sum);
  }

 private:
  using Terms = Packet<Stored, kWidth>;
  using Sums = Values<T, kWidth>;

  FASTRNN_DEVICE Sums sum_up(Index row, Index end, Index column) const {
    Sums sums{};
    FASTRNN_NO_UNROLL
    for (; row < end && column < columns; row += kInFlight * kWarps) {
      const auto load = [&](const Matrix& from, int i) {
        const Index at = (row + i * kWarps) * from.stride + column;
        if (!from.data || row + i * kWarps >= end) return Terms{};
        return *reinterpret_cast<const Terms*>(static_cast<const Stored*>(from.data) + at);
      };
      Terms terms[kInFlight], others[kInFlight];
      FASTRNN_UNROLL
      for (int i = 0; i < kInFlight; ++i) terms[i] = load(matrix, i), others[i] = load(factors, i);
      FASTRNN_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        FASTRNN_UNROLL
        for (int k = 0; k < kWidth; ++k)
          sums[k] += widen(terms[i][k]) * (factors.data ? widen(others[i][k]) : 1);
      }
    }
    return sums;
  }

  FASTRNN_DEVICE void store(Dense to, Index at, T sum) const {
    if (!to) return;
    if (targets.accumulates) sum += read_element<T>(to.data, to.dtype, at);
    write_element<T>(to.data, to.dtype, at, sum);
  }
};

// Many rows take two rounds, which keeps the chip busy and the error small.
template <class T>
class ColumnSums {
 public:
  ColumnSums(Call& call, Index most_rows, Index columns)
      : call_(call),
        columns_(columns),
        span_(larger(round_up(Index(::sqrt(double(most_rows))), 64), 256)),
        partial_(call.take<T>(ceil_div(most_rows, span_) * columns)) {}

  void sum(Matrix matrix, Index rows, SumTargets targets, Matrix factors = {}) const {
    if (!targets.first && !targets.second) return;
    if (rows <= 2 * span_) return fold(matrix, factors, rows, rows, targets);
    fold(matrix, factors, rows, span_, SumTargets{Dense{partial_, kDTypeOf<T>}});
    const Index parts = ceil_div(rows, span_);
    fold(Matrix{partial_, columns_, kDTypeOf<T>}, Matrix{}, parts, parts, targets);
  }

 private:
  void fold(Matrix matrix, Matrix factors, Index rows, Index span, SumTargets targets) const {
    visit_stored<T>(matrix.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      constexpr int kWidth = Vector<Stored>::kSize;
      if (matrix.has_aligned_rows() && factors.has_aligned_rows()) {
        FoldRows<T, Stored, kWidth>{matrix, factors, rows, columns_, span, targets}.run(call_);
      } else {
        FoldRows<T, Stored, 1>{matrix, factors, rows, columns_, span, targets}.run(call_);
      }
    });
  }

  const Call& call_;
  Index columns_, span_;
  T* partial_;
};

}  // namespace fastrnn::cuda
