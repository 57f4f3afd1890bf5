// A caller's array, whatever library made it, and the checks that stand between it and a kernel.
// Front ends convert types and layouts; shapes and ranges are checked here, once for them all.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>

#include "core/types.h"

namespace fastrnn::api {

// Other bad input is a std::invalid_argument.
struct WrongType : std::logic_error {
  using std::logic_error::logic_error;
};

inline constexpr Index kMaxWidth = 1 << 26;  // of any value

struct Shape {
  // One more than any argument has, so that its own check names the fault.
  static constexpr int kMaxRank = 4;
  int rank = 0;
  Index sizes[kMaxRank] = {};

  Shape() = default;
  Shape(std::initializer_list<Index> list) : rank(int(list.size())) {
    std::copy(list.begin(), list.end(), sizes);
  }
  static Shape of(std::span<const Index> sizes) {
    if (sizes.size() > kMaxRank) throw std::invalid_argument("a shape must have at most 3 axes");
    Shape shape;
    for (Index size : sizes) shape = shape.with(size);
    return shape;
  }

  Index last() const { return rank ? sizes[rank - 1] : 0; }
  Index operator[](int axis) const { return sizes[axis]; }
  bool operator==(const Shape&) const = default;

  Shape with(Index size) const {
    Shape longer = *this;
    longer.sizes[longer.rank++] = size;
    return longer;
  }

  std::string text() const {
    std::string text;
    for (int axis = 0; axis < rank; ++axis)
      text += (axis ? ", " : "") + std::to_string(sizes[axis]);
    return "(" + text + (rank == 1 ? ",)" : ")");
  }
};

inline constexpr const char* kDTypeNames[] = {"float32", "float64", "int64",   "bool",
                                              "uint8",   "float16", "bfloat16"};

inline const char* name_of(DType dtype) { return kDTypeNames[int(dtype)]; }

// The index of `name` among the values that an option may take.
template <std::size_t kCount>
int choice(const char* option, const std::string& name, const char* const (&names)[kCount]) {
  std::string known;
  for (std::size_t i = 0; i < kCount; ++i) {
    if (name == names[i]) return int(i);
    known += std::string(i ? ", '" : "'") + names[i] + "'";
  }
  throw std::invalid_argument(std::string(option) + " must be one of " + known + ", got '" + name +
                              "'");
}

// Gives dense memory for a result. An entry calls it for each one in turn, in the order that it
// states.
using Allocate = std::function<void*(const Shape&, DType)>;

// Its memory must stay alive during the call.
struct Array {
  const char* name = "";
  void* data = nullptr;
  DType dtype = DType::kByte;
  Shape shape;
  Index strides[Shape::kMaxRank] = {};  // in elements
  bool present = false, on_host = true, writable = true;

  static Array dense_at(void* data, const Shape& shape, DType dtype) {
    Array array{.name = "result", .data = data, .dtype = dtype, .shape = shape, .present = true};
    for (Index axis = shape.rank, stride = 1; axis--; stride *= shape[axis])
      array.strides[axis] = stride;
    return array;
  }

  explicit operator bool() const { return present; }

  [[noreturn]] void reject(const std::string& expected, const std::string& found) const {
    throw std::invalid_argument(std::string(name) + " must " + expected + ", got " + found);
  }

  // Each of these passes an absent array, and returns what a problem needs.

  const Array& of(DType expected) const {
    if (!*this || dtype == expected) return *this;
    throw WrongType(std::string(name) + " must be " + name_of(expected) + ", got " +
                    name_of(dtype));
  }

  const Array& shaped(const Shape& expected, const char* axes) const {
    if (!*this || shape == expected) return *this;
    reject("have shape " + expected.text() + (*axes ? std::string(", that is ") + axes : ""),
           shape.text());
  }

  void* dense() const {
    if (!is_dense_from(0)) reject("be C-contiguous", "a strided view");
    return data;
  }

  // The first `axes` axes, one or two, are batch and time; what follows them must be dense.
  Sequence sequence(bool time_major, int axes = 2) const {
    if (!is_dense_from(axes)) reject("be contiguous along its last axis", "a strided view");
    if (axes == 1) return {data, strides[0], 0, dtype};
    return {data, strides[time_major], strides[!time_major], dtype};
  }

 private:
  bool is_dense_from(int first) const {
    if (std::count(shape.sizes, shape.sizes + shape.rank, 0)) return true;
    Index expected = 1;
    for (int axis = shape.rank - 1; axis >= first; expected *= shape[axis--]) {
      if (shape[axis] > 1 && strides[axis] != expected) return false;
    }
    return true;
  }
};

// The sizes of a call's batch and time axes, in the caller's order.
struct Extent {
  Index batch, steps;
  bool time_major;

  Shape shape() const { return time_major ? Shape{steps, batch} : Shape{batch, steps}; }
  const char* axes() const { return time_major ? "[steps, batch]" : "[batch, steps]"; }

  static std::string position(Index row, Index step) {
    return " in row " + std::to_string(row) + " at step " + std::to_string(step);
  }

  static Extent of(const Array& array, bool time_major) {
    const Extent extent{array.shape[time_major], array.shape[!time_major], time_major};
    extent.check_limits(array);
    return extent;
  }

  void check_limits(const Array& array) const {
    if (batch < 0 || steps < 0 || batch > INT32_MAX || steps > INT32_MAX) {
      array.reject("have fewer than 2**31 rows and steps", array.shape.text());
    }
  }
};

inline const Index* checked_lengths(const Array& lengths, const Extent& extent) {
  const auto* values = static_cast<const Index*>(
      lengths.of(DType::kInt64).shaped({extent.batch}, "[batch]").dense());
  for (Index row = 0; lengths && lengths.on_host && row < extent.batch; ++row) {
    if (values[row] < 0 || values[row] > extent.steps) {
      lengths.reject("lie between 0 and the " + std::to_string(extent.steps) + " steps",
                     std::to_string(values[row]) + " in row " + std::to_string(row));
    }
  }
  return values;
}

}  // namespace fastrnn::api
