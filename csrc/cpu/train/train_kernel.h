// The optimisers' step, clipping and an embedding's gradient, each in one pass over its arrays.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/train/jobs.h"

namespace fastrnn::cpu {
namespace {

// Reads min(n, lanes) elements as doubles; the other lanes are zero.
template <class T>
FASTRNN_INLINE Vec<double> load_doubles(const T* p, Index n) {
  constexpr int kN = kLanes<double>;
#ifdef __AVX512F__  // GCC 12 would convert these in halves
  if constexpr (sizeof(T) == 4) {
    if (n >= kN) return _mm512_cvtps_pd(_mm256_loadu_ps(p));
  }
#endif
  using Narrow = VectorOf<T, kN * sizeof(T)>;
  typename Narrow::Type x{};
  if (n >= kN) x = *reinterpret_cast<const typename Narrow::Unaligned*>(p);
  for (int i = 0; n < kN && i < n; ++i) x[i] = p[i];
  return __builtin_convertvector(x, Vec<double>);
}

template <class T>
void update(const Update<T>& arguments) {
  const Update<T> job = arguments;
  const T decay = job.decay, share = 1 - job.decay, momentum = job.momentum;
  const T eps = job.eps, rate = job.rate;
  for_each_vector<T>(job.count, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
    Vec<T> direction = load(job.grad + j, n);
    const Vec<T> square = load(job.mean_square + j, n) * decay + direction * direction * share;
    store(job.mean_square + j, square, n);
    if (job.mean) store(job.mean + j, direction += load(job.mean + j, n) * momentum, n);
    store(job.param + j, load(job.param + j, n) - direction / (square_root(square) + eps) * rate,
          n);
  });
}

template <class T>
void scale(T* x, Index count, T factor) {
  for_each_vector<T>(count, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
    store(x + j, load(x + j, n) * factor, n);
  });
}

template <class T>
double sum_of_squares(const T* x, Index count) {
  constexpr int kN = kLanes<double>, kChains = 4;  // enough to hide a multiply-add's latency
  Vec<double> sums[kChains] = {};
  const auto add = [&](int chain, Index j, Index n) FASTRNN_INLINE_LAMBDA {
    const Vec<double> wide = load_doubles(x + j, n);
    sums[chain] += wide * wide;
  };
  Index j = 0;
  for (; j + kChains * kN <= count; j += kChains * kN) {
    FASTRNN_UNROLL
    for (int chain = 0; chain < kChains; ++chain) add(chain, j + chain * kN, kN);
  }
  for (; j < count; j += kN) add(0, j, count - j);
  const Vec<double> all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double total = 0;
  for (int lane = 0; lane < kN; ++lane) total += all[lane];
  return total;
}

template <class T>
void sum_of_rows(Rows<const T> rows, const Index* picks, Index count, Index width, T* sum) {
  constexpr Index kBlock = 1024;
  alignas(kCacheLine) double totals[kBlock];
  for (Index first = 0; first < width; first += kBlock) {
    const Index columns = smaller(kBlock, width - first);
    for (Index i = 0; i < count; ++i) {
      const T* row = rows[picks[i]] + first;
      for_each_vector<double>(columns, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
        store(totals + j, load_doubles(row + j, n) + (i ? load(totals + j) : Vec<double>{}));
      });
    }
    for_each_vector<double>(columns, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
      using Narrow = typename VectorOf<T, kLanes<double> * sizeof(T)>::Type;
      const Narrow rounded = __builtin_convertvector(load(totals + j), Narrow);
      std::memcpy(sum + first + j, &rounded, n * sizeof(T));
    });
  }
}

template <class T>
constexpr TrainKernels<T> kTrainKernels{update<T>, scale<T>, sum_of_squares<T>, sum_of_rows<T>};

}  // namespace
}  // namespace fastrnn::cpu
