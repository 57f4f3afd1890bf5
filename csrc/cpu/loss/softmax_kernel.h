// Cross-entropy of rows of logits. A row comes from memory once; later passes find it in the cache.
#pragma once

#include "cpu/runtime/kernels.h"
#include "cpu/simd/math.h"

namespace fastrnn::cpu {
namespace {

// Sums term(offset, n) over a row, lane by lane. It goes block by block, so that a long row's small
// terms are not rounded away.
template <class T, class Term>
FASTRNN_INLINE Vec<T> sum_row(Index width, Term term) {
  constexpr Index kBlock = 64 * kLanes<T>;
  Vec<T> total{};
  for (Index first = 0; first < width; first += kBlock) {
    Vec<T> sum{};
    for_each_vector<T>(smaller(kBlock, width - first),
                       [&](Index j, Index n) FASTRNN_INLINE_LAMBDA { sum += term(first + j, n); });
    total += sum;
  }
  return total;
}

// The largest of a row, lane by lane.
template <class T>
FASTRNN_INLINE Vec<T> peak_of_row(const T* x, Index width) {
  constexpr Index kN = kLanes<T>;
  if (width < kN) return load_or(x, width, splat(T(-__builtin_inf())));
  Vec<T> peak = load(x + width - kN);
  Index j = 0;
  for (; j + 4 * kN < width; j += 4 * kN) {
    peak = at_least(peak, at_least(at_least(load(x + j), load(x + j + kN)),
                                   at_least(load(x + j + 2 * kN), load(x + j + 3 * kN))));
  }
  for (; j + kN < width; j += kN) peak = at_least(peak, load(x + j));
  return peak;
}

// to = function(from), which may be the same row. Partial stores are slow, so the last vector
// overlaps the one before.
template <class T, class Function>
FASTRNN_INLINE void map_row(T* to, const T* from, Index width, Function function) {
  constexpr Index kN = kLanes<T>;
  if (width < kN) return store(to, function(load(from, width)), width);
  const Vec<T> last = function(load(from + width - kN));
  for (Index j = 0; j + kN < width; j += kN) store(to + j, function(load(from + j)));
  store(to + width - kN, last);
}

// A row at a time, with its classes in the lanes.
template <class T>
void softmax_by_row(const Softmax<T> job) {
  const Index classes = job.classes, pitch = round_up(classes, kLanes<T>);
  const Vec<T> lowest = splat(T(-__builtin_inf()));
  const T floor = job.smoothing / classes, confidence = 1 - job.smoothing;
  // Short rows go through each pass together, and share its sum across lanes. Their exponentials
  // wait in a buffer; a long row's wait in its gradient.
  constexpr Index kBuffered = 4096;
  alignas(kCacheLine) T buffer[kBuffered];
  constexpr Index kAhead = 512;  // the gradient's lines arrive while the exponentials are computed
  const Index together = larger(1, smaller(kLanes<T>, kBuffered / pitch));

  for (Index first = 0; first < job.rows; first += together) {
    const Index count = smaller(together, job.rows - first);
    const T* logits[kLanes<T>];
    Vec<T> partial[kLanes<T>] = {};
    for (Index i = 0; i < count; ++i) {
      partial[i] = peak_of_row(logits[i] = job.logits.template row<T>(first + i), classes);
    }
    const Vec<T> peaks = fold_each(partial, [](auto a, auto b) { return at_least(a, b); });

    // The loss is log(sum) plus the mean distance below the peak under the smoothed target.
    Vec<T> distances{};
    if (job.smoothing > 0) {
      for (Index i = 0; i < count; ++i) {
        const Vec<T> peak = splat(peaks[i]);
        partial[i] = sum_row<T>(classes, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
          return peak - load_or(logits[i] + j, n, peak);
        });
      }
      distances = floor * sum_each(partial);
    }

    T *exponentials[kLanes<T>], *grads[kLanes<T>];
    for (Index i = 0; i < count; ++i) {
      const T* x = logits[i];
      const T* upcoming = job.logits.template row<T>(smaller(first + i + together, job.rows - 1));
      const T peak = peaks[i];
      job.losses[first + i] =
          distances[i] + (confidence > 0 ? confidence * (peak - x[job.targets[first + i]]) : 0);
      const auto exponential = [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
        __builtin_prefetch(upcoming + j, 0, 2);
        return exp_of_nonpositive(load_or(x + j, n, lowest) - peak);
      };
      if (!job.grads) {
        partial[i] = sum_row<T>(classes, exponential);
        continue;
      }
      T* grad = grads[i] = job.grads.template row<T>(first + i);
      T* kept = exponentials[i] = pitch <= kBuffered ? buffer + i * pitch : grad;
      partial[i] = sum_row<T>(classes, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
        __builtin_prefetch(grad + j + kAhead, 1);
        const Vec<T> e = exponential(j, n);
        store(kept + j, e, pitch <= kBuffered ? kLanes<T> : n);
        return e;
      });
    }
    const Vec<T> sums = sum_each(partial), inverses = 1 / sums, logs = log_of_positive(sums);

