// One call's device, stream and memory. Only a new piece of pinned memory waits for the device.
#pragma once

#include <functional>

#include "cuda/runtime/runtime.h"

namespace fastrnn::cuda {

class Call {
 public:
  // Returns device memory that stays valid for the work that this call puts on its stream.
  using Allocator = std::function<void*(Index bytes)>;

  static constexpr Index kAlignment = 256;  // cuBLAS needs it for its workspace

  // Leaves `device` current. Going back is for the caller, whose library has its own rules for it.
  Call(int device, void* stream, Allocator allocator);
  Call(const Call&) = delete;
  ~Call();

  int device() const { return device_; }
  void* stream() const { return stream_; }
  const Machine& machine() const { return machine_; }

  template <class T>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(checked_product(count, sizeof(T))));
  }

  // A copy on the device. The host's memory is free again on return, under graph capture too.
  template <class T>
  T* upload(const T* values, Index count) {
    return static_cast<T*>(upload_bytes(values, count * sizeof(T)));
  }

 private:
  void* take_bytes(Index bytes);
  void* upload_bytes(const void* data, Index bytes);

  int device_;
  const Machine& machine_;
  void* stream_;
  Allocator allocator_;
  char* slab_ = nullptr;
  Index slab_left_ = 0;
};

}  // namespace fastrnn::cuda
