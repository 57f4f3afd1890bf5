// Finds a place for each of a sweep's values. Those that this call does not need get none.
#pragma once

#include <map>

#include "cuda/rnn/copies.h"
#include "cuda/rnn/sweep.h"
#include "cuda/rnn/tape.h"

namespace fastrnn::cuda {

// One for each direction. Its memory serves every layer in turn.
template <class T>
class Placer {
 public:
  explicit Placer(const CallContext& context) : context_(context) {}

  // `states` has each state of all the sweeps.
  PlacedSweep place(const Sweep& sweep, std::span<T* const> states) {
    const Program& program = *sweep.program;
    const Timeline& timeline = context_.timeline.device;
    PlacedSweep placed{&sweep};
    place_params(placed);
    std::vector<View>& views = placed.views;
    views.resize(program.values.size());
    const auto put = [&](Id id, void* data, Index stride, DType dtype) {
      const Value& value = program.values[id];
      views[id] = {data, {}, stride, dtype, int(value.units), value.blocks, value.by_position};
    };
    const auto temporary = [&](Id id) {
      if (views[id].data) return;
      const Value& value = program.values[id];
      const Index stride = Layout{}.width(value);
      const Index count =
          checked_product(value.by_position ? timeline.count : timeline.batch, stride);
      const DType dtype = type_of(program, id);
      put(id, scratch(kValue, id, count, dtype).data, stride, dtype);
    };

    for (const Link& link : sweep.links) {
      if (is_home(sweep, link)) put(link.value, link.array.data, link.array.row_stride, stored_);
    }
    for (const Link& link : sweep.links) temporary(link.value);
    for (Id id : sweep.pass->temporaries) temporary(id);
    for (std::size_t i = 0; i < states.size(); ++i) {
      const Index width = program.states[i].width;
      T* own = states[i] + sweep.index * width * timeline.batch;
      put(sweep.pass->states[i].now, own, width, kDTypeOf<T>);
      temporary(sweep.pass->states[i].next);
    }
    for (Id id : program.aliases) {
      const Value& value = program.values[id];
      if (const Dense param = placed.param(value.param)) put(id, param.data, 0, param.dtype);
      const View whole = views[value.whole];
      if (!whole.data) continue;
      const Index skipped = value.first_block * value.units * size_of(whole.dtype);
      put(id, static_cast<char*>(whole.data) + skipped, whole.stride, whole.dtype);
      views[id].by_position = whole.by_position;
    }
    for (const auto* phases : {&sweep.pass->before, &sweep.pass->step}) {
      for (const Phase& phase : *phases) {
        if (phase.is_product() && !program.interpreted)
          views[program.root(phase.slots[kTo])].bias = placed.param(phase.bias);
      }
    }
    return placed;
  }

  // Inputs and outputs can also stay in any array that has their type and order of positions.
  bool is_home(const Sweep& sweep, const Link& link) const {
    if (link.kind == Link::kHome) return true;
    const Timeline& timeline = context_.timeline.device;
    const Sequence& array = link.array;
    const bool in_order =
        array.order != Sequence::kGrid ||
        (!timeline.offsets && array.step_stride == timeline.batch * array.row_stride);
    if (!in_order || link.dropped || array.dtype != stored_) return false;
    if (array.row_stride < 0 || array.row_stride > kMaxStride) return false;
    if (link.value == sweep.pass->input) return suits_products(sweep, link);
    return std::ranges::count(sweep.pass->outputs, link.value);
  }

 private:
  enum Use { kValue, kParam, kGrad };
  static constexpr Index kMaxStride = INT32_MAX / sizeof(T);  // kernels hold its bytes in an int

  bool suits_products(const Sweep& sweep, const Link& link) const {
    const Problem& problem = context_.problem;
    // It is the copy that turns a row with a bad length into NaN.
    if (problem.padding.lengths && !problem.padding.lengths_on_host) return false;
    const bool aligned = Matrix{link.array.data, link.array.row_stride, stored_}.has_aligned_rows();
    return aligned && link.array.row_stride >= sweep.program->input_width() &&
           (link.kind == Link::kRead) != problem.backward &&
           std::ranges::none_of(sweep.links, [&](const Link& other) {
             return other.kind == Link::kHome && other.value == link.value;
           });
  }

  // W_ih·x is a sum, and so is never rounded to a half.
  DType type_of(const Program& program, Id id) const {
    const bool is_sum = program.simple && id == program.simple->slots[kFromInput];
    return program.values[id].by_position && !is_sum ? stored_ : kDTypeOf<T>;
  }

  Dense scratch(Use use, int index, Index count, DType dtype) {
    auto& [data, size] = kept_[{use, index}];
    const Index bytes = checked_product(count, size_of(dtype));
    if (size < bytes) data = context_.call.template take<char>(size = bytes);
    return {data, dtype};
  }

  // cuBLAS and the phases take one type. The other kernels read and write any.
  void place_params(PlacedSweep& placed) {
    const Sweep& sweep = *placed.sweep;
    const Program& program = *sweep.program;
    const auto params = sweep.own(context_.problem.params, program.params.size());
    const auto grads = sweep.own(context_.problem.dparams, program.params.size());
    for (int i = 0; i < int(program.params.size()); ++i) {
      const Index size = program.params[i].size();
      const bool in_products = program.params[i].columns && i != program.table;
      const bool fits = params[i].dtype == stored_ || (program.simple && !in_products);
      placed.params.push_back(fits ? params[i] : scratch(kParam, i, size, stored_));
      if (!fits) copy_dense<T>(context_.call, placed.params[i], params[i], size);
      if (grads.empty()) continue;
      const bool writable =
          !grads[i] || !in_products || grads[i].dtype == stored_ || grads[i].dtype == kDTypeOf<T>;
      placed.grads.push_back(writable ? grads[i] : scratch(kGrad, i, size, kDTypeOf<T>));
    }
  }

  const CallContext& context_;
  const DType stored_ = context_.stored_type();
  std::map<std::pair<Use, int>, std::pair<void*, Index>> kept_;
};

}  // namespace fastrnn::cuda