    for (Index i = 0; i < count; ++i) {
      job.losses[first + i] += logs[i];
      if (!job.grads) continue;
      const Index target = job.targets[first + i];
      const T scale = job.scales[first + i], inverse = inverses[i];
      const T at_target = exponentials[i][target] * inverse - floor - confidence;
      map_row(grads[i], exponentials[i], classes,
              [&](Vec<T> e) FASTRNN_INLINE_LAMBDA { return (e * inverse - floor) * scale; });
      grads[i][target] = at_target * scale;
    }
  }
}

// Up to a vector of rows, one in each lane. Spare lanes repeat the last row.
template <class T>
class RowsInLanes {
 public:
  FASTRNN_INLINE RowsInLanes(const GatheredRows& all, Index first, Index count, Index stride)
      : stride_(stride) {
    FASTRNN_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      rows_[i] = all.row<T>(first + smaller(i, count - 1));
      adjacent_ &= rows_[i] == rows_[0] + i;
    }
  }

  FASTRNN_INLINE Vec<T> read(Index column) const {
    if (adjacent_) return load(rows_[0] + column * stride_);
    Vec<T> v{};
    FASTRNN_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) v[i] = rows_[i][column * stride_];
    return v;
  }

  FASTRNN_INLINE void write(Index column, Vec<T> v) const {
    if (adjacent_) return store(rows_[0] + column * stride_, v);
    FASTRNN_UNROLL
    for (int i = kLanes<T> - 1; i >= 0; --i) rows_[i][column * stride_] = v[i];  // spare ones first
  }

 private:
  T* rows_[kLanes<T>];
  Index stride_;
  bool adjacent_ = true;
};

// A class at a time, with rows in the lanes. `kept` holds a vector for each class.
template <class T>
void softmax_by_class(const Softmax<T> job, T* kept) {
  constexpr Index kN = kLanes<T>;
  const Index classes = job.classes;
  const T floor = job.smoothing / classes, confidence = 1 - job.smoothing;
  for (Index first = 0; first < job.rows; first += kN) {
    const Index count = smaller(kN, job.rows - first);
    const RowsInLanes<T> logits(job.logits, first, count, job.logit_stride);
    Vec<T> peak = splat(T(-__builtin_inf()));
    for (Index j = 0; j < classes; ++j) {
      const Vec<T> x = logits.read(j);
      store(kept + j * kN, x);
      peak = at_least(peak, x);
    }

    const auto sum_classes = [&](auto term) FASTRNN_INLINE_LAMBDA {
      return sum_row<T>(classes * kN, [&](Index j, Index) FASTRNN_INLINE_LAMBDA {
        return term(kept + j, load(kept + j));
      });
    };
    Vec<T> losses{};
    if (job.smoothing > 0) {
      losses = floor * sum_classes([&](T*, Vec<T> x) FASTRNN_INLINE_LAMBDA { return peak - x; });
    }
    Bits<Vec<T>> targets{};
    Vec<T> chosen{};
    FASTRNN_UNROLL
    for (int i = 0; i < kN; ++i) {
      const Index target = job.targets[first + smaller(i, count - 1)];
      targets[i] = target, chosen[i] = kept[target * kN + i];
    }
    if (confidence > 0) losses += confidence * (peak - chosen);
    const Vec<T> sums = sum_classes([&](T* place, Vec<T> x) FASTRNN_INLINE_LAMBDA {
      const Vec<T> e = exp_of_nonpositive(x - peak);
      store(place, e);
      return e;
    });
    store(job.losses + first, losses + log_of_positive(sums), count);
    if (!job.grads) continue;

    const RowsInLanes<T> grads(job.grads, first, count, job.grad_stride);
    const Vec<T> inverses = 1 / sums, scales = load(job.scales + first, count);
    for (Index j = 0; j < classes; ++j, targets -= 1) {
      const Vec<T> excess = load(kept + j * kN) * inverses - floor;
      grads.write(j, (targets == 0 ? excess - confidence : excess) * scales);
    }
  }
}

template <class T>
void softmax(const Softmax<T>& job) {
  // A row of so few classes would be mostly the sums across its lanes.
  constexpr Index kFewClasses = kLanes<T> > 8 ? 16 : 32;
  alignas(kCacheLine) T kept[kFewClasses * kLanes<T>];
  if (job.classes <= kFewClasses) return softmax_by_class(job, kept);
  job.scratch ? softmax_by_class(job, job.scratch) : softmax_by_row(job);
}

}  // namespace
}  // namespace fastrnn::cpu
