// A stack of recurrent layers, and the calls made on it, as every back end receives them.
// B = batch, T = steps, L = layers, D = directions. A sweep is one direction of one layer.
#pragma once

#include <span>

#include "core/program.h"

namespace fastrnn {

struct Stack {
  DType dtype;  // of results and tapes
  Precision precision;
  int layers;
  bool bidirectional, reverse;
  bool guards_params;  // see core/fingerprint.h; a framework has its own check
  MaskRule dropout;    // between layers
  Program first, upper;
  bool defers_sums = false;  // as a rule its backward pass leaves them to a SumProblem

  const Program& program(int layer) const { return layer ? upper : first; }
  DType compute_type() const { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }
  // By its place among those of all the sweeps.
  const Param& param(std::size_t i) const {
    return program(i / first.params.size() / directions()).params[i % first.params.size()];
  }
  int directions() const { return bidirectional ? 2 : 1; }
  int sweeps() const { return layers * directions(); }
  // Where a sweep's summands start in a row of them all.
  Index summand_column(int sweep) const {
    const int lowest = int(smaller(sweep, directions()));
    return lowest * first.summand_column() + (sweep - lowest) * upper.summand_column();
  }
  Index output_width() const { return directions() * first.states[0].width; }
};

// Which steps count. At most one of lengths, mask and batch_sizes is given.
struct Padding {
  const Index* lengths = nullptr;  // [B]
  Sequence mask, reset;            // [B,T] of bytes
  // Of a packed batch: at each step the first so many rows are live, in the order given.
  const Index* batch_sizes = nullptr;  // [T], always on the host
  const Index* order = nullptr;        // [B]; null is 0, 1, 2, ...
  bool lengths_on_host = true, order_on_host = true;

  FASTRNN_INLINE bool is_live(Index row, Index step) const {
    return lengths ? step < lengths[row] : !mask || *mask.at<std::uint8_t>(row, step);
  }
};

// One pass over a stack. Going backward, each array holds the gradient of what its name says, and
// flows the other way. What is absent counts as zeros, or is not computed.
struct Problem {
  bool backward = false;
  Index batch = 0, steps = 0;
  std::uint64_t seed = 0;
  Padding padding;                      // the tape keeps its mask and reset
  std::span<const Dense> params;        // [L*D,params]
  std::span<const Dense> dparams;       // the same, going backward
  std::span<const Sequence> constants;  // [L*D,constants] of [B,width], with no stride for steps

  Sequence x;                         // [B,T,I], or [B,T] of int64 tokens
  std::span<const Sequence> outputs;  // the top layer's y and any others: [B,T,D*width]
  Dense last;                         // the top layer's final h: [B,D*width]
  // For each state, [L*D,B,width]: where the pass starts from, and where it leaves the result.
  // `end` is empty if a backward pass is not to give the states' gradients.
  std::span<const Dense> start, end;

  // Going backward, [B,T,width]: what the parameters' gradients are sums of. See SumProblem.
  Sequence summands;

  void* tape = nullptr;  // the back end's own format; null for inference
  Index tape_bytes = 0;
};

// The parameters' gradients, from the summands of several backward passes.
struct SumProblem {
  Index rows = 0;  // in each
  std::vector<void*> summands;
  std::vector<void*> dparams;  // null if it is not wanted
};

struct TapeSize {
  Index fixed, per_row, per_position;

  Index bytes(Index batch, Index positions) const {
    return fixed + per_row * batch + checked_product(per_position, positions);
  }
};

}  // namespace fastrnn
