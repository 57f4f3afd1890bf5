#include "platform/pages.h"

#include <malloc.h>
#include <windows.h>

namespace fastrnn::platform {

// Huge pages need a privilege that ordinary accounts lack.
std::byte* map_pages(std::size_t bytes, std::size_t) {
  return static_cast<std::byte*>(
      VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE));
}

void prefer_huge_pages(void*, std::size_t) {}

void unmap_pages(std::byte* data, std::size_t) { VirtualFree(data, 0, MEM_RELEASE); }

void discard_pages(std::byte* data, std::size_t kept, std::size_t bytes) {
  constexpr std::size_t kPage = 4096;
  const std::size_t first = (kept + kPage - 1) / kPage * kPage;
  VirtualAlloc(data + first, bytes - first, MEM_RESET, PAGE_READWRITE);
  VirtualUnlock(data + first, bytes - first);  // takes unlocked pages out of the working set
}

std::byte* allocate_aligned(std::size_t bytes, std::size_t alignment) {
  return static_cast<std::byte*>(_aligned_malloc(bytes, alignment));
}

void free_aligned(std::byte* data) { _aligned_free(data); }

}  // namespace fastrnn::platform
