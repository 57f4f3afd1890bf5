// What lets tests steer and inspect the CPU back end.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <optional>
#include <vector>

#include "bindings/arrays.h"
#include "cpu/rnn/schedule.h"
#include "cpu/runtime/executor.h"
#include "cpu/runtime/isa.h"

namespace fastrnn::bindings {

inline void override_plan(std::optional<std::string> split, std::optional<bool> pack,
                          std::optional<bool> share_packed, std::optional<bool> in_lanes,
                          std::optional<Index> group_rows, std::optional<Index> chunk_rows,
                          std::optional<Index> grain, std::optional<Index> min_lines) {
  for (const auto& size : {group_rows, chunk_rows, grain, min_lines}) {
    if (size && (*size < 1 || *size > INT32_MAX)) throw py::value_error("sizes must be positive");
  }
  cpu::PlanOverride forced{{},         pack,       share_packed, in_lanes,
                           group_rows, chunk_rows, grain,        min_lines};
  if (split) forced.split = cpu::Split(api::choice("split", *split, cpu::kSplitNames));
  cpu::override_plan(forced);
}

// The plan of a call on the current threads, with 1 MiB of L2 for each, and the sizes of its tasks.
// Nothing is computed.
inline py::dict describe_plan(const Stack& stack, const std::vector<std::uint32_t>& lengths,
                              bool training) {
  using namespace py::literals;
  if (stack.first.interpreted) throw py::value_error("only a built-in layer's plan is described");
  const Index batch = lengths.size(), steps = batch ? std::ranges::max(lengths) : 0;
  cpu::Arena arena;
  const std::vector<Index> wide(lengths.begin(), lengths.end());
  const Problem problem{.batch = batch, .steps = steps, .padding = {wide.data()}};
  const cpu::Timeline timeline = cpu::Timeline::of(problem, arena);
  const cpu::Plan plan = cpu::plan_stack(stack, batch, steps, timeline.positions, training,
                                         {cpu::thread_count(), 768 << 10}, cpu::forced_plan());
  const cpu::Schedule schedule(timeline, plan, {}, arena);

  std::vector<Index> shards(plan.shards), step, chunk;
  for (Index shard = 0; shard < plan.shards; ++shard) {
    for (const cpu::Group& group : schedule.groups(shard))
      shards[shard] += group.offsets[group.slots] - group.offsets[0];
  }
  visit_float(stack.compute_type(), [&]<class T>(T) {
    cpu::Team alone;
    const cpu::Executor<T> executor(cpu::current_kernels<T>(), alone, plan);
    const Pass& pass = stack.first.forward;
    const Index rows = schedule.max_group_rows, units = stack.first.units,
                cost = pass.step_weights / units;
    executor.in_lockstep(rows, units, cost, [&](const cpu::Executor<T>& member) {
      member.tile(rows, units, cost,
                  [&](cpu::Area area) { step.push_back(area.rows * area.columns); });
    });
    executor.tile(schedule.max_chunk_rows, pass.before[0].units, pass.before[0].cost,
                  [&](cpu::Area area) { chunk.push_back(area.rows * area.columns); });
  });
  return py::dict("threads"_a = plan.threads, "split"_a = cpu::kSplitNames[int(plan.split)],
                  "share_packed"_a = plan.share_packed, "in_lanes"_a = plan.in_lanes,
                  "shard_positions"_a = shards, "step_areas"_a = step, "chunk_areas"_a = chunk);
}

// The current instruction set's exp (of x <= 0), log (of x >= 1), sigmoid or tanh.
template <class T>
py::array_t<T> evaluate(const std::string& name, const py::array_t<T, py::array::c_style>& x) {
  const auto function = cpu::Function(api::choice("name", name, {"exp", "log", "sigmoid", "tanh"}));
  py::array_t<T> y(x.size());
  cpu::with_team(1, [&](cpu::Team&) {
    cpu::current_kernels<T>().evaluate(function, x.data(), y.mutable_data(), x.size());
  });
  return y;
}

template <class Layer>
void define_probes(py::module_& module) {
  using namespace py::literals;
  module.def("override_plan", override_plan, "split"_a = py::none(), "pack"_a = py::none(),
             "share_packed"_a = py::none(), "in_lanes"_a = py::none(), "group_rows"_a = py::none(),
             "chunk_rows"_a = py::none(), "grain"_a = py::none(), "min_lines"_a = py::none());
  module.def("stop_sharing", cpu::Contention::stop_sharing);
  module.def("describe_plan",
             [](const Layer& layer, const std::vector<std::uint32_t>& lengths, bool training) {
               return describe_plan(layer.stack(), lengths, training);
             });
  module.def("evaluate", evaluate<float>).def("evaluate", evaluate<double>);
}

}  // namespace fastrnn::bindings
