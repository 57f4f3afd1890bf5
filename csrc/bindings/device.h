// The arrays, stream and allocator of a call on a GPU. They come from a Python object, the device,
// so that this module knows no array library. _device.py describes it.
#pragma once

#include <vector>

#include "bindings/dlpack.h"
#include "bindings/numpy.h"
#include "cuda/runtime/call.h"

namespace fastrnn::bindings {

class DeviceArrays {
 public:
  explicit DeviceArrays(py::handle device)
      : device_(device),
        importer_(device),
        call_(device.attr("ordinal").cast<int>(),
              reinterpret_cast<void*>(device.attr("stream")().cast<std::uintptr_t>()),
              [this](Index bytes) { return allocate(bytes); }) {}

  Array view(py::handle object, const char* name) {
    if (numpy::is_array(object)) reject_type(object, name);
    const Array array = view_anywhere(object, name);
    if (array && array.on_host) array.reject("be on " + device_name(call_.device()), "the host");
    return array;
  }

  Array view_anywhere(py::handle object, const char* name) {
    if (object.is_none()) return {name};
    const Array array = numpy::is_array(object) ? numpy::view(object, name) : read(object, name);
    array.on_host ? on_host_.push_back(array.data) : declare(array, false);
    return array;
  }

  Result empty(const Shape& shape, DType dtype) {
    const py::object object = make(shape, dtype);
    const Array array = read(object, "result");
    declare(array, true);
    return {object, array.data};
  }

  cuda::Call& call() { return call_; }

  bool is_on_host(const void* data) const {
    return data && std::count(on_host_.begin(), on_host_.end(), data);
  }

  // Each of these points its argument to a copy on the device, unless it is there already.

  template <class T>
  void move_to_device(const T*& values, Index count) {
    if (is_on_host(values)) values = call_.upload(values, count);
  }

  template <class T>
  void move_to_device(Sequence& sequence, Index batch, Index steps) {
    if (!is_on_host(sequence.data)) return;
    std::vector<T> dense(batch * steps);
    for (Index row = 0; row < batch; ++row) {
      for (Index step = 0; step < steps; ++step) {
        dense[row * steps + step] = *sequence.at<T>(row, step);
      }
    }
    sequence = {call_.upload(dense.data(), batch * steps), steps, 1};
  }

 private:
  static std::string device_name(int ordinal) { return "cuda:" + std::to_string(ordinal); }

  [[noreturn]] void reject_type(py::handle object, const char* name) const {
    throw py::type_error(std::string(name) + " must be an array on " + device_name(call_.device()) +
                         ", got " + Py_TYPE(object.ptr())->tp_name);
  }

  Array read(py::handle object, const char* name) {
    const dlpack::Tensor* tensor = importer_.tensor_of(object, name);
    if (!tensor) reject_type(object, name);
    const Array array = dlpack::view(*tensor, name);
    // Any GPU can read managed memory, and CuPy 13 says that all of it is on the first.
    if (array.on_host || tensor->device_type == dlpack::kCudaManaged) return array;
    if (tensor->device_type != dlpack::kCuda) reject_type(object, name);
    if (tensor->device_id != call_.device()) {
      array.reject("be on " + device_name(call_.device()), device_name(tensor->device_id));
    }
    return array;
  }

  static void declare(const Array& array, bool fresh) {
    Index first = 0, last = 0;
    for (int axis = 0; axis < array.shape.rank; ++axis) {
      if (array.shape[axis] == 0) return;
      (array.strides[axis] < 0 ? first : last) += (array.shape[axis] - 1) * array.strides[axis];
    }
    const Index size = size_of(array.dtype);
    cuda::runtime::declare_memory(static_cast<char*>(array.data) + first * size,
                                  (last - first + 1) * size, fresh);
  }

  py::object make(const Shape& shape, DType dtype) const {
    py::tuple sizes(shape.rank);
    for (int axis = 0; axis < shape.rank; ++axis) sizes[axis] = shape[axis];
    return device_.attr("empty")(sizes, api::name_of(dtype));
  }

  std::shared_ptr<void> allocate(Index bytes) {
    const py::gil_scoped_acquire locked;
    py::object array = make({bytes}, DType::kByte);
    void* data = read(array, "workspace").data;
    return {data, [owner = array.release()](void*) {
              const py::gil_scoped_acquire locked;
              owner.dec_ref();
            }};
  }

  py::handle device_;
  dlpack::Importer importer_;
  std::vector<const void*> on_host_;
  cuda::Call call_;
};

}  // namespace fastrnn::bindings
