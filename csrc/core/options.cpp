// From a layer's options to its program.
#include "core/options.h"

#include "core/builder.h"

namespace fastrnn {
namespace {

// One of a step's two sums of products: that of x, or that of h.
struct Side {
  When when;
  Variable source;
  Variable result;  // as the cell reads it
  int weight, bias = kNone, gain = kNone;
  Id masks = 0;
};

template <class Cell>
class Describer : Builder {
  static constexpr bool kIsLstm = std::is_same_v<Cell, Lstm>;
  static constexpr When kStep = When::kEachStep;

 public:
  Describer(const LayerOptions& options, bool training) : options_(options), training_(training) {}

  Program describe(Index inputs, bool tokens) && {
    program.reads_tokens = tokens;
    program.activations = options_.activations;
    program.general = options_.peepholes || options_.activations != Activations{};
    declare(inputs);

    multiply(x_, 0, Cell::kBlocks);
    // What zoneout keeps of a gradient is added last in the backward step, so it comes first here.
    for (int i = 0; i < Cell::kStates; ++i) prepare_ending(i);
    if (training_ && options_.recurrent_dropout > 0) {
      const MaskRule rule = MaskRule::dropout(kRecurrentStream, options_.recurrent_dropout);
      simple_.factors = drawn(mask(rule), width_);
      h_.source = scaled(kStep, h_.source, simple_.factors);
      simple_.operand = h_.source.value;
    }
    bind_slots();
    step();
    if (options_.projection) project();
    for (int i = 0; i < Cell::kStates; ++i) end(i);

    const bool extras = options_.projection || options_.layer_norm || options_.gate_masks;
    if (Cell::kHasOneProduct && !extras) program.simple = simple_;
    return std::move(*this).finish();
  }

 private:
  // The parameters are in PyTorch's order.
  void declare(Index inputs) {
    const Index rows = Cell::kBlocks * hidden_;
    for (int i = 0; i < Cell::kStates; ++i) {
      states_[i] = state({Cell::kStateNames[i]}, i == 0 ? width_ : hidden_);
    }
    x_ = {When::kHoisted, input(inputs), variable(hidden_, Cell::kBlocks),
          param("weight_ih", rows, inputs)};
    h_ = {kStep, states_[0].now, variable(hidden_, Cell::kBlocks),
          param("weight_hh", rows, width_)};
    if (!Cell::kSplitsGrads) h_.result.grad = x_.result.grad;
    if (options_.bias) x_.bias = param("bias_ih", rows), h_.bias = param("bias_hh", rows);
    if (options_.projection) projection_ = param("weight_hr", width_, hidden_);
    if (options_.layer_norm) {
      x_.gain = param("ln_weight_ih", rows), h_.gain = param("ln_weight_hh", rows);
      if (kIsLstm) c_gain_ = param("ln_weight_c", hidden_), c_bias_ = param("ln_bias_c", hidden_);
    }
    if (options_.peepholes) {
      vector_ = per_unit(param("weight_ch", Cell::kVectorBlocks * hidden_), hidden_);
    }
    if (options_.gate_masks) {
      x_.masks = constant("mask_ih", inputs, Cell::kBlocks);
      h_.masks = constant("mask_hh", width_, Cell::kBlocks);
    }
    simple_.cell = Cells::index_of<Cell>(), simple_.weight = h_.weight, simple_.bias = h_.bias;
  }

  Variable operand(const Side& side, int block) {
    return side.masks ? scaled(side.when, side.source, part(side.masks, block, 1)) : side.source;
  }

  // Blocks [first, end) of a side's result. A norm takes the product's place, and adds the bias.
  void multiply(const Side& side, int first, int end) {
    const bool normed = side.gain != kNone;
    Variable raw = side.result;
    if (normed) raw.grad = value(hidden_, Cell::kBlocks);
    const int together = side.masks ? 1 : end - first;
    for (int block = first; block < end; block += together) {
      const Variable from = operand(side, block);
      product(side.when, from, part(raw, block, together), side.weight, normed ? kNone : side.bias,
              block * hidden_);
    }
    if (normed) norm(side.when, raw, side.result, side.gain, side.bias);
  }

  // Decides where the cell, or the projection, leaves state i.
  void prepare_ending(int i) {
    const State& state = states_[i];
    const Index width = program.states[i].width;
    fresh_[i] = options_.zoneout > 0 ? variable(width) : state.next;
    if (options_.zoneout > 0) {
      kept_grads_[i] = value(width);
      backward(kStep, stage<Add>({{kFrom, kept_grads_[i]}}, {{kTo, state.now.grad}}));
    } else if (i == 0 && options_.projection) {
      fresh_[i].grad = value(width);  // the sum for W_hr needs it at every position
    }
  }

  void end(int i) {
    const auto [now, next, output] = states_[i];
    const Variable fresh = fresh_[i];
    if (options_.zoneout > 0) {
      const int blend = mask(MaskRule::zoneout(kFirstStateStream + i, options_.zoneout, training_));
      if (i == 0) simple_.first_blend_mask = blend;
      forward(kStep, stage<Blend>({{kFrom, fresh.value}, {kState, now.value}},
                                  {{kNext, next.value}, {kOutput, output.value}}))
          .mask = blend;
      backward(kStep, stage<BlendGrad>({{grad(kNext), next.grad}, {grad(kOutput), output.grad}},
                                       {{kTo, fresh.grad}, {grad(kState), kept_grads_[i]}}))
          .mask = blend;
    } else if (i > 0 || options_.projection) {  // otherwise the cell sees to the output
      forward(kStep, stage<Add>({{kFrom, next.value}}, {{kTo, output.value}})).only_with =
          output.value;
      backward(kStep, stage<Add>({{kFrom, next.grad}, {kAddend, output.grad}}, {{kTo, fresh.grad}}))
          .only_with = fresh.grad == next.grad ? output.grad : 0;
    }
  }

