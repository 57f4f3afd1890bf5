// How a call is cut into tasks: a pure function of the problem and the machine.
#pragma once

#include <optional>
#include <vector>

#include "core/loss.h"
#include "core/stack.h"

namespace fastrnn::cpu {

enum class Split {
  kRows,     // each task runs whole sequences for its own shard of the batch, and waits for nobody
  kUnits,    // all threads share each step and each large product
  kPipeline  // each task runs some parts of some layers, a chunk behind the task before it
};

inline constexpr const char* kSplitNames[] = {"rows", "units", "pipeline"};

// What a sweep does with each chunk.
enum class Part { kBefore, kSteps, kAfter };
inline constexpr int kParts = 3;

// What a plan needs to know of the processor.
struct Machine {
  int threads;
  Index cached_bytes;     // of weights, that stay in a core's L2
  Index per_element = 1;  // weights, once they are packed
  Index lanes = 16;
};

struct Plan {
  int threads;
  Split split;
  Index shards;      // each has its own partial weight gradients; 1 unless splitting rows
  Index group_rows;  // a shard's rows run in groups of at most this many
  Index chunk_rows;  // positions in a block of steps, whose products outside the recurrence are one
  Index grain;       // the fewest multiply-adds that repay a task
  Index min_lines;   // the fewest cache lines of a matrix's columns that a task takes
  bool pack;         // whether the weights are packed first, or read where they lie
  bool pack_input;   // the same for W_ih, which a single long chunk packs best as it goes
  bool share_packed;  // whether shards read one packed copy, or each packs its own
  bool in_lanes;      // whether full groups have their rows in the lanes
};

inline constexpr Index kMaxLaneWeights = 128 * 64;  // in one matrix

// Lets tests reach every route with small problems. Each field replaces the plan's of that name.
struct PlanOverride {
  std::optional<Split> split;
  std::optional<bool> pack, share_packed, in_lanes;
  std::optional<Index> group_rows, chunk_rows, grain, min_lines;

  bool operator==(const PlanOverride&) const = default;
};

PlanOverride forced_plan();
void override_plan(const PlanOverride& forced);

// `steps` is the longest row and `positions` the number of live steps in all rows.
Plan plan_stack(const Stack& stack, Index batch, Index steps, Index positions, bool training,
                const Machine& machine, const PlanOverride& forced);
// Numbering the layers' parts in the order of a pass: each task's first, and then their count.
std::vector<int> plan_pipeline(const Stack& stack, Index batch, bool backward,
                               const Machine& machine);
Plan plan_sums(const Stack& stack, Index positions, const Machine& machine,
               const PlanOverride& forced);
Plan plan_work(double multiply_adds, int threads, const PlanOverride& forced);
Plan plan_loss(Index positions, Index classes, int threads, const PlanOverride& forced);
Plan plan_linear_loss(Index positions, Index classes, Index width, DType dtype,
                      const Machine& machine, const PlanOverride& forced);

}  // namespace fastrnn::cpu
