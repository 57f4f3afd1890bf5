// The CUDA back end's entry points. Each puts its work on the call's stream and returns. All
// pointers in a problem lead to device memory, except its lists, and what Padding says is on
// the host.
#pragma once

#include <vector>

#include "core/loss.h"
#include "core/stack.h"
#include "cuda/rnn/frozen.h"
#include "cuda/runtime/call.h"
#include "cuda/runtime/vector.h"

namespace fastrnn::cuda {

TapeSize tape_size(const Stack& stack);

// `seed_offset` may be null. It is read on the device and added to the problem's seed, so each
// replay of a graph can draw new masks. `frozen` is null unless the parameters never change.
void run(Call& call, const Stack& stack, const Problem& problem, const std::uint64_t* seed_offset,
         const Frozen* frozen);

// Takes float16 and bfloat16 too, for which the loss is float32.
void loss(Call& call, const LossProblem& problem);

// `candidates`, on the host, must include every live position. Null stands for all positions.
void linear_loss(Call& call, const LinearLossProblem& problem,
                 const std::vector<Position>* candidates);

// One warp's worth of each arithmetic primitive, for comparing a GPU with the emulator.
// `input` is [32,8] and `output` is [32,kProbeResults].
inline constexpr int kProbeResults = 21;
void probe(Call& call, const float* input, float* output);

}  // namespace fastrnn::cuda
