#include "platform/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

namespace fastrnn::platform {

std::byte* map_pages(std::size_t bytes, std::size_t huge_bytes) {
  // A huge page must start at a multiple of its size.
  const std::size_t spare = bytes >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, bytes + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* data = static_cast<std::byte*>(mapped);
  if (!spare) return data;
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(data) % kHugePage;
  if (head) munmap(data, head);
  munmap(data + head + bytes, spare - head);
  prefer_huge_pages(data + head, huge_bytes);
  return data + head;
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(data) % kHugePage;
  if (bytes > head) madvise(static_cast<std::byte*>(data) + head, bytes - head, MADV_HUGEPAGE);
#endif
}

void unmap_pages(std::byte* data, std::size_t bytes) { munmap(data, bytes); }

void discard_pages(std::byte* data, std::size_t kept, std::size_t bytes) {
  const std::size_t page = sysconf(_SC_PAGESIZE), first = (kept + page - 1) / page * page;
#ifdef __APPLE__
  constexpr int kDiscard = MADV_FREE;  // after MADV_DONTNEED, macOS would keep their contents
#else
  constexpr int kDiscard = MADV_DONTNEED;
#endif
  madvise(data + first, bytes - first, kDiscard);
}

std::byte* allocate_aligned(std::size_t bytes, std::size_t alignment) {
  void* data;
  return posix_memalign(&data, alignment, bytes) ? nullptr : static_cast<std::byte*>(data);
}

void free_aligned(std::byte* data) { std::free(data); }

}  // namespace fastrnn::platform
