// A loop of nothing but multiply-adds, by which the benchmarks find the peak.
#pragma once

#include "cpu/runtime/kernels.h"
#include "cpu/simd/vector.h"

namespace fastrnn::cpu {
namespace {

template <class T>
double burn(Index rounds) {
  constexpr int kSums = 12;
  volatile T opaque = T(0.5);
  const Vec<T> half = splat<T>(opaque);
  Vec<T> sums[kSums];
  FASTRNN_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] = splat<T>(opaque);
  for (Index round = 0; round < rounds; ++round) {
    FASTRNN_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * half + half;
  }
  FASTRNN_UNROLL
  for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
  for (int i = 0; i < kLanes<T>; ++i) opaque = sums[0][i];
  return 2.0 * kSums * kLanes<T> * rounds;
}

}  // namespace
}  // namespace fastrnn::cpu
