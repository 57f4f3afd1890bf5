#include "cpu/runtime/plan.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "cpu/runtime/costs.h"

namespace fastrnn::cpu {
namespace {

constexpr Index kGrain = 150'000;         // against a hand-over between spinning threads
constexpr double kWakeCost = 900'000;     // against waking a thread and moving data to its cache
constexpr double kStepSyncCost = 60'000;  // a barrier between cores that share no cache
constexpr double kExchangeCost = 40;      // per value that one core writes and another reads
constexpr double kPartialSumCost = 32;    // per weight and shard
// Up to here, each shard packs the weights sooner than it could fetch them from other cores.
constexpr double kPrivatePackBytes = 2 << 20;
// A pipeline idles for a chunk as it fills, and a short chunk makes poor products.
constexpr Index kPipelineChunks = 16, kMinPipelineRows = 24, kMaxPipelineRows = 96;
constexpr Index kMinLaneRows = 16;  // whole vectors of any instruction set
constexpr Index kMinLines = 4;      // the width of a register tile
constexpr double kMaxPartialBytes = 256 << 20;
constexpr double kMaxPipelineBytes = 32 << 20;
constexpr double kMaxLogitBytes = 64 << 20;

PlanOverride overrides;
std::atomic<bool> overridden{false};
std::mutex override_mutex;

int useful_threads(double work, int threads, const PlanOverride& forced) {
  return int(std::clamp<double>(work / forced.grain.value_or(kWakeCost), 1, threads));
}

Index affordable_shards(Index wanted, double partial_bytes) {
  return Index(std::clamp<double>(1 + kMaxPartialBytes / partial_bytes, 1, larger(wanted, 1)));
}

// Whether its steps are only products and stages that treat all rows and units alike.
bool fits_lanes(const Program& program) {
  const auto fits = [](const Param& param) {
    return param.size() <= kMaxLaneWeights && !param.is_read_by_stages;
  };
  return !program.interpreted && !program.reads_tokens && program.masks.empty() &&
         program.constants.empty() && std::ranges::all_of(program.params, fits) &&
         std::ranges::none_of(program.forward.step, &Phase::is_norm);
}

// The rows of a group in lanes: as many as leave few of a shard's over.
Index lane_rows(Index shard_rows) {
  Index rows = 64;
  while (rows > kMinLaneRows && shard_rows % rows > shard_rows / 8) rows /= 2;
  return rows;
}

Plan finish(Plan plan, const PlanOverride& forced) {
  plan.group_rows = forced.group_rows.value_or(plan.group_rows);
  plan.chunk_rows = forced.chunk_rows.value_or(plan.chunk_rows);
  plan.grain = forced.grain.value_or(kGrain);
  plan.min_lines = forced.min_lines.value_or(kMinLines);
  plan.pack = forced.pack.value_or(plan.pack);
  return plan;
}

}  // namespace

PlanOverride forced_plan() {
  if (!overridden) return {};
  const std::lock_guard lock(override_mutex);
  return overrides;
}

void override_plan(const PlanOverride& forced) {
  const std::lock_guard lock(override_mutex);
  overrides = forced;
  overridden = forced != PlanOverride{};
}

Plan plan_stack(const Stack& stack, Index batch, Index steps, Index positions, bool training,
                const Machine& machine, const PlanOverride& forced) {
  const int directions = stack.directions(), threads = machine.threads;
  const Index size = size_of(stack.compute_type());
  const Widths widths(stack, machine);
  const double values = widths.values, depth = widths.depth;
  const double mean_input =
      (widths.first_input + (stack.layers - 1) * widths.upper_input) / stack.layers;
  const double weights = values * (mean_input + depth);
  const double weight_bytes = weights * size;
  // What a shard may need a copy of. Beyond two, copies of a first layer that is far above the mean
  // add up, above all those of a table of tokens.
  const double widest_input =
      larger(stack.first.input_width(), stack.layers > 1 ? stack.output_width() : 0);
  const double copy_bytes = threads > 2 ? values * (widest_input + depth) * size : weight_bytes;
  const double rows = double(positions) / larger(steps, 1);

  // One direction of one layer on one thread, or its share among `team`.
  const double passes = training ? 2 : 1;
  const bool sums = training && !stack.defers_sums;
  const auto step_cost = [&](double rows, double slices) {
    const double exchanged = rows * (depth + (training ? values : 0));
    return passes * widths.step_cost(rows, 1 / slices, machine) +
           (slices > 1 ? passes * kStepSyncCost + kExchangeCost * exchanged : 0);
  };
  const auto sweep_cost = [&](double rows, double slices, double team) {
    const double hoisted =
        widths.hoisted_cost(passes * mean_input + (sums ? mean_input + depth : 0));
    const double exchanged = team > 1 ? mean_input + (slices > 1 ? 0 : 2 * passes * values) : 0;
    return steps * (step_cost(rows, slices) +
                    rows * (passes * kPositionCost + hoisted / team + kExchangeCost * exchanged));
  };

  Plan plan{};
  plan.threads = useful_threads(stack.sweeps() * sweep_cost(rows, 1, 1), threads, forced);
  plan.shards = std::clamp<Index>(plan.threads / directions, 1, larger(batch, 1));
  if (training) plan.shards = affordable_shards(plan.shards, directions * copy_bytes);

  const double by_rows =
      sweep_cost(rows / plan.shards, 1, 1) * ceil_div(directions * plan.shards, plan.threads) +
      (sums ? kPartialSumCost * weights * directions * (plan.shards - 1) : 0);
  const double slices =
      std::clamp<double>(std::max(rows, kRowsFromCache) * values * depth / kGrain, 1, plan.threads);
  const double by_units = directions * sweep_cost(rows, Index(slices), plan.threads);
  plan.split = by_units < by_rows ? Split::kUnits : Split::kRows;

  // A pipeline holds the packed weights of all the layers at once.
  const Index pipeline_rows =
      std::clamp(positions / kPipelineChunks, kMinPipelineRows, kMaxPipelineRows);
  const Index chunks = smaller(positions / pipeline_rows, steps);
  if (plan.threads > 1 && directions == 1 && chunks > 2 && batch <= kMinPipelineRows &&
      stack.layers * copy_bytes <= kMaxPipelineBytes) {
    Machine team = machine;
    team.threads = plan.threads;
    double cost = Pipeline(stack, rows, false, team).cost(steps, chunks);
    if (training) cost += Pipeline(stack, rows, true, team).cost(steps, chunks);
    if (cost < stack.layers * std::min(by_rows, by_units)) plan.split = Split::kPipeline;
  }
  plan.split = forced.split.value_or(plan.split);
  if (plan.split == Split::kPipeline && directions > 1) plan.split = Split::kRows;
  if (plan.split != Split::kRows) plan.shards = 1;
  if (plan.split == Split::kRows) plan.threads = smaller(plan.threads, directions * plan.shards);

  // While the weights fit in the cache, a chunk should too. Larger weights, and their gradients,
  // pass through memory once per chunk, which only a long chunk repays.
  const Index team = plan.split == Split::kUnits ? plan.threads : 1;
  if (weight_bytes <= machine.cached_bytes) {
    const Index fitting = Index((96 << 10) / (values * size));
    plan.chunk_rows = std::clamp<Index>(fitting, 96, 256) * team;
    plan.group_rows = 96 * team;
  } else {
    plan.chunk_rows = 512;
    plan.group_rows = larger(256, 16 * team);
  }
  if (plan.split == Split::kPipeline) plan.chunk_rows = pipeline_rows;
  const bool several_chunks = positions > plan.shards * smaller(plan.chunk_rows, 384);
  plan.pack = steps > 2 ? positions > 4 : several_chunks;
  plan.pack_input = forced.pack.value_or(several_chunks);
  plan.share_packed =
      plan.shards > 1 && forced.share_packed.value_or(copy_bytes > kPrivatePackBytes);
  plan = finish(plan, forced);

  // Transposing costs more than it saves unless a quarter of the lanes would be idle.
  const Index units = stack.first.units;
  const bool wastes_lanes = 4 * units <= 3 * round_up(units, machine.lanes) &&
                            batch >= plan.shards * kMinLaneRows && positions == batch * steps;
  plan.in_lanes = forced.in_lanes.value_or(wastes_lanes) && plan.split == Split::kRows &&
                  stack.dtype == DType::kFloat32 && fits_lanes(stack.first) &&
                  fits_lanes(stack.program(stack.layers - 1));
  if (plan.in_lanes) plan.group_rows = lane_rows(batch / plan.shards);
  return plan;
}

std::vector<int> plan_pipeline(const Stack& stack, Index batch, bool backward,
                               const Machine& machine) {
  return Pipeline(stack, double(batch), backward, machine).cuts;
}

Plan plan_sums(const Stack& stack, Index positions, const Machine& machine,
               const PlanOverride& forced) {
  const double bytes =
      2.0 * stack.sweeps() * stack.first.forward.step_weights * size_of(stack.compute_type());
  Plan plan{};
  plan.threads = useful_threads(product_cost(positions, bytes, machine), machine.threads, forced);
  plan.chunk_rows = 256;
  return finish(plan, forced);
}

Plan plan_work(double multiply_adds, int threads, const PlanOverride& forced) {
  return finish({.threads = useful_threads(multiply_adds, threads, forced)}, forced);
}

Plan plan_loss(Index positions, Index classes, int threads, const PlanOverride& forced) {
  return plan_work(kPointwiseCost * positions * (classes + 48), threads, forced);
}

Plan plan_linear_loss(Index positions, Index classes, Index width, DType dtype,
                      const Machine& machine, const PlanOverride& forced) {
  const double weight_bytes = double(classes) * width * size_of(dtype);
  const bool cached = weight_bytes <= machine.cached_bytes;
  Plan plan{};
  plan.threads =
      useful_threads((width + kPointwiseCost) * positions * classes, machine.threads, forced);
  plan.split = forced.split.value_or(cached ? Split::kRows : Split::kUnits);
  plan.shards = plan.split == Split::kUnits
                    ? 1
                    : affordable_shards(smaller(plan.threads, positions), weight_bytes);
  const double logit_bytes = kMaxLogitBytes / ceil_div(plan.shards, 2);  // in each shard
  plan.chunk_rows =
      Index(std::clamp<double>(logit_bytes / (classes * size_of(dtype)), 16, cached ? 96 : 768));
  // A packed copy of large weights would cost more memory than the logits that it saves.
  plan.pack = cached && positions > 16;
  return finish(plan, forced);
}

}  // namespace fastrnn::cpu
