#include "platform/process.h"

#include <dlfcn.h>
#include <pthread.h>

#include <cstdint>
#include <stdexcept>

namespace fastrnn::platform {

void on_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
}

std::size_t stack_left() {
  thread_local const std::uintptr_t end = [] {
    void* lowest = nullptr;
#if defined(__APPLE__)
    lowest = static_cast<char*>(pthread_get_stackaddr_np(pthread_self())) -
             pthread_get_stacksize_np(pthread_self());
#elif defined(__linux__)
    std::size_t size;
    if (pthread_attr_t attributes; pthread_getattr_np(pthread_self(), &attributes) == 0) {
      pthread_attr_getstack(&attributes, &lowest, &size);
      pthread_attr_destroy(&attributes);
    }
#endif
    return reinterpret_cast<std::uintptr_t>(lowest);
  }();
  // On a fiber's stack, which lies elsewhere, the difference is huge.
  return reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) - end;
}

Library Library::load(const std::string& path) {
  if (void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return Library(handle);
  throw std::runtime_error("cannot load a library: " + std::string(dlerror()));
}

Library Library::if_loaded(const char* name) {
  return Library(dlopen(name, RTLD_LAZY | RTLD_NOLOAD));
}

void* Library::address_of(const char* name) const {
  return handle_ ? dlsym(handle_, name) : nullptr;
}

}  // namespace fastrnn::platform