  void project() {
    const Variable h = states_[0].now;
    product(kStep, unprojected_, fresh_[0], projection_, kNone);
    forward(kStep, stage<Add>({{kFrom, h.value}}, {{kTo, h.saved}})).only_with = h.saved;
  }

  // What the cell's stages read and write.
  void bind_slots() {
    gates_ = value(hidden_, Cell::kGateBlocks);
    if (options_.projection) unprojected_ = variable(hidden_);
    const Variable y = options_.projection || options_.zoneout > 0 ? Variable{} : states_[0].output;
    reads_ = {
        {kFromInput, x_.result.value}, {kFromState, h_.result.value}, {kVector, vector_.value}};
    writes_ = {{kGates, gates_}, {kOutput, y.value}};
    grad_reads_ = {{kGates, gates_}, {grad(kOutput), y.grad}, {kVector, vector_.value}};
    grad_writes_ = {{grad(kFromInput), x_.result.grad},
                    {grad(kFromState), h_.result.grad},
                    {grad(kVector), vector_.grad}};
    for (int i = 0; i < Cell::kStates; ++i) {
      const bool projected = i == 0 && options_.projection;
      const Variable now = projected ? Variable{} : states_[i].now;
      const Variable next = projected ? unprojected_ : fresh_[i];
      // An LSTM's h reaches the next step only through the product.
      const Variable direct = kIsLstm && i == 0 ? Variable{} : now;
      reads_.push_back({kState + i, now.value});
      writes_.insert(writes_.end(), {{kNext + i, next.value}, {kSaved + i, now.saved}});
      grad_reads_.insert(grad_reads_.end(),
                         {{grad(kNext + i), next.grad}, {kSaved + i, direct.saved}});
      grad_writes_.push_back({grad(kState + i), direct.grad});
    }
    for (const Bindings* all : {&reads_, &writes_, &grad_reads_, &grad_writes_}) {
      for (const auto& [slot, id] : *all) simple_.slots[slot] = id ? id : simple_.slots[slot];
    }
  }

  void step() {
    if constexpr (std::is_same_v<Cell, GruResetBefore>) {
      reset_then_multiply();
    } else {
      multiply(h_, 0, Cell::kBlocks);
    }
    // The list of backward stages is in the order in which they run.
    std::vector<Phase> grads;
    Cell::Backward::for_each(
        [&]<class Stage>(Stage) { grads.push_back(stage<Stage>(grad_reads_, grad_writes_)); });
    if (kIsLstm && options_.layer_norm) return normed_lstm(grads[0]);
    Cell::Forward::for_each(
        [&]<class Stage>(Stage) { forward(kStep, stage<Stage>(reads_, writes_)); });
    for (; !grads.empty(); grads.pop_back()) backward(kStep, grads.back());
  }

  void normed_lstm(Phase step_grad) {
    const Variable c{fresh_[Lstm::kC].value, value(hidden_)}, normed = variable(hidden_);
    step_grad.slots[kInner] = normed.value;
    step_grad.slots[grad(kInner)] = c.grad;
    forward(kStep, stage<Lstm::Update>(reads_, writes_));
    backward(kStep, step_grad);
    norm(kStep, c, normed, c_gain_, c_bias_);
    forward(kStep, stage<Lstm::Emit>(reads_, writes_)).slots[kInner] = normed.value;
    backward(kStep, stage<Lstm::InnerGrad>(grad_reads_, {{kTo, normed.grad}})).slots[kInner] =
        normed.value;
  }

  void reset_then_multiply() {
    using Gru = GruResetBefore;
    multiply(h_, 0, Gru::kN);
    const Variable h = operand(h_, Gru::kN), reset = variable(hidden_);
    forward(kStep, stage<Gru::Reset>(reads_, {{kTo, reset.value}, {kGates, gates_}})).slots[kFrom] =
        h.value;
    backward(kStep,
             stage<Gru::ResetGrad>({{kGates, gates_}, {kFrom, reset.grad}, {kOther, h.saved}},
                                   {{kTo, h.grad}, {grad(kFromInput), x_.result.grad}}));
    product(kStep, reset, part(h_.result, Gru::kN, 1), h_.weight, h_.bias, Gru::kN * hidden_);
  }

  const LayerOptions& options_;
  const bool training_;
  const Index hidden_ = options_.hidden,
              width_ = options_.projection ? options_.projection : hidden_;

  Side x_, h_;
  State states_[kMaxCellStates];
  Variable fresh_[kMaxCellStates];  // each state's new value, before zoneout
  Id kept_grads_[kMaxCellStates];   // what zoneout passes straight to the step before
  Variable unprojected_, vector_;
  Id gates_ = 0;
  int projection_ = kNone, c_gain_ = kNone, c_bias_ = kNone;
  Bindings reads_, writes_, grad_reads_, grad_writes_;
  SimpleStep simple_{};
};

}  // namespace

Program program_of(const LayerOptions& options, Index input, bool tokens, bool training) {
  Program program;
  Cells::visit(options.cell, [&]<class Cell>(Cell) {
    program = Describer<Cell>(options, training).describe(input, tokens);
  });
  return program;
}

}  // namespace fastrnn
