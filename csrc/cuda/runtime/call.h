// One call's device, stream and memory. Only a new piece of pinned memory waits for the device.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cuda/runtime/runtime.h"

namespace fastrnn::cuda {

class Call {
 public:
  // Returns device memory that is valid while it is held, and then for the work that is already on
  // the call's stream. It is aligned to 16 bytes.
  using Allocator = std::function<std::shared_ptr<void>(Index bytes)>;

  static constexpr Index kAlignment = 256;  // cuBLAS needs it for its workspace

  // Leaves `device` current. Going back is for the caller, whose library has its own rules for it.
  Call(int device, void* stream, Allocator allocator);
  Call(const Call&) = delete;
  ~Call();

  int device() const { return device_; }
  void* stream() const { return stream_; }
  const Machine& machine() const { return machine_; }

  // Lets that many bytes share an allocation with the small pieces.
  void reserve(Index bytes);

  template <class T>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(checked_product(count, sizeof(T))));
  }

  // The same for memory that outlives the call.
  template <class T>
  std::shared_ptr<T> take_lasting(Index count) {
    return std::static_pointer_cast<T>(allocator_(checked_product(count, sizeof(T))));
  }

  // A copy on the device. The host's memory is free again on return, under graph capture too.
  template <class T>
  T* upload(const T* values, Index count) {
    return static_cast<T*>(upload_bytes(values, count * sizeof(T)));
  }

 private:
  char* allocate(Index bytes);
  void* take_bytes(Index bytes);
  void* upload_bytes(const void* data, Index bytes);

  int device_;
  const Machine& machine_;
  void* stream_;
  Allocator allocator_;
  std::vector<std::shared_ptr<void>> held_;
  char* slab_ = nullptr;
  Index slab_left_ = 0;
};

}  // namespace fastrnn::cuda
