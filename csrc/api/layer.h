// The entry for every front end's layers: options and arrays in, a checked problem out. It
// allocates no result and knows no back end. Bad input throws std::invalid_argument or WrongType.
#pragma once

#include <vector>

#include "api/array.h"
#include "core/stack.h"

namespace fastrnn::api {

// The options under the names that users know.
struct Description {
  std::string cell, dtype = "float32", precision = "highest", activation = "tanh";
  std::string program;  // a listing, in the place of a cell, its sizes and its options
  Index input_size = 0, hidden_size = 0, num_layers = 1, proj_size = 0;
  bool bias = true, bidirectional = false, reverse = false, tokens = false, time_major = false;
  bool layer_norm = false, peepholes = false;
  double gate_slope = 0;  // of a hard sigmoid; 0 stands for the smooth one
  double dropout = 0, recurrent_dropout = 0, zoneout = 0;
  bool gate_masks = false;  // calls bring the constants mask_ih and mask_hh
  bool guard_params = true;
  bool mixed_types = false;  // arrays may be float32 or halves, whichever of them dtype is
  bool single_step = false;  // a cell: x and the states are [batch, width], and there is no y

  // Calls visit(name, option) for each, for front ends that hold them by name.
  template <class Visit>
  void for_each_option(const Visit& visit) {
    visit("cell", cell);
    visit("program", program);
    visit("dtype", dtype);
    visit("precision", precision);
    visit("activation", activation);
    visit("input_size", input_size);
    visit("hidden_size", hidden_size);
    visit("num_layers", num_layers);
    visit("proj_size", proj_size);
    visit("bias", bias);
    visit("bidirectional", bidirectional);
    visit("reverse", reverse);
    visit("tokens", tokens);
    visit("time_major", time_major);
    visit("layer_norm", layer_norm);
    visit("peepholes", peepholes);
    visit("gate_slope", gate_slope);
    visit("dropout", dropout);
    visit("recurrent_dropout", recurrent_dropout);
    visit("zoneout", zoneout);
    visit("gate_masks", gate_masks);
    visit("guard_params", guard_params);
    visit("mixed_types", mixed_types);
    visit("single_step", single_step);
  }
};

// A parameter or a constant of one sweep. A constant's shape lacks its batch axis.
struct Declared {
  std::string name, label;
  Shape shape;
};

class Layer {
 public:
  explicit Layer(const Description& description);

  const Stack& stack(bool training) const { return training ? training_ : inference_; }
  bool time_major() const { return time_major_; }
  bool single_step() const { return single_step_; }
  const std::vector<Declared>& params() const { return params_; }
  const std::vector<Declared>& constants() const { return constants_; }
  const std::vector<Named>& states() const { return inference_.first.states; }
  // What errors call state i, or its gradient.
  const char* state_label(std::size_t i, bool backward) const {
    return labels_[backward][i].c_str();
  }

  const Array& of_floats(const Array& array) const;
  Dense checked_param(std::size_t i, const Array& array) const;

 private:
  Stack inference_, training_;
  bool time_major_, mixed_types_, single_step_;
  std::vector<Declared> params_, constants_;
  std::vector<std::string> labels_[2];
};

// What a backward call repeats from its forward call. It needs no mask and no reset.
struct Call {
  Array lengths, mask, reset;
  // Of a packed batch. x and all like it are then [positions, width], and states keep their rows'
  // original order: see Padding.
  Array batch_sizes, order;
  std::vector<Array> constants;
  bool return_sequences = true, return_cells = false;
  bool training = false;  // whether masks are drawn
  bool keep_tape = false;
  bool dense_tape = false;  // its size follows from the shape of x alone, as compilers need
  std::uint64_t seed = 0;
  // One int64 that is added to the seed. On a GPU, each replay of a graph reads it again.
  Array seed_offset;
};

// What a back end's tapes take.
struct TapeRule {
  TapeSize size;
  bool skips_masked;  // as it does the steps past lengths that are on the host
};

// A problem and the lists that it points to. The layer and the arrays must outlive it.
class Checked {
 public:
  Problem problem;
  const std::uint64_t* seed_offset = nullptr;  // one on the host is in the problem's seed

  // Results: y, each state, the cells, the tape. `states` is empty or has them all.
  Checked(const Layer& layer, const Call& call, std::span<const Dense> params, const Array& x,
          std::span<const Array> states, const TapeRule& tape, const Allocate& allocate);

  struct Upstream {
    Shape x_shape;
    Array tape, dy, dcells;
    std::span<const Array> dstates;
    bool input_grad, state_grad;
    std::vector<bool> param_grads;
    bool summands = false;
  };

  // Results: dx, each state's gradient, each parameter's, the summands as [positions, width].
  Checked(const Layer& layer, const Call& call, std::span<const Dense> params,
          const Upstream& upstream, const Allocate& allocate);

  Checked(const Checked&) = delete;

  const Stack& stack() const { return stack_; }
  // The checks that read all of an array. They call nothing of the front end's.
  void check_tokens(const Array& x) const;

 private:
  void read_call(const Array& x, std::span<const Dense> params);
  void read_packing(const Array& x);
  void read_states(std::span<const Array> states, bool with_results, const Allocate& allocate);
  Index taped_positions(const TapeRule& tape) const;
  Shape sequence_shape(Index width) const;
  Shape output_shape(std::size_t i) const;
  Sequence sequence(const Array& array) const;
  Sequence fresh(const Shape& shape, const Allocate& allocate) const;

  const Layer& layer_;
  const Call& call_;
  const Stack& stack_;
  Extent extent_{};
  Index packed_rows_ = 0;
  std::vector<Sequence> sequences_;  // the outputs, then the constants
  std::vector<Dense> states_, dparams_;
  std::vector<Index> packing_;  // batch_sizes, then order
};

// Results: the gradient of each parameter that is wanted, in the type that the layer computes in.
SumProblem sum_problem(const Layer& layer, bool training, std::span<const Array> summands,
                       const std::vector<bool>& wanted, const Allocate& allocate);

}  // namespace fastrnn::api
