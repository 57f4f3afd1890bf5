// What XLA's custom call can run: each pass reads its operands in order, and hands them to api/.
#include <map>
#include <optional>
#include <sstream>

#include "api/layer.h"
#include "api/loss.h"
#include "bindings/xla.h"
#include "cpu/backend.h"
#include "cpu/runtime/memory.h"

namespace fastrnn::xla {
namespace {

using api::Array;

// The text of a call, read.
struct Options {
  enum Pass { kForward, kBackward, kLoss, kLinearLoss } pass;
  std::string given;
  std::string wanted;  // a 1 or a 0 for each gradient that is optional
  bool fails_with_nan = false;
  std::optional<api::Layer> layer;
  api::Call call{.dense_tape = true};
  Index outer = 0, inner = 0;  // the first two sizes of x, which a backward pass does not get
  api::LossArguments loss;

  explicit Options(std::string_view text) {
    std::map<std::string, std::string> words;
    std::istringstream stream{std::string(text)};
    for (std::string name; std::getline(stream >> std::ws, name, '=');) stream >> words[name];
    const auto read = [&](const char* name, auto& option) {
      const auto word = words.extract(name);
      if (!word) return;
      std::istringstream value(word.mapped());
      value.imbue(std::locale::classic());
      if (!(value >> option)) throw std::invalid_argument(word.key() + " cannot be read");
    };

    std::string name;
    read("pass", name), read("given", given), read("wanted", wanted);
    read("fails_with_nan", fails_with_nan);
    pass = Pass(api::choice("pass", name, {"forward", "backward", "loss", "linear_loss"}));
    if (pass >= kLoss) {
      read("ignore_index", loss.ignore_index), read("label_smoothing", loss.label_smoothing);
      read("time_major", loss.time_major), read("reduction", loss.reduction);
      read("precision", loss.precision);
    } else {
      api::Description description;
      description.for_each_option(read);
      layer.emplace(description);
      read("return_sequences", call.return_sequences), read("return_cells", call.return_cells);
      read("keep_tape", call.keep_tape), read("outer", outer), read("inner", inner);
    }
    if (!words.empty()) throw std::invalid_argument("unknown option " + words.begin()->first);
  }

  bool wants(std::size_t i) const { return i < wanted.size() && wanted[i] == '1'; }
};

// Describing a layer takes longer than a small call, so each thread remembers some.
const Options& options_of(std::string_view text) {
  constexpr std::size_t kMostKept = 256;
  thread_local std::map<std::string, Options, std::less<>> kept;
  if (const auto found = kept.find(text); found != kept.end()) return found->second;
  if (kept.size() == kMostKept) kept.clear();
  return kept.emplace(text, text).first->second;
}

class Operands {
 public:
  const bool have_data;

  Operands(std::string_view given, std::span<const Buffer* const> buffers, bool have_data)
      : have_data(have_data), given_(given), buffers_(buffers) {}

  Array next(const char* name) {
    if (slot_ == given_.size()) throw std::invalid_argument("too few operands");
    if (given_[slot_++] == '0') return {name};
    if (taken_ == buffers_.size()) throw std::invalid_argument("too few operands");
    const Buffer& buffer = *buffers_[taken_++];
    if (buffer.rank > api::Shape::kMaxRank) {
      Array{name}.reject("have at most 3 axes", std::to_string(buffer.rank));
    }
    Array array = Array::dense_at(or_somewhere(buffer.data),
                                  api::Shape::of({buffer.sizes, std::size_t(buffer.rank)}),
                                  known_type(buffer.type, &KnownType::type).dtype);
    array.name = name;
    array.on_host = have_data;  // the checks read only what is there
    if (buffer.type == kInt32) widen<std::int32_t, Index>(array);
    return array;
  }

  Array next_factors(const char* name) {
    Array array = next(name);
    if (array.dtype != DType::kFloat32) return array;
    widen<float, double>(array);
    array.dtype = DType::kFloat64;
    return array;
  }

 private:
  // JAX has no 64-bit types by default. These arrays have at most one number for each position.
  template <class From, class To>
  void widen(Array& array) {
    if (!have_data) return;
    const Index count = array.shape.rank ? array.shape[0] * array.strides[0] : 1;
    To* wide = arena_.array<To>(larger(count, 1));
    std::copy_n(static_cast<const From*>(array.data), count, wide);
    array.data = wide;
  }

