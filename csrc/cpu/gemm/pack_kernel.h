// Packing weights into the strips that the register tile reads.
#pragma once

#include "cpu/runtime/kernels.h"
#include "cpu/simd/vector.h"

namespace fastrnn::cpu {
namespace {

// Transposes a block of at most lanes × lanes.
template <class T>
FASTRNN_INLINE void transpose_block(T* to, Index to_stride, const T* from, Index from_stride,
                                    Index depth, Index columns) {
  Vec<T> block[kLanes<T>];
  FASTRNN_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    block[i] = i < columns ? load(from + i * from_stride, depth) : Vec<T>{};
  }
  transpose(block);
  FASTRNN_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i < depth) store(to + i * to_stride, block[i], columns);
  }
}

template <class T>
void pack(const Matrix<T>& strips, const Matrix<T>& source, Index depth, Index columns) {
  constexpr Index kN = kLanes<T>;
  const Matrix<T> to = strips, from = source;
  if (from.layout == Matrix<T>::kColumnMajor) {
    for (Index n = 0; n < columns; n += kN) {
      for (Index k = 0; k < depth; k += kN) {
        T* out = to.data + n / kN * to.strip_stride + k * to.stride;
        const T* in = from.data + n * from.stride + k;
        if (n + kN <= columns && k + kN <= depth) {
          transpose_block(out, to.stride, in, from.stride, kN, kN);
        } else {
          transpose_block(out, to.stride, in, from.stride, depth - k, columns - n);
        }
      }
    }
    return;
  }
  // A few source rows at a time, so that reads and writes both run along memory.
  constexpr Index kBand = 8;
  for (Index band = 0; band < depth; band += kBand) {
    for_each_vector<T>(columns, [&](Index n, Index count) FASTRNN_INLINE_LAMBDA {
      T* out = to.data + n / kN * to.strip_stride;
      for (Index k = band; k < smaller(band + kBand, depth); ++k) {
        store(out + k * to.stride, load(from.data + k * from.stride + n, count), count);
      }
    });
  }
}

}  // namespace
}  // namespace fastrnn::cpu
