// A frozen layer's W_hh, packed for the persistent kernels. The packing depends on the plan, and so
// on the batch: each call leaves its own for the next.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "cuda/runtime/call.h"
#include "cuda/runtime/plan.h"

namespace fastrnn::cuda {

struct PackedWeights {
  // Only its own stream is sure to have written them, and a default stream may be each thread's
  // own.
  struct Key {
    void* stream;
    std::thread::id thread;
    Arithmetic arithmetic;
    int slices, units;

    Key(const Call& call, const Plan& plan)
        : stream(call.stream()),
          thread(std::this_thread::get_id()),
          arithmetic(plan.arithmetic),
          slices(plan.slices),
          units(plan.units) {}
    bool operator==(const Key&) const = default;
  };

  Key key;
  std::shared_ptr<Words> vectors;  // of each layer in turn
};

class Frozen {
 public:
  // Null unless the last call's suit this one.
  std::shared_ptr<Words> find(const PackedWeights::Key& key) const {
    const std::lock_guard lock(mutex_);
    return last_ && last_->key == key ? last_->vectors : nullptr;
  }

  void keep(std::optional<PackedWeights> packed) const {
    const std::lock_guard lock(mutex_);
    last_.swap(packed);  // the old ones are freed without the lock
  }

 private:
  mutable std::mutex mutex_;
  mutable std::optional<PackedWeights> last_;
};

}  // namespace fastrnn::cuda
