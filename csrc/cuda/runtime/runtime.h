// All that host code may ask of the CUDA runtime. tests/emulator has a second implementation.
// Failures throw std::runtime_error.
#pragma once

#include "core/types.h"

namespace fastrnn::cuda {

inline constexpr int kMaxCluster = 16;  // Hopper's limit; other GPUs may stop at 8

struct Machine {
  int multiprocessors = 0;
  int shared_bytes = 0;                // the most for one block
  int clusters[kMaxCluster + 1] = {};  // how many of each size run at once; 0 if none can
  bool cooperative = false;
  Index blas_workspace = 0;  // bytes
  int capability = 0;        // 90 for 9.0
  int kernels_for = 0;       // the capability that this build's kernels assume; 0 if none can run
};

struct Launch {
  Index blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  int cluster = 1;
  bool cooperative = false;  // all blocks run at once, so they may wait for each other
};

namespace runtime {

// Throws if there is no driver or no device.
int device_count();

// Makes `device` this thread's. That creates its context, which takes hundreds of MB there.
void use_device(int device);

// Whether this process has created it.
bool has_context(int device);

// `device` must be current.
const Machine& machine(int device);

// False if the device cannot run such a cluster or cooperative grid.
bool launch(int device, void* stream, const Launch& shape, const void* entry, const void* kernel,
            int kernel_bytes);

bool is_capturing(void* stream);

// Copies through pinned memory, so that `from` is free on return and nothing waits. The stream must
// not be capturing.
void copy_to_device(int device, void* stream, void* to, const void* from, Index bytes);

struct Pairs {
  std::uint32_t *keys, *values;
};

// A stable sort by the keys' lowest bits. Without a workspace, it only returns the bytes that one
// needs.
Index sort_pairs(void* stream, Pairs from, Pairs to, int count, int bits, void* workspace,
                 Index bytes);

// The memory that this thread's kernels may touch until forget_memory, and whether it is still
// unwritten. Only the emulator listens.
void declare_memory(void* data, Index bytes, bool fresh);
void forget_memory();

}  // namespace runtime
}  // namespace fastrnn::cuda
