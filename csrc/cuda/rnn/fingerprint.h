// The hash of a stack's parameters: see core/fingerprint.h. Raising would mean waiting for the
// device, so after a change the gradients become NaN.
#pragma once

#include <algorithm>
#include <vector>

#include "core/fingerprint.h"
#include "core/mask.h"
#include "cuda/runtime/launch.h"
#include "cuda/runtime/math.h"

namespace fastrnn::cuda {

// Arrays that share a launch.
struct WordSpans {
  static constexpr int kMost = 32;
  int count;
  Index first;  // the number of those in earlier launches
  WordSpan of[kMost];

  template <class Visit>
  static void in_batches(const std::vector<WordSpan>& all, const Visit& visit) {
    for (Index first = 0; first < Index(all.size()); first += kMost) {
      WordSpans spans{int(smaller(kMost, all.size() - first)), first, {}};
      std::copy_n(all.begin() + first, spans.count, spans.of);
      visit(spans);
    }
  }
};

// Each warp adds up the hashes of its share of the words, each mixed with its place.
struct HashWords {
  static constexpr int kMaxThreads = 256;
  WordSpans spans;
  int threads;
  std::uint64_t* sums;

  FASTRNN_DEVICE void operator()() const {
    const int thread = block_index() * kMaxThreads + thread_index();
    std::uint64_t sum = 0;
    for (int i = 0; i < spans.count; ++i) {
      const std::uint64_t key = mix_bits(spans.first + i + 1);
      for (Index at = thread; at < spans.of[i].count; at += threads) {
        sum += mix_bits(key + (std::uint64_t(at) << 32 | spans.of[i].data[at]));
      }
    }
    sum = sum_lanes(sum);
    if (thread % kWarp == 0) sums[thread / kWarp] = sum + (spans.first ? sums[thread / kWarp] : 0);
  }
};

// One block is enough: it has work only after a mistake.
struct SpoilIfChanged {
  static constexpr int kMaxThreads = 256;
  WordSpans results;
  int count;
  const std::uint64_t *before, *now;

  FASTRNN_DEVICE void operator()() const {
    bool changed = false;
    for (int i = thread_index() % kWarp; i < count; i += kWarp) changed |= before[i] != now[i];
    if (!ballot(changed)) return;
    for (int i = 0; i < results.count; ++i) {
      for (Index at = thread_index(); at < results.of[i].count; at += kMaxThreads) {
        results.of[i].data[at] = ~0u;  // NaN in every format
      }
    }
  }
};

// How many numbers a stack's fingerprint has.
inline int fingerprint_size(const Stack& stack) {
  constexpr Index kMaxBlocks = 256, kWordsPerBlock = 16 * HashWords::kMaxThreads;
  Index words = 0;
  for_each_guarded(stack, {}, [&](WordSpan span) { words += span.count; });
  return int(smaller(ceil_div(words, kWordsPerBlock), kMaxBlocks)) * HashWords::kMaxThreads / kWarp;
}

inline void take_fingerprint(const Call& call, const Stack& stack, std::span<const Dense> params,
                             std::uint64_t* fingerprint) {
  std::vector<WordSpan> guarded;
  for_each_guarded(stack, params, [&](WordSpan span) { guarded.push_back(span); });
  const int threads = fingerprint_size(stack) * kWarp;
  WordSpans::in_batches(guarded, [&](const WordSpans& spans) {
    launch(call, Launch{threads / HashWords::kMaxThreads, HashWords::kMaxThreads},
           HashWords{spans, threads, fingerprint});
  });
}

inline void spoil_if_changed(Call& call, const Stack& stack, const Problem& problem,
                             Index positions, const std::uint64_t* before) {
  if (!stack.guards_params) return;
  const int size = fingerprint_size(stack);
  std::uint64_t* now = call.take<std::uint64_t>(size);
  take_fingerprint(call, stack, problem.params, now);

  std::vector<WordSpan> results;
  const auto add = [&](void* data, Index elements) {
    if (data) results.push_back(WordSpan::of(data, elements, stack.dtype));
  };
  const bool packed = problem.x.order == Sequence::kPacked;
  add(problem.x.data,
      (packed ? positions : problem.batch * problem.steps) * stack.first.input_width());
  for (std::size_t i = 0; i < problem.end.size(); ++i) {
    add(problem.end[i].data, stack.sweeps() * problem.batch * stack.first.states[i].width);
  }
  for (std::size_t i = 0; i < problem.dparams.size(); ++i)
    add(problem.dparams[i].data, stack.param(i).size());
  WordSpans::in_batches(results, [&](const WordSpans& spans) {
    launch(call, Launch{1, SpoilIfChanged::kMaxThreads}, SpoilIfChanged{spans, size, before, now});
  });
}

}  // namespace fastrnn::cuda
