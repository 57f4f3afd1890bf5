// The arrays of one call: their checks, and the shapes of the results.
#include <numeric>
#include <utility>

#include "api/layer.h"

namespace fastrnn::api {

Checked::Checked(const Layer& layer, const Call& call, std::span<const Dense> params,
                 const Array& x, std::span<const Array> states, const TapeRule& tape,
                 const Allocate& allocate)
    : layer_(layer), call_(call), stack_(layer.stack(call.training)) {
  read_call(stack_.first.reads_tokens ? x.of(DType::kInt64) : layer.of_floats(x), params);
  problem.x = sequence(x);
  const auto flags = [&](const Array& array) {
    if (!array) return Sequence{};
    return array.of(DType::kBool)
        .shaped(extent_.shape(), extent_.axes())
        .sequence(extent_.time_major);
  };
  problem.padding.mask = flags(call.mask);
  problem.padding.reset = flags(call.reset);

  if (!layer.single_step()) {
    const Sequence y = fresh(output_shape(0), allocate);
    if (call.return_sequences) sequences_[0] = y;
    if (!call.return_sequences) problem.last = {y.data, y.dtype};
  }
  read_states(states, true, allocate);
  if (call.return_cells) sequences_[1] = fresh(output_shape(1), allocate);
  if (!call.keep_tape) return;
  problem.tape_bytes = tape.size.bytes(extent_.batch, taped_positions(tape));
  problem.tape = allocate({problem.tape_bytes}, DType::kByte);
}

Checked::Checked(const Layer& layer, const Call& call, std::span<const Dense> params,
                 const Upstream& upstream, const Allocate& allocate)
    : layer_(layer), call_(call), stack_(layer.stack(call.training)) {
  problem.backward = true;
  read_call({.name = "x", .shape = upstream.x_shape, .present = true}, params);
  const Array &tape = upstream.tape, &dy = upstream.dy, &dcells = upstream.dcells;
  if (!tape) tape.reject("come from forward", "None");
  problem.tape = tape.of(DType::kByte).shaped({problem.tape_bytes = tape.shape[0]}, "").dense();

  layer.of_floats(dy).shaped(output_shape(0), "the shape of y");
  if (call.return_sequences) sequences_[0] = sequence(dy);
  if (!call.return_sequences) problem.last = {dy.dense(), dy.dtype};
  if (dcells) {
    const Shape shape = output_shape(1);
    sequences_[1] = sequence(layer.of_floats(dcells).shaped(shape, "the shape of the cells"));
  }

  if (upstream.input_grad && !stack_.first.reads_tokens)
    problem.x = fresh(upstream.x_shape, allocate);
  read_states(upstream.dstates, upstream.state_grad, allocate);
  dparams_.resize(params.size());
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (!upstream.param_grads[i]) continue;
    dparams_[i] = {allocate(layer.params()[i].shape, params[i].dtype), params[i].dtype};
  }
  problem.dparams = dparams_;
  if (!upstream.summands) return;
  if (call.batch_sizes || stack_.first.reads_tokens || stack_.first.interpreted) {
    throw std::invalid_argument("tokens, packed batches and listed programs have no summands");
  }
  const Index width = stack_.summand_column(stack_.sweeps());
  const DType dtype = stack_.compute_type();
  problem.summands = {allocate({extent_.batch * extent_.steps, width}, dtype),
                      extent_.steps * width, width, dtype};
}

void Checked::check_tokens(const Array& x) const {
  if (!stack_.first.reads_tokens || !x.on_host || !call_.lengths.on_host || !call_.mask.on_host)
    return;
  const Index count = stack_.first.input_width();
  for (Index row = 0; row < extent_.batch; ++row) {
    for (Index step = 0; step < extent_.steps; ++step) {
      const Index token = *problem.x.at<Index>(row, step);
      if ((token >= 0 && token < count) || !problem.padding.is_live(row, step)) continue;
      x.reject("hold tokens from 0 to " + std::to_string(count - 1),
               std::to_string(token) + extent_.position(row, step));
    }
  }
}

