// The arrays of a call on the CPU. Results are NumPy's, unless the arguments came by DLPack: then
// they go back the same way. The memory is ours in both cases, since its cache spares page faults.
#pragma once

#include "bindings/dlpack.h"
#include "bindings/numpy.h"
#include "cpu/runtime/memory.h"

namespace fastrnn::bindings {

class HostArrays {
 public:
  explicit HostArrays(py::handle device) : device_(device) {}

  bool is_numpy() const { return !library_; }

  Array view(py::handle object, const char* name) {
    if (object.is_none()) return {name};
    if (numpy::is_array(object)) return numpy::view(object, name);
    if (!library_ && !find_library()) {
      throw py::type_error(std::string(name) + " must be a NumPy array, got " +
                           Py_TYPE(object.ptr())->tp_name);
    }
    dlpack::Tensor tensor;
    if (!PyObject_TypeCheck(object.ptr(), array_type_)) {
      throw py::type_error(std::string(name) + " must be a " + array_type_->tp_name + ", got " +
                           Py_TYPE(object.ptr())->tp_name);
    }
    if (library_->tensor_of(object.ptr(), &tensor)) dlpack::reject_unreadable(name);
    const Array array = dlpack::view(tensor, name);
    if (!array.on_host) array.reject("be on the host", "an array on a device");
    return array;
  }

  Array view_anywhere(py::handle object, const char* name) { return view(object, name); }

  Result empty(const Shape& shape, DType dtype) {
    Index bytes = size_of(dtype);
    for (int axis = 0; axis < shape.rank; ++axis) bytes = checked_product(bytes, shape[axis]);
    if (library_) {
      return bytes < kLeastBlockBytes ? exported(SmallBlock(bytes), shape, dtype)
                                      : exported(cpu::Block(bytes), shape, dtype);
    }
    py::array::ShapeContainer sizes(shape.sizes, shape.sizes + shape.rank);
    if (bytes < kLeastBlockBytes) {
      py::array array(numpy::type_of(dtype), std::move(sizes));
      void* data = array.mutable_data();
      return {std::move(array), data};
    }
    auto block = std::make_unique<cpu::Block>(bytes);
    const py::capsule owner(block.get(), [](void* p) { delete static_cast<cpu::Block*>(p); });
    void* data = block.release()->data();
    return {py::array(numpy::type_of(dtype), std::move(sizes), data, owner), data};
  }

 private:
  // malloc reuses smaller arrays well.
  static constexpr Index kLeastBlockBytes = kSanitized ? 0 : 32 << 10;

  struct SmallBlock {
    explicit SmallBlock(Index size) : bytes(new std::byte[size]) {}
    std::byte* data() const { return bytes.get(); }
    std::unique_ptr<std::byte[]> bytes;
  };

  bool find_library() {
    static PyObject *const type_name = PyUnicode_InternFromString("array_type"),
                           *const api_name =
                               PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    const py::object type = py::getattr(device_, type_name, py::none());
    if (!PyType_Check(type.ptr())) return false;
    array_type_ = reinterpret_cast<PyTypeObject*>(type.ptr());
    library_ = py::capsule(py::getattr(type, api_name)).get_pointer<const dlpack::ExchangeApi>();
    if (library_->version.major != 1 || !library_->tensor_of)
      throw std::runtime_error("this library's version of DLPack is unknown");
    return true;
  }

  template <class Memory>
  Result exported(Memory memory, const Shape& shape, DType dtype) {
    void* data = memory.data();
    return {dlpack::array_of(*library_, std::move(memory), shape, dtype), data};
  }

  py::handle device_;
  PyTypeObject* array_type_ = nullptr;
  const dlpack::ExchangeApi* library_ = nullptr;
};

}  // namespace fastrnn::bindings
