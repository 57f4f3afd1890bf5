// A layer's options, and the names and shapes that follow from them.
#include "api/layer.h"

#include <cmath>

#include "api/listing.h"
#include "core/options.h"

namespace fastrnn::api {
namespace {

constexpr Index kMaxLayers = 1 << 12;

void require(bool condition, const std::string& rule) {
  if (!condition) throw std::invalid_argument(rule);
}

template <class Number>
Number between(const char* name, Number value, Index low, Index high) {
  require(low <= value && value <= high, std::string(name) + " must lie between " +
                                             std::to_string(low) + " and " + std::to_string(high) +
                                             ", got " + std::to_string(value));
  return value;
}

LayerOptions checked_options(const Description& d) {
  const char* cells[Cells::kSize];
  Cells::for_each([&]<class Cell>(Cell) { cells[Cells::index_of<Cell>()] = Cell::kName; });
  const int cell = choice("cell", d.cell, cells);
  const bool is_lstm = cell == Cells::index_of<Lstm>();
  require(!(d.bidirectional && d.reverse), "choose bidirectional or reverse, not both");
  require(!(d.layer_norm && cell == Cells::index_of<GruResetBefore>()),
          "layer_norm needs reset_after=True: the other form has no W_hh·h over all gates");
  require(is_lstm || !d.peepholes, "peepholes need an LSTM");
  require(!(d.tokens && d.gate_masks), "masks for each gate need numbers, not tokens");
  require(d.gate_slope >= 0 && std::isfinite(d.gate_slope),
          "the slope of gate_activation must be positive, got " + std::to_string(d.gate_slope));
  return {.cell = cell,
          .hidden = between("hidden_size", d.hidden_size, 1, kMaxWidth),
          .projection = between("proj_size", d.proj_size, 0, is_lstm ? d.hidden_size - 1 : 0),
          .bias = d.bias,
          .layer_norm = d.layer_norm,
          .peepholes = d.peepholes,
          .gate_masks = d.gate_masks,
          .activations = {Activation(choice("activation", d.activation, kActivationNames)),
                          d.gate_slope},
          .recurrent_dropout = between("recurrent_dropout", d.recurrent_dropout, 0, 1),
          .zoneout = between("zoneout", d.zoneout, 0, 1)};
}

Program first_program(const Description& d, bool training) {
  if (d.program.empty()) {
    return program_of(checked_options(d), between("input_size", d.input_size, 1, kMaxWidth),
                      d.tokens, training);
  }
  require(d.num_layers == 1 && !d.bidirectional && !d.tokens && !d.single_step,
          "a program takes numbers through one layer, in one direction");
  return read_listing(d.program);
}

Stack stack_of(const Description& d, bool training) {
  constexpr DType kTypes[] = {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16};
  const double dropout = between("dropout", d.dropout, 0, 1);
  Stack stack{kTypes[choice("dtype", d.dtype, {"float32", "float64", "float16", "bfloat16"})],
              Precision(choice("precision", d.precision, kPrecisionNames)),
              int(between("num_layers", d.num_layers, 1, kMaxLayers)),
              d.bidirectional,
              d.reverse,
              d.guard_params,
              MaskRule::dropout(kOutputStream, training ? dropout : 0),
              first_program(d, training)};
  require(stack.precision == Precision::kHighest || stack.dtype != DType::kFloat64,
          "precision must be 'highest' with dtype float64, got '" + d.precision + "'");
  require(!(d.guard_params && (is_half(stack.dtype) || d.mixed_types)),
          "a layer of halves cannot guard its params");
  require(!d.single_step || (stack.sweeps() == 1 && !d.tokens),
          "a single step takes numbers through one layer, in one direction");
  stack.defers_sums = d.single_step;
  if (stack.layers > 1)
    stack.upper = program_of(checked_options(d), stack.output_width(), false, training);
  return stack;
}

}  // namespace

Layer::Layer(const Description& description)
    : inference_(stack_of(description, false)),
      training_(stack_of(description, true)),
      time_major_(description.time_major),
      mixed_types_(description.mixed_types),
      single_step_(description.single_step) {
  for (int sweep = 0; sweep < inference_.sweeps(); ++sweep) {
    const int layer = sweep / inference_.directions();
    const std::string suffix =
        "_l" + std::to_string(layer) + (sweep % inference_.directions() ? "_reverse" : "");
    for (const Param& param : inference_.program(layer).params) {
      params_.push_back({param.name + suffix, "params['" + param.name + suffix + "']",
                         param.columns ? Shape{param.rows, param.columns} : Shape{param.rows}});
    }
    for (const Named& constant : inference_.program(layer).constants) {
      constants_.push_back({constant.name + suffix, constant.name + suffix, {constant.width}});
    }
  }
  for (const Named& state : states()) {
    labels_[0].push_back(states().size() > 1 ? "state's " + state.name : "state");
    labels_[1].push_back("d" + labels_[0].back());
  }
}

const Array& Layer::of_floats(const Array& array) const {
  const DType own = inference_.dtype;
  const bool fits = is_half(array.dtype) || array.dtype == DType::kFloat32;
  return mixed_types_ && fits && own != DType::kFloat64 ? array : array.of(own);
}

Dense Layer::checked_param(std::size_t i, const Array& array) const {
  if (!array) throw std::invalid_argument(params_[i].label + " is missing");
  return {of_floats(array).shaped(params_[i].shape, "").dense(), array.dtype};
}

}  // namespace fastrnn::api
