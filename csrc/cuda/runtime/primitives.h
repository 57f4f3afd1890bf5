// All that a kernel may ask of the hardware. tests/emulator has a second version of this header,
// with which the host compiler builds the same kernels.
#pragma once

#include "cuda/runtime/vector.h"

#define FASTRNN_DEVICE __device__ __forceinline__
#define FASTRNN_LAMBDA __device__
// For lambdas: a call would force the arrays that one captures out of their registers.
#define FASTRNN_ALWAYS_INLINE __attribute__((always_inline))
#define FASTRNN_UNROLL _Pragma("unroll")
#define FASTRNN_NO_UNROLL _Pragma("unroll 1")

namespace fastrnn::cuda {

// A kernel is a struct that holds its arguments, with kMaxThreads and operator().
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kMaxThreads, 1)
    enter(const __grid_constant__ Kernel kernel) {
#if __CUDA_ARCH__ >= 900
  // A launch may begin while the kernel before it runs, so that no gap lies between the two.
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
  kernel();
}

template <class Kernel>
const void* entry_of() {
  return reinterpret_cast<const void*>(&enter<Kernel>);
}

FASTRNN_DEVICE int thread_index() { return threadIdx.x; }
FASTRNN_DEVICE int block_index() { return blockIdx.x; }
FASTRNN_DEVICE int block_threads() { return blockDim.x; }
FASTRNN_DEVICE void trap() { __trap(); }

FASTRNN_DEVICE char* shared_memory() {
  extern __shared__ Words words[];
  return reinterpret_cast<char*>(words);
}

// Places in shared memory as 32-bit addresses, which cost less to keep and to add to than pointers.
FASTRNN_DEVICE int shared_address(int offset) {
  return int(__cvta_generic_to_shared(shared_memory())) + offset;
}

// The two bases cancel. On __cvta_shared_to_generic here, nvcc 13.0 never finishes.
template <class T>
FASTRNN_DEVICE T& in_shared(int address) {
  return *reinterpret_cast<T*>(shared_memory() + (address - shared_address(0)));
}

FASTRNN_DEVICE void sync_block() { __syncthreads(); }

FASTRNN_DEVICE void sync_warp() { __syncwarp(); }

// Clusters. A place in a peer's shared memory is given as the same place in this block's.
//
// An inbox is an mbarrier of 8 bytes that counts what peers send. Its phase ends, and the next
// begins, once a thread has said how many bytes to expect and they have all come.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
// It has a fence for the whole device, so it is not for time loops.
FASTRNN_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

FASTRNN_DEVICE void open_inbox(int inbox) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(inbox) : "memory");
}

FASTRNN_DEVICE void expect_bytes(int inbox, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(inbox), "r"(bytes)
               : "memory");
}

// Until the phase of that parity has ended. The thread then sees what came in it.
FASTRNN_DEVICE void await_inbox(int inbox, int parity) {
  asm volatile(
      "{ .reg .pred ended; again:"
      "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], %1;"
      "@!ended bra again; }" ::"r"(inbox),
      "r"(parity)
      : "memory");
}

// To block `rank` of this cluster. A thread that has sent calls sync_cluster before it ends.
FASTRNN_DEVICE void send_to_peer(int rank, int address, const Words& v, int inbox) {
  asm volatile(
      "{ .reg .b32 to, inbox; mapa.shared::cluster.u32 to, %0, %2;"
      "mapa.shared::cluster.u32 inbox, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
      "[to], {%3, %4, %5, %6}, [inbox]; }" ::"r"(address),
      "r"(inbox), "r"(rank), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3])
      : "memory");
}
#else  // the planner never asks for a cluster
FASTRNN_DEVICE void sync_cluster() { trap(); }
FASTRNN_DEVICE void open_inbox(int) { trap(); }
FASTRNN_DEVICE void expect_bytes(int, int) { trap(); }
FASTRNN_DEVICE void await_inbox(int, int) { trap(); }
FASTRNN_DEVICE void send_to_peer(int, int, const Words&, int) { trap(); }
#endif

