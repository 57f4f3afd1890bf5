// Cross-entropy of rows of logits, with its gradient. A team of threads reads a row once, keeping
// it in shared memory, and writes its gradient once. What does not fit is read again, last part
// first, while L2 still has it.
#pragma once

#include <cfloat>

#include "cuda/backend.h"
#include "cuda/runtime/math.h"
#include "cuda/runtime/plan.h"

namespace fastrnn::cuda {

// What a position counts for. Values on the device have met no check, so they may be invalid.
struct Weighting {
  double weight = 0;  // zero for a position that must not be read
  Index target = 0;
  bool valid = true;

  static FASTRNN_DEVICE Weighting of(const Criterion& c, Position at) {
    if (c.lengths && (c.lengths[at.row] < 0 || c.lengths[at.row] > c.steps)) return {1, 0, false};
    const double weight = c.weight(at.row, at.step);
    if (weight == 0) return {};
    if (weight < 0 && c.is_mean()) return {1, 0, false};
    const Index target = c.target(at.row, at.step);
    return {weight, target, target >= 0 && target < c.classes};
  }

  // On the position's loss, in its result. A mean has `totals`: the weight that each received.
  FASTRNN_DEVICE double factor(const double* totals, Index result) const {
    return totals ? weight / totals[result] : weight;
  }
};

// Some of a criterion's positions, by number.
struct Positions {
  const Position* list;  // null for all of them, in the order of the caller's axes
  Index first, count;

  FASTRNN_DEVICE Position at(const Criterion& c, Index i) const {
    i += first;
    if (list) return list[i];
    if (c.time_major) return {std::int32_t(i % c.batch), std::int32_t(i / c.batch)};
    return {std::int32_t(i / c.steps), std::int32_t(i % c.steps)};
  }
};

// A summary of some logits, relative to the largest, which keeps its precision whatever their size.
template <class T>
struct Summary {
  T peak = sizeof(T) == 4 ? -FLT_MAX : -DBL_MAX;  // finite, so that -inf - peak is not NaN
  T count = 0;
  T sum = 0;     // of exp(x - peak)
  T gaps = 0;    // of peak - x
  T picked = 0;  // the target's logit, in one thread's summary

  FASTRNN_DEVICE void raise_peak(T to) {
    sum *= exponential(peak - to);
    if (count > 0) gaps += count * (to - peak);
    peak = to;
  }

  template <class Stored, int kCount>
  FASTRNN_DEVICE void add(const Stored (&logits)[kCount]) {
    T highest = peak;
    FASTRNN_UNROLL
    for (int i = 0; i < kCount; ++i) highest = ::fmax(highest, widen(logits[i]));
    raise_peak(highest);
    FASTRNN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const T gap = peak - widen(logits[i]);
      sum += exponential(-gap);
      gaps += gap;
    }
    count += kCount;
  }

  FASTRNN_DEVICE void merge_lanes(int lanes) {
    T highest = peak;
    for (int mask = lanes / 2; mask; mask /= 2)
      highest = ::fmax(highest, shuffle_xor(highest, mask));
    raise_peak(highest);
    for (int mask = lanes / 2; mask; mask /= 2) {
      count += shuffle_xor(count, mask);
      sum += shuffle_xor(sum, mask);
      gaps += shuffle_xor(gaps, mask);
      picked += shuffle_xor(picked, mask);
    }
  }
};

template <class Stored, class Grad = Stored>
struct Softmax {
  using T = decltype(widen(Stored{}));
  using Logits = Vector<Stored>;
  static constexpr int kMaxThreads = sizeof(T) == 4 ? 1024 : 512;  // doubles need more registers
  static constexpr int kWidth = Logits::kSize, kInFlight = 4;
  static constexpr bool kMayHaveBias = std::is_same_v<Stored, T>;

  SoftmaxPlan plan;
  Criterion criterion;
  Positions positions;
  Sequence logits, dlogits;  // dlogits may be absent, or the logits
  bool numbered;             // whether their rows go by a position's number, not its row and step
  const double* totals;      // [results], for a mean
  const double* gain;        // if given, a further factor on dlogits
  double* losses;            // [B,T]: each live position's share of its result
  const Stored* bias;        // if given, it is added to rows that are aligned as it is

  // A row as aligned packets, and the few elements before and after them.
  struct Row {
    const Stored *x, *bias;
    int head, packets, edges;

    FASTRNN_DEVICE Row(const Stored* x, const Stored* bias, int classes) : x(x), bias(bias) {
      head = int(smaller(classes, -reinterpret_cast<std::uintptr_t>(x) % 16 / sizeof(Stored)));
      packets = (classes - head) / kWidth;
      edges = classes - packets * kWidth;
    }
    FASTRNN_DEVICE int edge(int i) const { return i < head ? i : i + packets * kWidth; }

    FASTRNN_DEVICE Stored at(Index i) const {
      if constexpr (kMayHaveBias)
        return bias ? x[i] + bias[i] : x[i];
      else
        return x[i];
    }

    FASTRNN_DEVICE Words load(int i) const { return reinterpret_cast<const Words*>(x + head)[i]; }

    // Apart from the load, so that several of those can be in flight.
    FASTRNN_DEVICE Words biased(const Words& loaded, int i) const {
      if constexpr (kMayHaveBias) {
        if (bias) {
          auto sums = bits_as<Logits>(loaded);
          const auto terms = bits_as<Logits>(Words(reinterpret_cast<const Words*>(bias)[i]));
          FASTRNN_UNROLL
          for (int k = 0; k < kWidth; ++k) sums[k] += terms[k];
          return bits_as<Words>(sums);
        }
      }
      return loaded;
    }
  };

