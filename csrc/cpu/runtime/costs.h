// What a stack's work costs, in float32 multiply-adds. A core does about 100,000 a microsecond.
#pragma once

#include <algorithm>
#include <numeric>

#include "cpu/runtime/plan.h"

namespace fastrnn::cpu {

inline constexpr double kPointwiseCost = 24;   // per gate value
inline constexpr double kPositionCost = 500;   // moving a position's rows in and out
inline constexpr double kStepCost = 6000;      // the latency of even the narrowest step
inline constexpr double kRoundCost = 300'000;  // of a pipeline
// A product waits for its weights, at least a little, unless it has this many rows.
inline constexpr double kRowsFromCache = 3, kRowsFromNearby = 4, kRowsFromMemory = 20;
inline constexpr double kNearbyBytes = 2 << 20;

// The time for `rows` rows through that many bytes of weights.
inline double product_cost(double rows, double bytes, const Machine& machine) {
  const double least = bytes <= machine.cached_bytes ? kRowsFromCache
                       : bytes <= kNearbyBytes       ? kRowsFromNearby
                                                     : kRowsFromMemory;
  return bytes / 4 * std::max(rows, least);
}

// The sizes of a stack's layers.
struct Widths {
  double values = 0;  // the columns of the products outside the steps
  double depth;       // the mean depth of those inside
  double first_input, upper_input;
  double weight_size;  // once packed

  Widths(const Stack& stack, const Machine& machine)
      : upper_input(stack.output_width()),
        weight_size(double(size_of(stack.compute_type())) / machine.per_element) {
    const Program& first = stack.first;
    double columns = 0, weights = 0;
    for (const Phase& phase : first.forward.before) {
      if (!phase.is_product()) continue;
      const Value& to = first.values[phase.slots[kTo]];
      values += to.blocks * round_up(to.units, 16), columns += to.width();
      weights += double(to.width()) * first.values[phase.slots[kFrom]].width();
    }
    if (columns < first.units) values = round_up(first.units, 16), columns = first.units;
    first_input = first.reads_tokens ? 1 : weights / columns;
    depth = first.forward.step_weights / columns;
  }

  double hoisted_cost(double inputs) const { return values * inputs * weight_size / 4; }

  // A share of one step, in one pass.
  double step_cost(double rows, double share, const Machine& machine) const {
    return product_cost(rows, share * values * depth * weight_size, machine) +
           share * rows * values * kPointwiseCost + kStepCost;
  }
};

// A pass's parts, cut into runs of about equal cost.
struct Pipeline {
  std::vector<int> cuts{0};
  double slowest = 0;  // a task's cost for one step

  Pipeline(const Stack& stack, double rows, bool backward, const Machine& machine) {
    const Widths widths(stack, machine);
    std::vector<double> costs;
    for (int i = 0; i < stack.layers; ++i) {
      const bool first = i == (backward ? stack.layers - 1 : 0);
      const double inputs = first ? widths.first_input : widths.upper_input;
      costs.push_back(rows * (kPositionCost + (backward ? 0 : widths.hoisted_cost(inputs))));
      costs.push_back(widths.step_cost(rows, 1, machine));
      costs.push_back(backward ? rows * widths.hoisted_cost(2 * inputs + widths.depth) : 0);
    }
    // The least bound within which so many tasks can take all the parts.
    double low = std::ranges::max(costs), high = std::reduce(costs.begin(), costs.end());
    while (high > 1.01 * low) {
      const double middle = (low + high) / 2;
      (cut(costs, middle) <= machine.threads ? high : low) = middle;
    }
    cut(costs, slowest = high);
  }

  // Returns the number of tasks.
  int cut(const std::vector<double>& costs, double bound) {
    cuts = {0};
    double load = 0;
    for (int i = 0; i < int(costs.size()); load += costs[i++]) {
      if (load + costs[i] > 1.001 * bound) cuts.push_back(i), load = 0;
    }
    cuts.push_back(int(costs.size()));
    return int(cuts.size()) - 1;
  }

  double cost(Index steps, Index chunks) const {
    return double(chunks + cuts.size() - 2) * (slowest * steps / chunks + kRoundCost);
  }
};

}  // namespace fastrnn::cpu
