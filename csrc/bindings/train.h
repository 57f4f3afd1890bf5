// What fastrnn.train computes natively, on NumPy's arrays.
#pragma once

#include <numeric>
#include <optional>

#include "bindings/host.h"
#include "bindings/unlocked.h"
#include "cpu/train/train.h"

namespace fastrnn::bindings {

// The arrays of one call, which all have the first one's type, and its result.
class TrainArrays {
 public:
  Array view(py::handle object, const char* name) {
    const Array array = host_.view(object, name);
    if (!array) array.reject("be an array", "None");
    if (!dtype_) dtype_ = array.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    return array.of(*dtype_);
  }

  Array matrix(py::handle object, const char* name) {
    const Array array = view(object, name);
    if (array.shape.rank != 2) array.reject("have two axes", array.shape.text());
    return array;
  }

  void* writable(py::handle object, const char* name, const Shape& shape) {
    const Array array = view(object, name).shaped(shape, "");
    if (!array.writable) array.reject("be writable", "a read-only array");
    return array.dense();
  }

  const Index* tokens(py::handle object, Index count, Index entries) {
    const Array array = host_.view(object, "tokens");
    if (!array || entries < (count > 0)) array.reject("be rows of a table", "none");
    return static_cast<const Index*>(array.of(DType::kInt64).shaped({count}, "").dense());
  }

  Result empty(const Shape& shape) { return host_.empty(shape, *dtype_); }

  // Calls body(T{}) without the GIL.
  template <class Body>
  auto run(const Body& body) const {
    const Unlocked unlocked;
    return visit_float(*dtype_, body);
  }

 private:
  HostArrays host_{py::none()};
  std::optional<DType> dtype_;
};

inline Index elements(const Shape& shape) {
  return std::accumulate(shape.sizes, shape.sizes + shape.rank, Index(1), std::multiplies{});
}

// Whether a matrix is the transpose of a dense one, rather than dense itself.
inline bool is_transposed(Array matrix) {
  const bool by_rows = (matrix.shape[0] == 1 || matrix.strides[0] == matrix.shape[1]) &&
                       (matrix.shape[1] == 1 || matrix.strides[1] == 1);
  if (by_rows) return false;
  std::swap(matrix.shape.sizes[0], matrix.shape.sizes[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix.dense(), true;
}

inline py::object product(py::handle left, py::handle right, py::handle bias) {
  TrainArrays arrays;
  const Array a = arrays.matrix(left, "left"), b = arrays.matrix(right, "right");
  const Index rows = a.shape[0], depth = a.shape[1], columns = b.shape[1];
  const bool a_turned = is_transposed(a), b_turned = is_transposed(b.shaped({depth, columns}, ""));
  void* addend = bias.is_none() ? nullptr : arrays.view(bias, "bias").shaped({columns}, "").dense();
  const Result c = arrays.empty({rows, columns});
  arrays.run([&]<class T>(T) {
    using Matrix = cpu::Matrix<T>;
    cpu::Train<T>::multiply(
        {rows,
         columns,
         depth,
         {static_cast<T*>(a.data), a_turned ? rows : depth},
         {static_cast<T*>(b.data), b_turned ? Matrix::kColumnMajor : Matrix::kRowMajor,
          b_turned ? depth : columns},
         {static_cast<T*>(c.data), columns},
         {static_cast<T*>(addend)},
         a_turned});
  });
  return c.object;
}

inline py::object copy(py::handle x) {
  TrainArrays arrays;
  const Array from = arrays.view(x, "x");
  const void* data = from.dense();
  const Result to = arrays.empty(from.shape);
  arrays.run([&]<class T>(T) {
    cpu::Train<T>::copy(static_cast<const T*>(data), elements(from.shape),
                        static_cast<T*>(to.data));
  });
  return to.object;
}

inline py::object look_up(py::handle table, py::handle tokens) {
  TrainArrays arrays;
  const Array from = arrays.matrix(table, "table");
  const Index count = py::len(tokens), entries = from.shape[0], width = from.shape[1];
  const Index* picks = arrays.tokens(tokens, count, entries);
  const void* data = from.dense();
  const Result to = arrays.empty({count, width});
  arrays.run([&]<class T>(T) {
    cpu::Train<T>::look_up({picks, count, entries, width}, static_cast<const T*>(data),
                           static_cast<T*>(to.data));
  });
  return to.object;
}

inline py::object sums_by_token(py::handle rows, py::handle tokens, Index entries) {
  TrainArrays arrays;
  const Array from = arrays.matrix(rows, "rows");
  const Index count = from.shape[0], width = from.shape[1];
  const Index* picks = arrays.tokens(tokens, count, entries);
  const void* data = from.dense();
  const Result to = arrays.empty({entries, width});
  arrays.run([&]<class T>(T) {
    cpu::Train<T>::sum_by_token({picks, count, entries, width}, static_cast<const T*>(data),
                                static_cast<T*>(to.data));
  });
  return to.object;
}

inline void update(py::handle param, py::handle grad, py::handle mean_square, py::handle mean,
                   double decay, double momentum, double eps, double rate) {
  TrainArrays arrays;
  const Array given = arrays.view(grad, "grad");
  const Shape& shape = given.shape;
  void* data[] = {arrays.writable(param, "param", shape), given.dense(),
                  arrays.writable(mean_square, "mean_square", shape),
                  mean.is_none() ? nullptr : arrays.writable(mean, "mean", shape)};
  arrays.run([&]<class T>(T) {
    const auto at = [&](int i) { return static_cast<T*>(data[i]); };
    cpu::Train<T>::update(
        {elements(shape), at(0), at(1), at(2), at(3), decay, momentum, eps, rate});
  });
}

inline void scale(py::handle x, double factor) {
  TrainArrays arrays;
  const Shape shape = arrays.view(x, "x").shape;
  void* data = arrays.writable(x, "x", shape);
  arrays.run(
      [&]<class T>(T) { cpu::Train<T>::scale(static_cast<T*>(data), elements(shape), factor); });
}

inline double sum_of_squares(py::handle x) {
  TrainArrays arrays;
  const Array array = arrays.view(x, "x");
  const void* data = array.dense();
  return arrays.run([&]<class T>(T) {
    return cpu::Train<T>::sum_of_squares(static_cast<const T*>(data), elements(array.shape));
  });
}

inline void define_train(py::module_& module) {
  module.def("product", product).def("copy", copy);
  module.def("look_up", look_up).def("sums_by_token", sums_by_token);
  module.def("update", update).def("scale", scale).def("sum_of_squares", sum_of_squares);
}

}  // namespace fastrnn::bindings