// What both passes take.
void Checked::read_call(const Array& x, std::span<const Dense> params) {
  const Index inputs = stack_.first.input_width();
  const bool tokens = stack_.first.reads_tokens, time_major = layer_.time_major();
  if (call_.lengths && call_.mask) throw std::invalid_argument("give lengths or mask, not both");
  if (layer_.single_step()) {
    if (call_.batch_sizes || call_.return_cells)
      throw std::invalid_argument("a single step has no sequences");
    if (!x || x.shape.rank != 2 || x.shape[1] != inputs)
      x.reject("have shape [batch, " + std::to_string(inputs) + "]", x.shape.text());
    (extent_ = {x.shape[0], 1, false}).check_limits(x);
  } else if (call_.batch_sizes) {
    read_packing(x);
  } else if (tokens ? x.shape.rank == 2 : x.shape.rank == 3 && x.shape[2] == inputs) {
    extent_ = Extent::of(x, time_major);
  } else {
    x.reject(std::string(time_major ? "have shape [steps, batch" : "have shape [batch, steps") +
                 (tokens ? "] of tokens" : ", " + std::to_string(inputs) + "]"),
             x ? x.shape.text() : "None");
  }
  problem.batch = extent_.batch;
  problem.steps = extent_.steps;
  problem.seed = call_.seed;
  if (const Array& offset = call_.seed_offset) {
    seed_offset = static_cast<const std::uint64_t*>(offset.of(DType::kInt64).shaped({}, "").data);
    if (offset.on_host) problem.seed += *std::exchange(seed_offset, nullptr);
  }
  problem.params = params;
  if (call_.lengths) problem.padding.lengths = checked_lengths(call_.lengths, extent_);
  problem.padding.lengths_on_host = call_.lengths.on_host && !call_.dense_tape;

  const std::vector<Declared>& constants = layer_.constants();
  if (call_.constants.size() != constants.size()) {
    throw std::invalid_argument("constants must be " + std::to_string(constants.size()) +
                                " arrays, got " + std::to_string(call_.constants.size()));
  }
  const std::size_t outputs = stack_.first.forward.outputs.size();
  sequences_.resize(outputs + constants.size());
  for (std::size_t i = 0; i < constants.size(); ++i) {
    const Array& constant = layer_.of_floats(call_.constants[i]);
    if (!constant) constant.reject("be an array", "None");
    sequences_[outputs + i] =
        constant.shaped({extent_.batch, constants[i].shape[0]}, "[batch, width]")
            .sequence(false, 1);
  }
  problem.outputs = std::span(sequences_).first(outputs);
  problem.constants = std::span(sequences_).subspan(outputs);
}

void Checked::read_packing(const Array& x) {
  const Array &sizes = call_.batch_sizes.of(DType::kInt64), &order = call_.order.of(DType::kInt64);
  if (call_.lengths || call_.mask || stack_.first.reads_tokens) {
    throw std::invalid_argument("a packed batch takes no lengths, no mask and no tokens");
  }
  if (!sizes.on_host) sizes.reject("be on the host", "an array on a device");
  const Index steps = sizes.shape[0];
  const auto* counts = static_cast<const Index*>(sizes.shaped({steps}, "[steps]").dense());
  // Copies, since they decide which memory is touched.
  packing_.assign(counts, counts + steps);
  const Index batch = steps ? packing_[0] : 0;
  if (steps && (!std::ranges::is_sorted(packing_, std::greater{}) || packing_.back() < 1)) {
    sizes.reject("be positive and never grow", "other numbers");
  }
  extent_ = {batch, steps, layer_.time_major()};
  extent_.check_limits(sizes);
  packed_rows_ = std::reduce(packing_.begin(), packing_.end());
  if (packed_rows_ > INT32_MAX) x.reject("have fewer than 2**31 positions", x.shape.text());
  if (!x) x.reject("be an array", "None");
  x.shaped({packed_rows_, stack_.first.input_width()}, "[the sum of batch_sizes, input_size]");

  const auto* rows = static_cast<const Index*>(order.shaped({batch}, "[batch]").dense());
  if (rows && order.on_host) {
    packing_.insert(packing_.end(), rows, rows + batch);
    rows = packing_.data() + steps;
    std::vector<bool> seen(batch);
    for (const Index row : std::span(rows, batch)) {
      if (row < 0 || row >= batch || seen[row])
        order.reject("name each row once", std::to_string(row));
      seen[row] = true;
    }
  }
  packing_.reserve(1);  // so that even no steps have an address
  problem.padding.batch_sizes = packing_.data();
  problem.padding.order = rows;
  problem.padding.order_on_host = order.on_host;
}

