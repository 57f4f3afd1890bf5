// Arrays of any library, by DLPack: in capsules, or through its quicker table of C functions.
#pragma once

#include "bindings/arrays.h"

namespace fastrnn::bindings::dlpack {

enum DeviceType : std::int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };

struct Type {
  enum Code : std::uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 } code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;

  bool operator==(const Type&) const = default;
};

struct Tensor {
  void* data;
  DeviceType device_type;
  std::int32_t device_id, rank;
  Type type;
  std::int64_t *shape, *strides;  // in elements; no strides mean C order
  std::uint64_t byte_offset;
};

struct Version {
  std::uint32_t major = 1, minor = 2;
};

struct ManagedTensor {
  Version version;
  void* owner;
  void (*deleter)(ManagedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

// Each function returns 0, or else has set a Python error.
struct ExchangeApi {
  Version version;
  void *previous_version, *allocate, *own_tensor_of;
  int (*object_of)(ManagedTensor*, PyObject**);
  int (*tensor_of)(PyObject*, Tensor*);
};

// In the order of DType.
inline constexpr Type kTypes[] = {{Type::kFloat, 32}, {Type::kFloat, 64}, {Type::kInt, 64},
                                  {Type::kBool, 8},   {Type::kUInt, 8},   {Type::kFloat, 16},
                                  {Type::kBFloat, 16}};

inline Array view(const Tensor& tensor, const char* name) {
  const Type* type = std::ranges::find(kTypes, tensor.type);
  if (type == std::end(kTypes)) {
    throw py::type_error(std::string(name) + " has a dtype that the kernels cannot read");
  }
  if (tensor.rank > Shape::kMaxRank) {
    Array{name}.reject("have at most 3 axes", std::to_string(tensor.rank));
  }
  Shape shape;
  for (int axis = 0; axis < tensor.rank; ++axis) shape.sizes[shape.rank++] = tensor.shape[axis];
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset;
  Array array = Array::dense_at(reinterpret_cast<void*>(address), shape, DType(type - kTypes));
  array.name = name;
  array.on_host = tensor.device_type == kCpu || tensor.device_type == kCudaHost;

  // CuPy divides its strides in bytes as unsigned numbers. This gives them their sign back.
  const int shift = __builtin_ctzll(size_of(array.dtype));
  for (int axis = 0; tensor.strides && axis < tensor.rank; ++axis) {
    array.strides[axis] = tensor.strides[axis] << shift >> shift;
  }
  if (std::count(shape.sizes, shape.sizes + shape.rank, 0)) return array;
  if (!tensor.data) array.reject("have memory", "an array without any");
  if (address % size_of(array.dtype)) array.reject("be aligned", "an unaligned view");
  return array;
}

// For an error that Python has been given.
[[noreturn]] inline void reject_unreadable(const char* name) {
  if (PyErr_ExceptionMatches(PyExc_Exception)) {
    py::raise_from(PyExc_TypeError, (std::string(name) + " cannot be read here").c_str());
  }
  throw py::error_already_set();
}

// Asks a device object for the capsules of a call's arrays. They keep the memory alive.
class Importer {
 public:
  explicit Importer(py::handle device) : device_(device) {}

  // Null for anything that is not an array of the device's library.
  const Tensor* tensor_of(py::handle object, const char* name) {
    if (!to_dlpack_) to_dlpack_ = device_.attr("to_dlpack");
    PyObject* capsule = PyObject_CallOneArg(to_dlpack_.ptr(), object.ptr());
    if (!capsule) reject_unreadable(name);
    capsules_.push_back(py::reinterpret_steal<py::object>(capsule));
    // What an unversioned capsule holds starts with its tensor.
    if (!PyCapsule_IsValid(capsule, "dltensor")) return nullptr;
    return static_cast<Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  }

 private:
  py::handle device_;
  py::object to_dlpack_;
  std::vector<py::object> capsules_;
};

// A library's dense array that owns `memory` on the host.
template <class Memory>
py::object array_of(const ExchangeApi& library, Memory memory, const Shape& shape, DType dtype) {
  struct Owner {
    Memory memory;
    Array array;
    ManagedTensor managed;
  };
  void* data = memory.data();
  auto* owner = new Owner{std::move(memory), Array::dense_at(data, shape, dtype), {}};
  owner->managed = {
      .owner = owner,
      .deleter = [](ManagedTensor* managed) { delete static_cast<Owner*>(managed->owner); },
      .tensor = {data, kCpu, 0, shape.rank, kTypes[int(dtype)], owner->array.shape.sizes,
                 owner->array.strides, 0}};
  PyObject* array = nullptr;
  if (library.object_of(&owner->managed, &array)) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(array);
}

}  // namespace fastrnn::bindings::dlpack
