// Element types, strided views and integer helpers that every back end shares.
#pragma once

#include <cstdint>
#include <cstdio>
#include <new>

#include "cells/list.h"

namespace fastrnn {

using Index = std::int64_t;

// Under a sanitizer, the shortcuts that would hide a bad access from it are off.
#ifdef FASTRNN_SANITIZED
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

enum class DType { kFloat32, kFloat64, kInt64, kBool, kByte, kFloat16, kBFloat16 };

FASTRNN_INLINE constexpr bool is_half(DType dtype) { return dtype >= DType::kFloat16; }

FASTRNN_INLINE constexpr Index size_of(DType dtype) {
  return 0x2211884 >> 4 * int(dtype) & 15;  // a digit for each, from the right
}

// The rounding that the operands of float32 products may suffer. It is a permission, not a promise.
enum class Precision { kHighest, kTf32, kBf16, kInt8 };

inline constexpr const char* kPrecisionNames[] = {"highest", "tf32", "bf16"};
// Only packed weights can be rounded further.
inline constexpr const char* kFrozenPrecisionNames[] = {"highest", "tf32", "bf16", "int8"};

// Of float or double.
template <class T>
inline constexpr DType kDTypeOf = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;

// Calls visit(T{}) with float or double, whichever dtype names.
template <class Visitor>
auto visit_float(DType dtype, Visitor visit) {
  return dtype == DType::kFloat32 ? visit(float{}) : visit(double{});
}

// An array with a batch axis and a time axis, in either order, and perhaps a dense last axis.
// Strides count elements and may be zero or negative. No data means that the array is absent.
struct Sequence {
  enum Order : std::uint8_t {
    kGrid,    // it has both axes
    kPacked,  // only row_stride counts: the live rows of step 0, then those of step 1, ...
    kOwn      // likewise, but in the order in which a back end takes the live positions
  };
  void* data = nullptr;
  Index row_stride = 0;
  Index step_stride = 0;
  DType dtype = DType::kFloat32;
  Order order = kGrid;

  static Sequence own(void* data, Index stride, DType dtype) {
    return {data, stride, 0, dtype, kOwn};
  }

  FASTRNN_INLINE Sequence from(Index column) const {
    Sequence rest = *this;
    if (data) rest.data = static_cast<char*>(data) + column * size_of(dtype);
    return rest;
  }

  template <class T>
  FASTRNN_INLINE T* at(Index row, Index step) const {
    return static_cast<T*>(data) + row * row_stride + step * step_stride;
  }
  FASTRNN_INLINE explicit operator bool() const { return data != nullptr; }
};

// A C-contiguous array, which may be absent.
struct Dense {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  FASTRNN_INLINE Sequence rows(Index width) const { return {data, width, 0, dtype}; }
  FASTRNN_INLINE explicit operator bool() const { return data != nullptr; }
};

struct Position {
  std::int32_t row, step;
};

FASTRNN_INLINE constexpr Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
FASTRNN_INLINE constexpr Index round_up(Index n, Index d) { return ceil_div(n, d) * d; }
FASTRNN_INLINE constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
FASTRNN_INLINE constexpr Index larger(Index a, Index b) { return a < b ? b : a; }

// Python sees a MemoryError with this text.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(double bytes) {
    std::snprintf(text_, sizeof text_,
                  "cannot allocate a buffer of %.4g MiB or more: use fewer rows or steps in a call",
                  bytes / (1 << 20));
  }
  const char* what() const noexcept override { return text_; }

 private:
  char text_[96];
};

// a * b, or OutOfMemory if no buffer could be that large. The margin lets callers round up and
// add a few such sizes.
inline Index checked_product(Index a, Index b) {
  if (double(a) * double(b) > double(Index(1) << 56)) throw OutOfMemory(double(a) * double(b));
  return a * b;
}

}  // namespace fastrnn
