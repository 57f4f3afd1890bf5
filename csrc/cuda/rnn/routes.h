// The ways to take a layer's sweeps through their phases. There is at least one position.
#pragma once

#include <functional>

#include "cuda/rnn/simple_sweep.h"
#include "cuda/rnn/sweep.h"
#include "cuda/runtime/plan.h"

namespace fastrnn::cuda {

// Runs a whole pass of any program, for float or double. `run_steps`, if given, takes the steps
// over.
template <class T>
void run_phases(const CallContext& context, const Blas& blas, std::span<const PlacedSweep> sweeps,
                const std::function<void()>& run_steps);

// The rest is for the steps of a program with a SimpleStep. Buffers serve every layer in turn.

// [positions,states], for the masks that blend states; null if they draw nothing.
std::uint64_t* take_blend_keys(const CallContext& context);

// This also fills the keys.
SimpleSweeps simplify(const CallContext& context, std::span<const PlacedSweep> sweeps,
                      std::uint64_t* keys);

struct PersistentBuffers {
  Words* weights = nullptr;  // [D,slices,packed_vectors]
  Words* mail = nullptr;     // [groups,slots,mailbox_vectors], on the grid route
  bool is_packed = false;
};

// False, with nothing changed, if the device refuses.
bool run_persistent(const Call& call, const Program& program, const Plan& plan,
                    const SimpleSweeps& sweeps, const PersistentBuffers& buffers);

// Each is [D,B,·], for one step's product.
struct StepBuffers {
  void* operand = nullptr;
  float* sums = nullptr;
  int operand_stride = 0, sums_stride = 0;
};

StepBuffers take_step_buffers(const CallContext& context);

void run_single_steps(const CallContext& context, const Blas& blas, const Program& program,
                      const SimpleSweeps& sweeps, const StepBuffers& buffers);

}  // namespace fastrnn::cuda
