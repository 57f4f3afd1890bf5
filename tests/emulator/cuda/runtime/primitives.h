// The emulator's version of csrc/cuda/runtime/primitives.h, which says what each primitive does. It
// comes first on the include path.
#pragma once

#include <cmath>

#include "cuda/runtime/vector.h"

#define FASTRNN_DEVICE inline
#define FASTRNN_LAMBDA
#define FASTRNN_ALWAYS_INLINE
#define FASTRNN_UNROLL
#define FASTRNN_NO_UNROLL

namespace emulator {

inline constexpr int kSharedBase = 1 << 24;  // so that an offset cannot pass for an address

struct Entry {
  void (*run)(const void* kernel);
  int max_threads;
};

std::uint64_t shuffle_bits(std::uint64_t bits, int mask);

}  // namespace emulator

namespace fastrnn::cuda {

template <class Kernel>
const void* entry_of() {
  static constexpr emulator::Entry entry{
      [](const void* kernel) { (*static_cast<const Kernel*>(kernel))(); }, Kernel::kMaxThreads};
  return &entry;
}

// Constant for the thread that asks.
[[gnu::const]] int thread_index();
[[gnu::const]] int block_index();
[[gnu::const]] int block_threads();
[[gnu::const]] char* shared_memory();

inline int shared_address(int offset) { return emulator::kSharedBase + offset; }

template <class T>
T& in_shared(int address) {
  return *reinterpret_cast<T*>(shared_memory() + (address - emulator::kSharedBase));
}

void trap();
void sync_block();
void sync_warp();
void sync_cluster();
void open_inbox(int inbox);
void expect_bytes(int inbox, int bytes);
void await_inbox(int inbox, int parity);
void send_to_peer(int rank, int address, const Words& vector, int inbox);
void post(std::uint32_t* to, std::uint32_t word);
void post(bool sends, Words* to, const Words& vector);
Words poll(const Words* from);
void idle_while(const Words* from, const Words& seen);
void prefetch(const void* address);
std::uint32_t ballot(bool vote);
void mma_tf32(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1);
void mma_bf16(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1);
void mma_fp16(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1);

inline double shuffle_xor(double value, int mask) {
  return bits_as<double>(emulator::shuffle_bits(bits_as<std::uint64_t>(value), mask));
}

inline std::uint64_t shuffle_xor(std::uint64_t value, int mask) {
  return emulator::shuffle_bits(value, mask);
}

inline int shuffle_xor(int value, int mask) { return int(emulator::shuffle_bits(value, mask)); }

inline float shuffle_xor(float value, int mask) {
  return bits_as<float>(std::uint32_t(emulator::shuffle_bits(bits_as<std::uint32_t>(value), mask)));
}

inline int pinned(int value) { return value; }

template <class T>
T* advanced(T* pointer, int count, int bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<std::intptr_t>(pointer) + Index(count) * bytes);
}

inline int uniform(int value) { return int(emulator::shuffle_bits(value, thread_index() % kWarp)); }

inline std::uint32_t to_tf32(float x) { return tf32_by_integers(x); }
inline BFloat16 to_bfloat16(float x) { return bfloat16_by_integers(x); }
inline Half to_half(float x) { return bits_as<Half>(_Float16(x)); }
inline float from_half(Half x) { return bits_as<_Float16>(x); }

// As the hardware computes them, so that their errors are of the same size.
inline float fast_exp(float x) {
  const float power = x * 1.44269504f;
  return power < -126 ? 0 : std::exp2(power);
}
inline float fast_reciprocal(float x) { return std::abs(x) > 0x1p126f ? 0 : 1 / x; }

}  // namespace fastrnn::cuda
