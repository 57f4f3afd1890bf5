// What kernels may touch. They are compiled with the thread and alignment sanitizers' calls, but
// linked with the functions below in place of the sanitizers, so that each access is checked.
#include "grid.h"

namespace emulator {
namespace {

struct Range {
  const void* data;
  std::size_t bytes;

  bool holds(const void* address, std::size_t size) const {
    const std::size_t offset = std::uintptr_t(address) - std::uintptr_t(data);
    return offset < bytes && size <= bytes - offset;
  }
};

thread_local std::vector<Range> declared;

Range shared_range(const Block& block) {
  return {block.shared.data(), std::size_t(grid->shape.shared_bytes)};
}

[[gnu::noinline]] void check_far_access(const void* address, std::size_t bytes, bool writes) {
  if (is_device_memory(address, bytes)) return;
  grid->fault(std::string("out-of-bounds ") + (writes ? "write" : "read") + " of " +
              std::to_string(bytes) + " bytes");
}

}  // namespace

bool is_device_memory(const void* address, std::size_t bytes) {
  std::vector<Range>& ranges = declared;
  for (std::size_t i = ranges.size(); i--;) {
    if (!ranges[i].holds(address, bytes)) continue;
    if (i + 1 < ranges.size()) std::swap(ranges[i], ranges[i + 1]);  // busy ones are found sooner
    return true;
  }
  return false;
}

void check_access(const void* address, std::size_t bytes, std::size_t alignment, bool writes) {
  if (!grid) return;  // host code
  const Thread& thread = *grid->running;
  if (Range{thread.stack, kStackBytes}.holds(address, bytes)) return;
  const Range arguments{grid->kernel.data(), grid->kernel.size() * sizeof(Words)};
  if (!writes && arguments.holds(address, bytes)) return;
  if (std::uintptr_t(address) % alignment) grid->fault("misaligned access");
  if (!shared_range(*thread.block).holds(address, bytes)) check_far_access(address, bytes, writes);
}

extern "C" {

#define ACCESSES_OF(bytes)                                                 \
  void __tsan_read##bytes(void* at) { check_access(at, bytes, 1, false); } \
  void __tsan_write##bytes(void* at) { check_access(at, bytes, 1, true); } \
  void __tsan_unaligned_read##bytes(void* at) { __tsan_read##bytes(at); }  \
  void __tsan_unaligned_write##bytes(void* at) { __tsan_write##bytes(at); }

ACCESSES_OF(1)
ACCESSES_OF(2)
ACCESSES_OF(4)
ACCESSES_OF(8)
ACCESSES_OF(16)

void __tsan_read_range(void* at, std::size_t bytes) { check_access(at, bytes, 1, false); }
void __tsan_write_range(void* at, std::size_t bytes) { check_access(at, bytes, 1, true); }
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
// For the host code's shared pointers.
int __tsan_atomic32_fetch_add(int* at, int term, int) {
  return __atomic_fetch_add(at, term, __ATOMIC_SEQ_CST);
}

void __ubsan_handle_type_mismatch_v1(void*, void*) {
  if (grid) grid->fault("misaligned access");
}

}  // extern "C"

}  // namespace emulator

void fastrnn::cuda::runtime::declare_memory(void* data, Index bytes, bool fresh) {
  emulator::declared.push_back({data, std::size_t(bytes)});
  if (fresh) memset(data, emulator::kPoison, bytes);
}

void fastrnn::cuda::runtime::forget_memory() { emulator::declared.clear(); }
