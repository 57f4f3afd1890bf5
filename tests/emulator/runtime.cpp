// The emulator's version of csrc/cuda/runtime.cu, with the rules that CUDA sets for a launch.
#include <algorithm>
#include <atomic>
#include <numeric>
#include <stdexcept>

#include "grid.h"

using namespace fastrnn::cuda;

namespace {

constexpr int kDevices = 2;
thread_local int current_device = 0;
std::atomic<bool> contexts[kDevices];

Machine emulated;
int schedule = 0;
bool refuses_groups = false;
bool capturing = false;

void require(bool condition, const char* rule) {
  if (!condition) throw std::runtime_error(std::string("emulator: ") + rule);
}

}  // namespace

// For the tests and the stand-ins, through ctypes.
#pragma GCC visibility push(default)
extern "C" {

// With `refuses`, cooperative and cluster launches are refused. The kernels are those of sm_75,
// sm_90 and sm_120.
void emulator_configure(int new_schedule, int multiprocessors, int shared_bytes, bool clusters,
                        bool refuses, int capability) {
  const bool is_built = capability == 75 || capability == 90 || capability == 120;
  emulated = {multiprocessors,          shared_bytes, {}, true, 1 << 10, capability,
              is_built ? capability : 0};
  for (int size = 2; clusters && size <= kMaxCluster; ++size) {
    emulated.clusters[size] = multiprocessors / size;
  }
  schedule = new_schedule;
  refuses_groups = refuses;
}

// As in a new process.
void emulator_reset_devices() {
  current_device = 0;
  for (auto& context : contexts) context = false;
}

void emulator_set_capturing(bool is_capturing) { capturing = is_capturing; }

int emulator_get_device() { return current_device; }
void emulator_set_device(int device) { runtime::use_device(device); }

}  // extern "C"
#pragma GCC visibility pop

namespace fastrnn::cuda::runtime {

int device_count() { return kDevices; }

void use_device(int device) {
  require(device >= 0 && device < kDevices, "there is no such device");
  current_device = device;
  contexts[device] = true;
}

bool has_context(int device) { return contexts[device]; }

const Machine& machine(int) { return emulated; }

bool launch(int device, void*, const Launch& shape, const void* address, const void* kernel,
            int kernel_bytes) {
  const auto& entry = *static_cast<const emulator::Entry*>(address);
  require(device == current_device, "the device is not current");
  require(emulated.kernels_for, "no kernel image is available");
  require(kernel_bytes <= 32764, "the arguments are too large");
  require(shape.blocks > 0 && shape.threads > 0, "the grid is empty");
  require(shape.threads <= entry.max_threads, "a block exceeds its launch bounds");
  require(shape.shared_bytes <= emulated.shared_bytes, "a block has too much shared memory");
  require(shape.blocks % shape.cluster == 0, "the clusters do not divide the grid");
  require(shape.cluster == 1 || emulated.clusters[shape.cluster], "no such cluster can run");
  require(!shape.cooperative || shape.blocks <= emulated.multiprocessors, "the grid is too large");
  if (refuses_groups && (shape.cooperative || shape.cluster > 1)) return false;
  emulator::Grid(shape, entry, kernel, kernel_bytes, schedule).run();
  return true;
}

bool is_capturing(void*) { return capturing; }

void copy_to_device(int device, void* stream, void* to, const void* from, Index bytes) {
  require(device == current_device && emulator::is_device_memory(to, bytes), "a bad copy");
  require(!is_capturing(stream), "a captured copy would read the host's memory at each replay");
  memcpy(to, from, bytes);
}

Index sort_pairs(void*, Pairs from, Pairs to, int count, int bits, void* workspace, Index bytes) {
  if (!workspace) return count;
  bool valid = bytes >= count && emulator::is_device_memory(workspace, bytes);
  for (const std::uint32_t* array : {from.keys, from.values, to.keys, to.values})
    valid &= emulator::is_device_memory(array, count * sizeof *array);
  require(valid, "a bad sort");
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int i) { return from.keys[i] << (32 - bits); });
  for (int i = 0; i < count; ++i)
    to.keys[i] = from.keys[order[i]], to.values[i] = from.values[order[i]];
  return bytes;
}

}  // namespace fastrnn::cuda::runtime
