// This module's `new` and `delete`. A call makes and drops the same small objects as the last, and
// the heap's share of a tiny call is several times what it is on Linux (measured under Wine).
#include <atomic>
#include <cstdlib>
#include <new>

namespace {

constexpr std::size_t kMaxBytes = 512, kSparesOfASize = 4;

// By exact size, so that they stay ordinary blocks of malloc, whoever makes or frees them.
std::atomic<void*> spares[kMaxBytes + 1][kSparesOfASize];

}  // namespace

void* operator new(std::size_t bytes) {
  if (bytes <= kMaxBytes) {
    for (auto& spare : spares[bytes]) {
      if (void* block = spare ? spare.exchange(nullptr) : nullptr) return block;
    }
  }
  if (void* block = std::malloc(bytes ? bytes : 1)) return block;
  throw std::bad_alloc();
}

void operator delete(void* block, std::size_t bytes) noexcept {
  if (bytes <= kMaxBytes) {
    for (auto& spare : spares[bytes]) {
      if (void* none = nullptr; !spare && spare.compare_exchange_strong(none, block)) return;
    }
  }
  std::free(block);
}

void operator delete(void* block) noexcept { std::free(block); }
