// What values need that have batch rows in the lanes: see lanes.h.
#pragma once

#include "cpu/rnn/jobs.h"
#include "cpu/simd/vector.h"

namespace fastrnn::cpu {
namespace {

// n columns of a vector of positions. One or two do not repay a transposition.
template <bool kToLanes, class T>
FASTRNN_INLINE void copy_square(T* lanes, Index rows, T* const* positions, Index column, Index n) {
  constexpr int kN = kLanes<T>;
  if (n <= 2) {
    for (Index j = 0; j < n; ++j) {
      FASTRNN_UNROLL
      for (int i = 0; i < kN; ++i) {
        T &lane = lanes[j * rows + i], &own = positions[i][column + j];
        kToLanes ? lane = own : own = lane;
      }
    }
    return;
  }
  Vec<T> square[kN];
  FASTRNN_UNROLL
  for (int i = 0; i < kN; ++i) {
    square[i] = kToLanes ? load(positions[i] + column, n) : load(lanes + smaller(i, n - 1) * rows);
  }
  transpose(square);
  FASTRNN_UNROLL
  for (int i = 0; i < kN; ++i) {
    if (!kToLanes) store(positions[i] + column, square[i], n);
    if (kToLanes && i < n) store(lanes + i * rows, square[i]);
  }
}

template <bool kToLanes, class T>
void copy_lanes(const LaneCopy<T> job) {
  for (Index step = 0; step < job.steps; ++step) {
    for (Index row = 0; row < job.rows; row += kLanes<T>) {
      T* positions[kLanes<T>];
      FASTRNN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        positions[i] = job.positions.template row<T>(step * job.rows + row + i);
      }
      T* lanes = job.lanes[step * job.rows] + row;
      for_each_vector<T>(job.width, [&](Index column, Index n) FASTRNN_INLINE_LAMBDA {
        copy_square<kToLanes>(lanes + column * job.rows, job.rows, positions, column, n);
      });
    }
  }
}

template <class T>
void lane_copy(const LaneCopy<T>& job) {
  job.to_lanes ? copy_lanes<true>(job) : copy_lanes<false>(job);
}

template <int kAs, int kBs, class T>
FASTRNN_INLINE void sum_lane_tile(const LaneSums<T>& job, Index m, Index n) {
  constexpr int kN = kLanes<T>, kVectors = ceil_div(kAs * kBs, kN);
  Index a_at[kAs], b_at[kBs];  // the last stands in for those beyond it
  FASTRNN_UNROLL
  for (int i = 0; i < kAs; ++i) a_at[i] = smaller(m + i, job.a_width - 1) * job.rows;
  FASTRNN_UNROLL
  for (int j = 0; j < kBs; ++j) b_at[j] = (n + j) * job.rows;
  Vec<T> sums[kAs * kBs] = {};
  for (Index step = 0; step < job.steps; ++step) {
    const T *a = job.a[step * job.rows], *b = job.b[step * job.rows];
    for (const T* end = a + job.rows; a < end; a += kN, b += kN) {
      FASTRNN_UNROLL
      for (int i = 0; i < kAs * kBs; ++i)
        sums[i] += load(a + a_at[i / kBs]) * load(b + b_at[i % kBs]);
    }
  }
  T totals[kVectors * kN];
  FASTRNN_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    Vec<T> some[kN];
    FASTRNN_UNROLL
    for (int i = 0; i < kN; ++i) some[i] = v * kN + i < kAs * kBs ? sums[v * kN + i] : Vec<T>{};
    store(totals + v * kN, sum_each(some));
  }
  for (Index i = 0; i < smaller(kAs, job.a_width - m); ++i) {
    FASTRNN_UNROLL
    for (int j = 0; j < kBs; ++j) {
      T& sum = job.sums[m + i][n + j];
      sum = totals[i * kBs + j] + (job.add ? sum : 0);
    }
  }
}

template <class T>
void lane_sums(const LaneSums<T>& arguments) {
  const LaneSums<T> job = arguments;
  for (Index m = 0; m < job.a_width; m += 4) {
    Index n = 0;
    for (; n + 3 <= job.b_width; n += 3) sum_lane_tile<4, 3>(job, m, n);
    if (job.b_width - n == 2) sum_lane_tile<4, 2>(job, m, n);
    if (job.b_width - n == 1) sum_lane_tile<4, 1>(job, m, n);
  }
}

}  // namespace
}  // namespace fastrnn::cpu