  std::string_view given_;
  std::span<const Buffer* const> buffers_;
  std::size_t slot_ = 0, taken_ = 0;
  cpu::Arena arena_;
};

// What both of a layer's passes start with: lengths, the seed, constants, parameters, states.
struct LayerOperands {
  api::Call call;
  std::vector<Dense> params;
  std::vector<Array> states;

  LayerOperands(const Options& options, Operands& operands) : call(options.call) {
    const api::Layer& layer = *options.layer;
    call.lengths = operands.next("lengths");
    const Array seed = operands.next("seed");  // its low half, then its high one
    call.training = bool(seed.of(DType::kInt64).shaped({2}, ""));
    if (seed && operands.have_data) {
      const auto* halves = static_cast<const std::uint64_t*>(seed.data);
      call.seed = std::uint32_t(halves[0]) | halves[1] << 32;
    }
    for (const api::Declared& constant : layer.constants()) {
      call.constants.push_back(operands.next(constant.label.c_str()));
    }
    params.reserve(layer.params().size());
    for (const api::Declared& param : layer.params()) {
      params.push_back(layer.checked_param(params.size(), operands.next(param.label.c_str())));
    }
    for (std::size_t i = 0; i < layer.states().size(); ++i) {
      states.push_back(operands.next(layer.state_label(i, options.pass == Options::kBackward)));
    }
  }
};

void forward(const Options& options, Operands& operands, const api::Allocate& allocate) {
  auto [call, params, states] = LayerOperands(options, operands);
  const Array x = operands.next("x");
  call.mask = operands.next("mask");
  call.reset = operands.next("reset");
  const Stack& stack = options.layer->stack(call.training);
  const api::TapeRule tape{call.keep_tape ? cpu::tape_size(stack) : TapeSize{}};
  const api::Checked checked(*options.layer, call, params, x, states, tape, allocate);
  if (!operands.have_data) return;
  checked.check_tokens(x);
  cpu::run(stack, checked.problem, nullptr);
}

// `wanted` is for x, for all the states, and then for each parameter.
void backward(const Options& options, Operands& operands, const api::Allocate& allocate) {
  const auto [call, params, dstates] = LayerOperands(options, operands);
  const Program& first = options.layer->stack(call.training).first;
  const api::Shape grid{options.outer, options.inner};
  api::Checked::Upstream upstream{first.reads_tokens ? grid : grid.with(first.input_width()),
                                  operands.next("tape"),
                                  operands.next("dy"),
                                  operands.next("dy's cells"),
                                  dstates,
                                  options.wants(0),
                                  options.wants(1)};
  for (std::size_t i = 0; i < params.size(); ++i) {
    upstream.param_grads.push_back(options.wants(2 + i));
  }
  const api::Checked checked(*options.layer, call, params, upstream, allocate);
  if (operands.have_data) cpu::run(checked.stack(), checked.problem, nullptr);
}

// `wanted` is for the logits, or for x, the weight and the bias.
void loss(const Options& options, Operands& operands, const api::Allocate& allocate) {
  api::LossArguments arguments = options.loss;
  arguments.targets = operands.next("targets");
  arguments.weights = operands.next_factors("weights");
  arguments.lengths = operands.next("lengths");
  arguments.dloss = operands.next_factors("dloss");
  const auto run = [&](const auto& problem, auto kernel) {
    if (!operands.have_data) return;
    api::check_values(problem.criterion, arguments);
    kernel(problem);
  };
  if (options.pass == Options::kLoss) {
    const Array logits = operands.next("logits");
    return run(api::loss_problem(logits, arguments, options.wants(0), {}, allocate),
               [](const LossProblem& problem) { cpu::loss(problem, 1, 1); });
  }
  const Array x = operands.next("x"), weight = operands.next("weight");
  const api::WantedGrads wanted{options.wants(0), options.wants(1), options.wants(2)};
  run(api::linear_loss_problem(x, weight, operands.next("bias"), arguments, wanted, allocate),
      cpu::linear_loss);
}

}  // namespace

bool fails_with_nan(std::string_view text) { return options_of(text).fails_with_nan; }

void run_pass(std::string_view text, std::span<const Buffer* const> buffers,
              const api::Allocate& allocate, bool computes) {
  const Options& options = options_of(text);
  Operands operands(options.given, buffers, computes);
  if (options.pass == Options::kForward) return forward(options, operands, allocate);
  if (options.pass == Options::kBackward) return backward(options, operands, allocate);
  loss(options, operands, allocate);
}

}  // namespace fastrnn::xla
