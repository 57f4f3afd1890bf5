// The only host code that needs a GPU.
#include <cuda.h>
#include <cuda_runtime.h>

#include <bit>
#include <cstring>
#include <cub/device/device_radix_sort.cuh>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/runtime/runtime.h"
#include "platform/process.h"

namespace fastrnn::cuda::runtime {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

class Configuration {
 public:
  // With `early`, the kernel itself waits for the one before it: see `enter`.
  Configuration(const Launch& shape, void* stream, bool early = false) {
    config_.gridDim = dim3(shape.blocks);
    config_.blockDim = dim3(shape.threads);
    config_.dynamicSmemBytes = shape.shared_bytes;
    config_.stream = static_cast<cudaStream_t>(stream);
    config_.attrs = attributes_;
    if (shape.cooperative) add(cudaLaunchAttributeCooperative).cooperative = 1;
    if (shape.cluster > 1)
      add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(shape.cluster), 1, 1};
    if (early) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  Configuration(const Configuration&) = delete;
  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute attributes_[2]{};
};

void allow_shared(const void* entry, int bytes) {
  check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserve shared memory");
}

void allow_large_clusters(const void* entry) {
  check(cudaFuncSetAttribute(entry, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allow clusters of more than 8 blocks");
}

// Given all the shared memory, it takes a whole multiprocessor, as a persistent kernel does.
__global__ void occupant() {}

Machine measure(int device) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device), "describe the device");
    return value;
  };
  Machine machine;
  machine.multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  machine.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  machine.cooperative = attribute(cudaDevAttrCooperativeLaunch);
  machine.capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                       attribute(cudaDevAttrComputeCapabilityMinor);
  // What the cuBLAS manual recommends.
  machine.blas_workspace = (machine.capability >= 90 ? 32 : 4) << 20;

  const void* entry = reinterpret_cast<const void*>(&occupant);
  cudaFuncAttributes compiled{};
  const cudaError_t status = cudaFuncGetAttributes(&compiled, entry);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return machine;
  }
  check(status, "load fastrnn's kernels");
  machine.kernels_for = compiled.ptxVersion;
  // Code built for an older GPU runs here too, but has no cluster instructions.
  if (machine.kernels_for < 90 || !attribute(cudaDevAttrClusterLaunch)) return machine;
  allow_shared(entry, machine.shared_bytes);
  allow_large_clusters(entry);
  for (int size = 2; size <= kMaxCluster; ++size) {
    const Configuration configuration({size, 256, machine.shared_bytes, size}, nullptr);
    if (cudaOccupancyMaxActiveClusters(&machine.clusters[size], entry, configuration.get())) {
      cudaGetLastError();
      machine.clusters[size] = 0;
    }
  }
  return machine;
}

// Pinned memory, which is free again once its event has passed.
struct Staging {
  void* data;
  Index bytes;
  cudaEvent_t copied;
};

// Under another thread's graph capture, CUDA would otherwise refuse to allocate or to query.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

Staging idle_staging(std::vector<Staging>& pool, Index bytes) {
  bytes = std::bit_ceil(std::uint64_t(bytes));
  for (const Staging& staging : pool) {
    if (staging.bytes == bytes && cudaEventQuery(staging.copied) == cudaSuccess) return staging;
  }
  Staging staging{nullptr, bytes, nullptr};
  check(cudaMallocHost(&staging.data, staging.bytes), "allocate pinned memory");
  check(cudaEventCreateWithFlags(&staging.copied, cudaEventDisableTiming), "create an event");
  return pool.emplace_back(staging);
}

std::string driver_needed() {
  constexpr int kMajor = CUDART_VERSION / 1000;
  const std::string release = kMajor == 12   ? " (release 525)"
                              : kMajor == 13 ? " (release 580)"
                                             : "";
  int found = 0;
  cudaDriverGetVersion(&found);
  return "this build needs the driver for CUDA " + std::to_string(kMajor) + release +
         " or a later one, and found " +
         (found ? "that for CUDA " + std::to_string(found / 1000) : "none");
}

}  // namespace

int device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    cudaGetLastError();
    throw std::runtime_error(driver_needed());
  }
  check(status, "find a GPU");
  return count;
}

void use_device(int device) { check(cudaSetDevice(device), "select the device"); }

bool has_context(int device) {
  // Only the driver knows, and the module must load without one.
  static const auto get_state =
      platform::Library::load("libcuda.so.1")
          .find<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState");
  unsigned flags = 0;
  int active = 0;
  if (!get_state || get_state(device, &flags, &active) != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA could not describe the device's context");
  }
  return active;
}

const Machine& machine(int device) {
  static std::mutex mutex;
  static std::map<int, Machine> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(device);
  return found != known.end() ? found->second
                              : known.emplace(device, measure(device)).first->second;
}

bool launch(int device, void* stream, const Launch& shape, const void* entry, const void* kernel,
            int) {
  // Always the most, so that two threads cannot lower the limit for each other.
  if (shape.shared_bytes > 48 << 10) allow_shared(entry, machine(device).shared_bytes);
  if (shape.cluster > 8) allow_large_clusters(entry);
  void* arguments[] = {const_cast<void*>(kernel)};
  // Only small kernels gain from starting early. Graphs can hold such a launch from CUDA 12.3 on.
  const bool is_small = !shape.cooperative && shape.cluster == 1 && shape.shared_bytes <= 8 << 10;
  const bool early = is_small && CUDART_VERSION >= 12030 && machine(device).kernels_for >= 90;
  const cudaError_t status =
      cudaLaunchKernelExC(Configuration(shape, stream, early).get(), entry, arguments);
  const bool refused = status == cudaErrorCooperativeLaunchTooLarge ||
                       status == cudaErrorInvalidClusterSize ||
                       status == cudaErrorLaunchOutOfResources || status == cudaErrorNotSupported;
  if (refused) {
    cudaGetLastError();
    return false;
  }
  check(status, "launch a kernel");
  return true;
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "describe the stream");
  return status != cudaStreamCaptureStatusNone;
}

void copy_to_device(int device, void* handle, void* to, const void* from, Index bytes) {
  const auto stream = static_cast<cudaStream_t>(handle);
  static std::mutex mutex;
  static std::map<int, std::vector<Staging>> pools;
  const std::lock_guard lock(mutex);
  const RelaxedCapture relaxed;
  const Staging staging = idle_staging(pools[device], bytes);
  cudaGetLastError();  // a busy one leaves "not ready"
  std::memcpy(staging.data, from, bytes);
  check(cudaMemcpyAsync(to, staging.data, bytes, cudaMemcpyHostToDevice, stream), "copy an array");
  check(cudaEventRecord(staging.copied, stream), "record an event");
}

Index sort_pairs(void* stream, Pairs from, Pairs to, int count, int bits, void* workspace,
                 Index bytes) {
  std::size_t size = bytes;
  check(cub::DeviceRadixSort::SortPairs(workspace, size, from.keys, to.keys, from.values, to.values,
                                        count, 0, bits, static_cast<cudaStream_t>(stream)),
        "sort");
  return size;
}

void declare_memory(void*, Index, bool) {}
void forget_memory() {}

}  // namespace fastrnn::cuda::runtime
