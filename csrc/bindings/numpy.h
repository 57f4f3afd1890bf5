// NumPy arrays as Arrays. They are read directly, which is quicker than DLPack.
#pragma once

#include <pybind11/numpy.h>

#include "bindings/arrays.h"

namespace fastrnn::bindings::numpy {

inline DType dtype_of(const py::dtype& type, const char* name) {
  const char kind = type.kind(), order = type.byteorder();
  const Index size = type.itemsize();
  if (order != '>') {
    if (kind == 'f' && size == 4) return DType::kFloat32;
    if (kind == 'f' && size == 8) return DType::kFloat64;
    if (kind == 'f' && size == 2) return DType::kFloat16;
    if (kind == 'i' && size == 8) return DType::kInt64;
    if (kind == 'b') return DType::kBool;
    if (kind == 'u' && size == 1) return DType::kByte;
  }
  throw py::type_error(std::string(name) +
                       " must have a dtype that the kernels can read, in native byte order, got " +
                       std::string(py::str(type)));
}

inline py::dtype type_of(DType dtype) {
  return dtype == DType::kFloat32   ? py::dtype::of<float>()
         : dtype == DType::kFloat64 ? py::dtype::of<double>()
         : dtype == DType::kByte    ? py::dtype::of<std::uint8_t>()
                                    : py::dtype(api::name_of(dtype));
}

inline bool is_array(py::handle object) { return py::isinstance<py::array>(object); }

inline Array view(py::handle object, const char* name) {
  const auto array = py::reinterpret_borrow<py::array>(object);
  Array view{name};
  if (array.ndim() > Shape::kMaxRank) {
    view.reject("have at most 3 axes", std::to_string(array.ndim()));
  }
  view.dtype = dtype_of(array.dtype(), name);
  view.data = const_cast<void*>(array.data());
  view.writable = array.writeable();
  const int shift = __builtin_ctzll(size_of(view.dtype));
  Index offsets = reinterpret_cast<std::intptr_t>(view.data);
  for (int axis = 0; axis < array.ndim(); ++axis) {
    view.shape.sizes[view.shape.rank++] = array.shape()[axis];
    view.strides[axis] = array.strides()[axis] >> shift;
    if (array.shape()[axis] > 1) offsets |= array.strides()[axis];
  }
  if (offsets & (size_of(view.dtype) - 1) && array.size())
    view.reject("be aligned", "an unaligned view");
  view.present = true;
  return view;
}

}  // namespace fastrnn::bindings::numpy
