// Moving rows between the caller's arrays, tapes and scratch, through a mask if there is one.
#pragma once

#include "cpu/runtime/kernels.h"
#include "cpu/simd/halves.h"

namespace fastrnn::cpu {
namespace {

// One row's part of a mask.
template <class T>
struct RowMask {
  std::uint64_t key = 0;
  std::uint32_t threshold = 0;
  T scale = 1;

  RowMask() = default;
  FASTRNN_INLINE RowMask(const RandomMask& mask, Position at)
      : key(mask.key(at.row, at.step)), threshold(mask.threshold), scale(T(mask.scale)) {}

  // For the vector that starts at `column`.
  FASTRNN_INLINE Vec<T> factors(Index column) const {
    if (threshold == 0) return splat(scale);
    using Columns = typename VectorOf<std::uint32_t, 4 * kLanes<T>>::Type;
    const Columns bits = RandomMask::bits(key, lane_numbers<Columns>() + std::uint32_t(column));
    const auto keep = __builtin_convertvector(bits >= threshold, Bits<Vec<T>>);
    return Vec<T>(keep & Bits<Vec<T>>(splat(scale)));
  }
};

// kPlain: both sides are of type T, and there is no mask.
template <class T, bool kAdd, bool kPlain>
void copy_rows(const Copy job) {
  constexpr bool kConverts = !kPlain && sizeof(T) == 4;
  const auto read = [](T* row, DType dtype, Index j, Index n) FASTRNN_INLINE_LAMBDA {
    if constexpr (kConverts) {
      if (is_half(dtype)) return load_halves(reinterpret_cast<std::uint16_t*>(row) + j, n, dtype);
    }
    return load(row + j, n);
  };
  if (kPlain && !kAdd && job.width < kLanes<T>) {  // such rows would be mostly the loop below
    for (Index i = 0; i < job.rows; ++i) {
      store(job.to.row<T>(i), load(job.from.row<T>(i), job.width), job.width);
    }
    return;
  }
  for (Index i = 0; i < job.rows; ++i) {
    T *to = job.to.row<T>(i), *from = job.from.row<T>(i);
    // The processor's own prefetching cannot know where a gathered row starts.
    const T* next = job.from.row<T>(smaller(i + 1, job.rows - 1));
    const RowMask<T> mask =
        !kPlain && job.mask ? RowMask<T>(*job.mask, job.positions[i]) : RowMask<T>();
    for_each_vector<T>(job.width, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
      if constexpr (kPlain) __builtin_prefetch(next + j);
      Vec<T> v = read(from, job.from.dtype, j, n);
      if constexpr (!kPlain) v *= mask.factors(job.first_column + j);
      if constexpr (kAdd) v += read(to, job.to.dtype, j, n);
      if constexpr (kConverts) {
        if (is_half(job.to.dtype)) {
          return store_halves(reinterpret_cast<std::uint16_t*>(to) + j, v, n, job.to.dtype);
        }
      }
      store(to + j, v, n);
    });
  }
}

template <class T>
void copy(const Copy& job) {
  if (job.from && (job.mask || is_half(job.from.dtype) || is_half(job.to.dtype))) {
    return job.add ? copy_rows<T, true, false>(job) : copy_rows<T, false, false>(job);
  }
  if (job.from) return job.add ? copy_rows<T, true, true>(job) : copy_rows<T, false, true>(job);
  if (job.add) return;
  const Copy zeroed = job;
  for (Index i = 0; i < zeroed.rows; ++i) {
    if (zeroed.width <= kLanes<T>) {
      store(zeroed.to.row<T>(i), Vec<T>{}, zeroed.width);
    } else {
      std::memset(zeroed.to.row<T>(i), 0, zeroed.width * sizeof(T));
    }
  }
}

}  // namespace
}  // namespace fastrnn::cpu
