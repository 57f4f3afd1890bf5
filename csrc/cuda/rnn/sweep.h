// One direction of one layer, with a place on the device for each of its values.
#pragma once

#include <vector>

#include "core/layers.h"
#include "cuda/rnn/timeline.h"
#include "cuda/runtime/blas.h"
#include "cuda/runtime/plan.h"

namespace fastrnn::cuda {

// Its rows are counted by position, or by rank. No data means that this call lacks the value.
struct View {
  void* data = nullptr;
  Dense bias;  // cuBLAS adds none to a product, so whoever reads it does
  Index stride = 0;
  DType dtype = DType::kFloat32;
  int units = 0, blocks = 0;
  bool by_position = false;

  template <class T>
  FASTRNN_INLINE T* row(Index rank, Index position) const {
    return static_cast<T*>(data) + (by_position ? position : rank) * stride;
  }

  // From that position on, if it has positions.
  Matrix matrix(Index first = 0) const {
    return {row<char>(0, first * size_of(dtype)), stride, dtype};
  }
};

struct PlacedSweep {
  const Sweep* sweep;
  std::vector<View> views;
  std::vector<Dense> params, grads;

  const View& view(const Phase& phase, int slot) const { return views[phase.slots[slot]]; }
  Dense param(int index) const { return index == kNone ? Dense{} : params[index]; }
  bool skips(const Phase& phase) const { return phase.only_with && !views[phase.only_with].data; }
};

// What all the sweeps of a call share.
struct CallContext {
  Call& call;
  const Stack& stack;
  const Problem& problem;
  const HostTimeline& timeline;
  const std::uint64_t* seed;
  const std::int32_t* tokens;

  DType stored_type() const { return cuda::stored_type(stack, call.machine()); }
};

}  // namespace fastrnn::cuda
