#include "platform/process.h"

#include <windows.h>

#include <filesystem>
#include <system_error>

namespace fastrnn::platform {

void on_fork(void (*)(), void (*)(), void (*)()) {}

std::size_t stack_left() {
  ULONG_PTR lowest, highest;
  GetCurrentThreadStackLimits(&lowest, &highest);
  return reinterpret_cast<ULONG_PTR>(__builtin_frame_address(0)) - lowest;
}

Library Library::load(const std::string& path) {
  const std::filesystem::path file(std::u8string(path.begin(), path.end()));
  if (HMODULE handle = LoadLibraryW(file.c_str())) return Library(handle);
  throw std::system_error(GetLastError(), std::system_category(), "cannot load " + path);
}

Library Library::if_loaded(const char* name) { return Library(GetModuleHandleA(name)); }

void* Library::address_of(const char* name) const {
  return handle_ ? reinterpret_cast<void*>(GetProcAddress(HMODULE(handle_), name)) : nullptr;
}

}  // namespace fastrnn::platform