void Checked::read_states(std::span<const Array> states, bool with_results,
                          const Allocate& allocate) {
  const std::size_t count = layer_.states().size();
  if (!states.empty() && states.size() != count) {
    throw WrongType("state must have " + std::to_string(count) + " parts, got " +
                    std::to_string(states.size()));
  }
  states_.resize(2 * count);
  for (std::size_t i = 0; i < count; ++i) {
    const Shape shape = (layer_.single_step() ? Shape{} : Shape{stack_.sweeps()})
                            .with(extent_.batch)
                            .with(layer_.states()[i].width);
    if (!states.empty()) {
      const Array& state = layer_.of_floats(states[i]);
      states_[i] = {state.shaped(shape, "[layers * directions, batch, width]").dense(),
                    state.dtype};
    }
    if (with_results) states_[count + i] = {allocate(shape, stack_.dtype), stack_.dtype};
  }
  problem.start = std::span(states_).first(count);
  if (with_results) problem.end = std::span(states_).last(count);
}

Index Checked::taped_positions(const TapeRule& tape) const {
  const Padding& padding = problem.padding;
  if (padding.batch_sizes) return packed_rows_;
  if (padding.lengths && padding.lengths_on_host) {
    return std::reduce(padding.lengths, padding.lengths + extent_.batch);
  }
  if (!padding.mask || !tape.skips_masked || call_.dense_tape) return extent_.batch * extent_.steps;
  Index live = 0;
  for (Index row = 0; row < extent_.batch; ++row) {
    for (Index step = 0; step < extent_.steps; ++step) live += padding.is_live(row, step);
  }
  return live;
}

Shape Checked::sequence_shape(Index width) const {
  if (layer_.single_step()) return {extent_.batch, width};
  return (call_.batch_sizes ? Shape{packed_rows_} : extent_.shape()).with(width);
}

Shape Checked::output_shape(std::size_t i) const {
  if (i >= stack_.first.forward.outputs.size()) {
    throw std::invalid_argument("return_cells needs an LSTM: other cells have no c");
  }
  if (i == 0 && !call_.return_sequences) return {extent_.batch, stack_.output_width()};
  return sequence_shape(stack_.directions() * stack_.first.output_width(i));
}

Sequence Checked::sequence(const Array& array) const {
  if (layer_.single_step()) return array.sequence(false, 1);
  if (!call_.batch_sizes) return array.sequence(extent_.time_major);
  Sequence packed = array.sequence(false, 1);
  packed.order = Sequence::kPacked;
  return packed;
}

Sequence Checked::fresh(const Shape& shape, const Allocate& allocate) const {
  return sequence(Array::dense_at(allocate(shape, stack_.dtype), shape, stack_.dtype));
}

SumProblem sum_problem(const Layer& layer, bool training, std::span<const Array> summands,
                       const std::vector<bool>& wanted, const Allocate& allocate) {
  const Stack& stack = layer.stack(training);
  const DType dtype = stack.compute_type();
  if (summands.empty() || !summands[0] || summands[0].shape[0] < 1 || stack.first.reads_tokens) {
    throw std::invalid_argument("summands must come from backward passes");
  }
  SumProblem problem{.rows = summands[0].shape[0]};
  for (const Array& part : summands) {
    if (!part) part.reject("be arrays", "None");
    const Shape shape{problem.rows, stack.summand_column(stack.sweeps())};
    problem.summands.push_back(part.of(dtype).shaped(shape, "").dense());
  }
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    problem.dparams.push_back(wanted[i] ? allocate(layer.params()[i].shape, dtype) : nullptr);
  }
  return problem;
}

}  // namespace fastrnn::api
