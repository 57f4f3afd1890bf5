// Softmax cross-entropy over sequences, as every back end receives it. V = classes.
#pragma once

#include "core/types.h"

namespace fastrnn {

enum class Reduction { kMean, kPerSequence, kPerStep, kSum, kNone };

inline constexpr const char* kReductionNames[] = {"mean", "per_sequence", "per_step", "sum",
                                                  "none"};

// Which positions count, and how their losses are combined. Each position adds its weighted loss to
// one element of the result, which a mean then divides by the weight that the element received.
struct Criterion {
  Index batch = 0, steps = 0, classes = 0;
  Sequence targets;                // [B,T] of int64
  Sequence weights;                // [B,T] of double; absent is ones
  const Index* lengths = nullptr;  // [B]
  Index ignore_index = -100;
  double smoothing = 0;
  Reduction reduction = Reduction::kMean;
  bool time_major = false;        // the order of an unreduced result
  const double* dloss = nullptr;  // [results()]; null is ones
  bool dloss_is_scalar = false;   // one value for all results

  FASTRNN_INLINE bool is_mean() const { return reduction < Reduction::kSum; }

  FASTRNN_INLINE Index results() const {
    if (reduction == Reduction::kPerSequence) return batch;
    if (reduction == Reduction::kPerStep) return steps;
    return reduction == Reduction::kNone ? batch * steps : 1;
  }

  FASTRNN_INLINE Index result_of(Index row, Index step) const {
    if (reduction == Reduction::kPerSequence) return row;
    if (reduction == Reduction::kPerStep) return step;
    if (reduction != Reduction::kNone) return 0;
    return time_major ? step * batch + row : row * steps + step;
  }

  FASTRNN_INLINE double upstream(Index result) const {
    return dloss ? dloss[dloss_is_scalar ? 0 : result] : 1;
  }

  FASTRNN_INLINE Index target(Index row, Index step) const { return *targets.at<Index>(row, step); }

  // Zero for a position that must not be read.
  FASTRNN_INLINE double weight(Index row, Index step) const {
    if ((lengths && step >= lengths[row]) || target(row, step) == ignore_index) return 0;
    return weights ? *weights.at<double>(row, step) : 1;
  }
};

struct LossProblem {
  DType dtype;
  Criterion criterion;
  Sequence logits;       // [B,T,V]
  void* loss = nullptr;  // [results()]
  Sequence dlogits;      // [B,T,V]; may be absent, or the logits themselves
};

// The same loss on logits = x·weightᵀ + bias. Gradients that are absent are not computed.
struct LinearLossProblem {
  DType dtype;
  Criterion criterion;
  Index width = 0;               // H
  Sequence x;                    // [B,T,H]
  const void* weight = nullptr;  // [V,H]
  const void* bias = nullptr;    // [V], or null
  void* loss = nullptr;          // [results()]
  Sequence dx;
  void* dweight = nullptr;
  void* dbias = nullptr;
  Precision precision = Precision::kHighest;
  bool has_bfloat16_weight = false;  // and its gradient; only on the CPU
  bool allows_float16 = false;       // with kTf32: that type's range too; only a GPU uses it

  bool needs_grad() const { return dx || dweight || dbias; }
};

}  // namespace fastrnn
