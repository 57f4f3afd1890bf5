#include <stdexcept>
#include <string>

#include "cuda/runtime/call.h"
#include "cuda/runtime/launch.h"

namespace fastrnn::cuda {
namespace {

// Each visit to the caller's allocator runs Python, so small pieces share one allocation.
constexpr Index kSlabBytes = 1 << 20;

// Data travels as a kernel's argument, if there is little of it or the stream is being captured. A
// captured copy would read the host's memory again at each replay.
template <int kVectors>
struct Upload {
  static constexpr int kMaxThreads = 256;
  Words* target;
  int count;
  Words contents[kVectors];

  FASTRNN_DEVICE void operator()() const {
    const int i = block_index() * kMaxThreads + thread_index();
    if (i < count) target[i] = contents[i];
  }
};

template <int kVectors>
void send(Call& call, Words* target, const char* data, Index bytes) {
  constexpr Index kBytes = kVectors * sizeof(Words);
  for (Index sent = 0; sent < bytes; sent += kBytes, target += kVectors) {
    const Index size = smaller(kBytes, bytes - sent);
    Upload<kVectors> upload{target, int(ceil_div(size, sizeof(Words))), {}};
    memcpy(upload.contents, data + sent, size);
    launch(call, Launch{ceil_div(upload.count, upload.kMaxThreads), upload.kMaxThreads}, upload);
  }
}

// A launch would only say that there is "no kernel image".
const Machine& usable_machine(int device) {
  runtime::use_device(device);
  const Machine& machine = runtime::machine(device);
  if (machine.kernels_for) return machine;
  const std::string major = std::to_string(machine.capability / 10);
  const std::string minor = std::to_string(machine.capability % 10);
  const std::string cure = machine.capability < 75
                               ? "fastrnn needs 7.5 or more"
                               : "this build of fastrnn has no kernels for it: reinstall it with "
                                 "FASTRNN_CUDA=ON and CUDAARCHS=" +
                                     major + minor;
  throw std::runtime_error("cuda:" + std::to_string(device) + " has compute capability " + major +
                           "." + minor + ", and " + cure);
}

}  // namespace

Call::Call(int device, void* stream, Allocator allocator)
    : device_(device),
      machine_(usable_machine(device)),
      stream_(stream),
      allocator_(std::move(allocator)) {}

Call::~Call() { runtime::forget_memory(); }

char* Call::allocate(Index bytes) {
  held_.push_back(allocator_(bytes + kAlignment));
  const auto address = reinterpret_cast<std::intptr_t>(held_.back().get());
  return reinterpret_cast<char*>(round_up(address, kAlignment));
}

void Call::reserve(Index bytes) {
  slab_left_ = round_up(bytes, kAlignment) + kSlabBytes;
  slab_ = allocate(slab_left_);
}

void* Call::take_bytes(Index bytes) {
  const Index room = round_up(bytes + 1, kAlignment);
  if (room > slab_left_ && room <= kSlabBytes / 2) reserve(0);
  char* piece = room > slab_left_ ? allocate(room) : slab_ + (slab_left_ -= room);
  runtime::declare_memory(piece, bytes, true);
  return piece;
}

void* Call::upload_bytes(const void* data, Index bytes) {
  Words* copy = take<Words>(ceil_div(bytes, sizeof(Words)));
  // Arguments may take 32,764 bytes, and a launch costs more the larger they are.
  constexpr int kSmall = 128, kLarge = 2040;
  if (bytes > kLarge * Index(sizeof(Words)) && !runtime::is_capturing(stream_)) {
    runtime::copy_to_device(device_, stream_, copy, data, bytes);
    return copy;
  }
  const auto sender = bytes <= kSmall * Index(sizeof(Words)) ? send<kSmall> : send<kLarge>;
  sender(*this, copy, static_cast<const char*>(data), bytes);
  return copy;
}

}  // namespace fastrnn::cuda