// Global memory that other blocks read while it is written. Each word arrives whole, and a thread
// never sees an older value of one than it has seen, but nothing else is ordered.
FASTRNN_DEVICE void post(std::uint32_t* to, std::uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(__cvta_generic_to_global(to)), "r"(word)
               : "memory");
}

// An `if` in the place of `sends` would become a branch around all that leads up to it.
FASTRNN_DEVICE void post(bool sends, Words* to, const Words& v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, "
      "%4}; }" ::"l"(__cvta_generic_to_global(to)),
      "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]), "r"(int(sends))
      : "memory");
}

FASTRNN_DEVICE Words poll(const Words* from) {
  Words v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return v;
}

// Says that the thread cannot go on until those words differ from the ones that it has seen.
FASTRNN_DEVICE void idle_while(const Words*, const Words&) {}

FASTRNN_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// The value, in a form that the assembler keeps in a register: it cannot know that the clock's top
// bit is 0. Left to itself, it fetches a kernel's arguments again at each use in a loop, and waits
// 30 cycles for each.
FASTRNN_DEVICE int pinned(int value) {
  asm("{ .reg .u32 zero; mov.u32 zero, %%clock_hi; shr.u32 zero, zero, 31; xor.b32 %0, %0, zero; }"
      : "+r"(value));
  return value;
}

// count · bytes further on in global memory. Plain arithmetic would multiply in 64 bits.
template <class T>
FASTRNN_DEVICE T* advanced(T* pointer, int count, int bytes) {
  std::uint64_t address = __cvta_generic_to_global(pointer);
#if __CUDA_ARCH__ >= 900
  // Here the assembler makes three instructions of mad.wide, and one of these.
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.s32 low, %1, %2, low;"
      "madc.hi.s32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "+l"(address)
      : "r"(count), "r"(bytes));
#else
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(bytes));
#endif
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// All 32 lanes of a warp must make each of the next six calls together.
template <class T>
FASTRNN_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

// A pinned value that the whole warp shares. Branches on it are cheaper.
FASTRNN_DEVICE int uniform(int value) { return __shfl_sync(~0u, pinned(value), 0); }

FASTRNN_DEVICE std::uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
// sums[16,8] += a[16,8]·b[8,8]
FASTRNN_DEVICE void mma_tf32(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sums[16,8] += a[16,16]·b[16,8]
FASTRNN_DEVICE void mma_bf16(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

FASTRNN_DEVICE void mma_fp16(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// To nearest, with ties away from zero.
FASTRNN_DEVICE std::uint32_t to_tf32(float x) {
  std::uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

FASTRNN_DEVICE BFloat16 to_bfloat16(float x) {
  std::uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return {bits};
}
#else  // Turing's tensor cores take only float16, and half as much of it at a time
FASTRNN_DEVICE void mma_tf32(Floats&, const Words&, std::uint32_t, std::uint32_t) { trap(); }
FASTRNN_DEVICE void mma_bf16(Floats&, const Words&, std::uint32_t, std::uint32_t) { trap(); }

FASTRNN_DEVICE void mma_fp16(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1) {
  FASTRNN_UNROLL
  for (int half = 0; half < 2; ++half) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
}

FASTRNN_DEVICE std::uint32_t to_tf32(float x) { return tf32_by_integers(x); }
FASTRNN_DEVICE BFloat16 to_bfloat16(float x) { return bfloat16_by_integers(x); }
#endif

FASTRNN_DEVICE Half to_half(float x) {
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return {bits};
}

FASTRNN_DEVICE float from_half(Half x) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
}

// Within 2 + |1.2 x| units in the last place, and 0 below 2^-126.
FASTRNN_DEVICE float fast_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}

// Within one unit in the last place, and 0 above 2^126.
FASTRNN_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace fastrnn::cuda