  FASTRNN_DEVICE void operator()() const {
    const int member = thread_index() % plan.team;
    const Index number = (Index(block_index()) * plan.threads + thread_index()) / plan.team;
    const bool exists = number < positions.count;
    const Position at = exists ? positions.at(criterion, number) : Position{};
    const Weighting weighting = exists ? Weighting::of(criterion, at) : Weighting{};
    const Index place = numbered ? number : at.row;
    const Row row(logits.at<Stored>(place, at.step), bias, int(criterion.classes));

    const bool reads = weighting.weight != 0 && weighting.valid;
    Summary<T> summary;
    if (reads) {
      // Merging passes it through every thread, so none can overwrite it before it is read.
      const T picked = member == 0 ? widen(row.at(weighting.target)) : 0;
      summary = summarise(row, member);
      summary.picked = picked;
    }
    merge_team(summary);
    if (!exists) return;

    T scale = weighting.valid ? 0 : not_a_number<T>();
    if (reads) {
      const Index result = criterion.result_of(at.row, at.step);
      const double factor = weighting.factor(totals, result);
      scale = T(factor * criterion.upstream(result) * (gain ? *gain : 1));
      if (member == 0) losses[at.row * criterion.steps + at.step] = factor * loss_of(summary);
    }
    if (!dlogits) return;

    Grad* out = dlogits.at<Grad>(place, at.step);
    if (reads) return write_gradient(row, member, summary, int(weighting.target), scale, out);
    for (Index j = member; j < criterion.classes; j += plan.team) narrow(scale, out[j]);
  }

  // A thread reads back only what it cached itself.
  FASTRNN_DEVICE Words& cache(int slot) const {
    char* first = shared_memory() + kSoftmaxScratchBytes;
    return reinterpret_cast<Words*>(first)[slot * plan.threads + thread_index()];
  }

  FASTRNN_DEVICE Summary<T> summarise(const Row& row, int member) const {
    Summary<T> summary;
    FASTRNN_NO_UNROLL
    for (int first = 0; first * plan.team + member < row.packets; first += kInFlight) {
      Words loaded[kInFlight];
      FASTRNN_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const int i = (first + k) * plan.team + member;
        loaded[k] = i < row.packets ? row.load(i) : Words{};
      }
      FASTRNN_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        if ((first + k) * plan.team + member >= row.packets) continue;
        loaded[k] = row.biased(loaded[k], (first + k) * plan.team + member);
        if (first + k < plan.cached) cache(first + k) = loaded[k];
        summary.add(bits_as<Logits>(loaded[k]).values);
      }
    }
    FASTRNN_NO_UNROLL
    for (int i = member; i < row.edges; i += plan.team) {
      const Stored single[] = {row.at(row.edge(i))};
      summary.add(single);
    }
    return summary;
  }

  FASTRNN_DEVICE void merge_team(Summary<T>& summary) const {
    summary.merge_lanes(int(smaller(plan.team, kWarp)));
    if (plan.team <= kWarp) return;
    static_assert(kWarp * sizeof summary <= kSoftmaxScratchBytes);
    auto* of_warps = reinterpret_cast<Summary<T>*>(shared_memory());
    const int lane = thread_index() % kWarp, warps = plan.team / kWarp;
    if (lane == 0) of_warps[thread_index() / kWarp] = summary;
    sync_block();
    summary = of_warps[lane % warps];
    summary.merge_lanes(warps);
  }

  FASTRNN_DEVICE T loss_of(const Summary<T>& summary) const {
    const T smoothing = T(criterion.smoothing);
    T loss = ::log(summary.sum);
    if (smoothing < 1) loss += (1 - smoothing) * (summary.peak - summary.picked);
    if (smoothing > 0) loss += smoothing / T(criterion.classes) * summary.gaps;
    return loss;
  }

  FASTRNN_DEVICE void write_gradient(const Row& row, int member, const Summary<T>& summary,
                                     int target, T scale, Grad* out) const {
    const T smoothing = T(criterion.smoothing), inverse = 1 / summary.sum;
    const T elsewhere = smoothing / T(criterion.classes), at_target = elsewhere + (1 - smoothing);
    const auto gradient = [&](Stored x, bool is_target, Grad& to) {
      const T probability = exponential(widen(x) - summary.peak) * inverse;
      narrow((probability - (is_target ? at_target : elsewhere)) * scale, to);
    };
    using Grads = Packet<Grad, kWidth>;
    const bool aligned = reinterpret_cast<std::uintptr_t>(out + row.head) % sizeof(Grads) == 0;

    for (int slot = (row.packets - member + plan.team - 1) / plan.team - 1; slot >= 0; --slot) {
      const int i = slot * plan.team + member, first = row.head + i * kWidth;
      const auto given =
          bits_as<Logits>(slot < plan.cached ? Words(cache(slot)) : row.biased(row.load(i), i));
      Grads packet;
      FASTRNN_UNROLL
      for (int k = 0; k < kWidth; ++k) gradient(given[k], target - first == k, packet[k]);
      if (aligned) {
        *reinterpret_cast<Grads*>(out + first) = packet;
      } else {
        FASTRNN_UNROLL
        for (int k = 0; k < kWidth; ++k) out[first + k] = packet[k];
      }
    }
    for (int i = member; i < row.edges; i += plan.team) {
      gradient(row.at(row.edge(i)), row.edge(i) == target, out[row.edge(i)]);
    }
  }
};

}  // namespace fastrnn::cuda
