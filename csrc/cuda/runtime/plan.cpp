// Costs are in clock cycles, and serve only to rank plans. They come from instruction counts and
// the usual latencies, adjusted to the times of forced plans on an H100.
#include "cuda/runtime/plan.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <utility>

namespace fastrnn::cuda {
namespace {

constexpr double kKernelLaunch = 6000, kBlasLaunch = 12000;
constexpr double kPointwise = 400;
constexpr double kBlockExchange = 60, kClusterExchange = 400, kGridExchange = 900, kL2Latency = 500;
constexpr double kL2BytesPerCycle = 24, kMemoryBytesPerCycle = 12;  // for one multiprocessor
constexpr double kPeerBytesPerCycle = 20;
constexpr int kMaxWarps = kPersistentThreads / kWarp;

std::mutex override_mutex;
PlanOverride current_override;

// Tensor cores take eight rows at once, and at one row multiply-adds are faster than their tf32.
Arithmetic arithmetic_for(const Stack& stack, const Machine& machine, int rows) {
  const DType stored = stored_type(stack, machine);
  const Precision precision = usable(stack.precision, machine);
  if (is_half(stored))
    return stored == DType::kFloat16 ? Arithmetic::kAllFp16 : Arithmetic::kAllBf16;
  if (precision == Precision::kBf16) return Arithmetic::kBf16;
  if (precision == Precision::kTf32 && rows > 1) return Arithmetic::kTf32;
  return rows <= 2 ? Arithmetic::kFmaOneRow : Arithmetic::kFmaFourRows;
}

int operand_size(Arithmetic arithmetic) { return arithmetic >= Arithmetic::kBf16 ? 2 : 4; }

void divide_product(Plan& plan, int warps) {
  const int own = plan.gates * plan.units;
  const int all = plan.slices * plan.units;
  plan.outputs = plan.pass == PassKind::kForward ? own : all;
  plan.inputs = plan.pass == PassKind::kForward ? all : own;
  const int input_bytes = plan.inputs * operand_size(plan.arithmetic);
  const int tiles = ceil_div(plan.outputs, kChunkOutputs);
  const int tiles_per_warp = ceil_div(tiles, warps);
  const int whole_depth = ceil_div(input_bytes, kChunkBytes);
  plan.tile_warps = ceil_div(tiles, tiles_per_warp);
  plan.depth = round_up(ceil_div(whole_depth, warps / plan.tile_warps), kRunChunks);
  plan.parts = ceil_div(whole_depth, plan.depth);
  plan.chunks = tiles_per_warp * plan.depth;
}

// A single block has no exchange to hide its loads and stores behind. So if half of its warps can
// hold the weights, the others step the units, and load and store during the product.
void divide_warps(Plan& plan) {
  constexpr int kHalf = kMaxWarps / 2;
  const int steppers = ceil_div(plan.rows * plan.units, kWarp);
  divide_product(plan, kHalf);
  const bool apart =
      plan.route == Route::kBlock && steppers <= kHalf && plan.chunks <= kChunksInRegisters;
  if (!apart) divide_product(plan, kMaxWarps);
  plan.first_stepper = apart ? plan.product_warps() * kWarp : 0;
  plan.threads = plan.route == Route::kGrid
                     ? kPersistentThreads
                     : larger(plan.product_warps() * kWarp, plan.first_stepper + steppers * kWarp);
}

// A quarter of a warp accesses 128 bytes of shared memory at a time. The strides put the rows that
// it touches into different banks.
void lay_out_memory(Plan& plan, int states) {
  const bool forward = plan.pass == PassKind::kForward, grid = plan.route == Route::kGrid;
  const bool cluster = plan.route == Route::kCluster;
  plan.operand_stride = (plan.parts * plan.depth | 1) * kChunkBytes;
  const int row_set = plan.arithmetic == Arithmetic::kFmaFourRows ? 4 : 1;
  plan.operand_bytes = round_up(plan.rows, row_set) * plan.operand_stride;
  const int row_bytes = (forward ? plan.outputs : plan.units) * sizeof(float);
  plan.terms = forward ? plan.parts : plan.slices * plan.parts;
  plan.terms_stride = plan.arithmetic == Arithmetic::kFmaFourRows ? round_up(row_bytes, 64) + 32
                                                                  : row_bytes | sizeof(Words);
  plan.received_bytes =
      plan.rows * (forward ? plan.inputs * operand_size(plan.arithmetic) : plan.terms * row_bytes);
  plan.read_vectors = plan.sheets = 0;
  if (grid && forward) {
    plan.mail_width = kSheetVectors / plan.rows;
    plan.read_vectors = plan.rows * plan.inputs / 4;
    plan.sheets = ceil_div(plan.inputs / 4, plan.mail_width);
  } else if (grid) {
    // The terms arrive densely in global memory, and all threads share in adding them up.
    const int all_terms = plan.terms;
    plan.mail_width = plan.rows * row_bytes / sizeof(Words);
    plan.read_vectors = all_terms * plan.mail_width;
    plan.terms = std::min({all_terms, kSheetVectors / plan.mail_width, 16});
    plan.sheets = ceil_div(all_terms, plan.terms);
    plan.terms_stride = row_bytes;
  }
  plan.mailbox_vectors = (forward ? 1 : plan.slices) * plan.sheets * kSheetVectors;
  plan.terms_bytes = plan.terms * plan.rows * plan.terms_stride;

  // The grid route's slots are in global memory. Going forward, a turn's two barriers let it and
  // the block route do with one local buffer.
  plan.slots = slots_of(plan.route, plan.pass, plan.laps);
  const int local = forward && !cluster ? 1 : 2, exchanged = grid ? local : plan.slots;
  int end = 0;
  const auto take = [&](int bytes) { return std::exchange(end, end + bytes); };
  take(plan.product_warps() * std::max(plan.chunks - kChunksInRegisters, 0) * kChunkVectors *
       sizeof(Words));
  plan.operand_offset = take((forward ? exchanged : local) * plan.operand_bytes);
  plan.terms_offset = take((forward ? local : exchanged) * plan.terms_bytes);
  plan.carried_offset = take(plan.laps * (states + 1) * kPersistentThreads * sizeof(float));
  plan.outbox_offset = take(cluster && forward ? 2 * kPersistentThreads * sizeof(float) : 0);
  plan.inbox_offset = take(cluster ? plan.slots * kInboxBytes : 0);
  plan.shared_bytes = end;
}

double step_cost(const Plan& plan) {
  // Four schedulers issue an instruction a cycle each, and a chunk from shared memory takes 16
  // cycles of a port that all warps share.
  const double issue = plan.arithmetic == Arithmetic::kFmaFourRows ? 76 : 22;
  const double held = std::max(36.0, issue * ceil_div(plan.product_warps(), 4));
  const double spilled = std::max(held + 30, 22.0 * plan.product_warps());
  const int in_registers = std::min(plan.chunks, kChunksInRegisters);
  const double one_pass = in_registers * held + (plan.chunks - in_registers) * spilled +
                          80.0 * plan.chunks / plan.depth;
  const double work = one_pass * ceil_div(plan.rows, rows_at_once(plan.arithmetic)) + kPointwise +
                      8.0 * plan.terms + plan.rows * plan.units;
  if (plan.route == Route::kBlock) return plan.laps * (work + kBlockExchange);
  // Laps hide each other's latency, but not their transfers.
  if (plan.route == Route::kCluster) {
    const double transfer = 5.0 * plan.slices + plan.received_bytes / kPeerBytesPerCycle;
    return plan.laps * (work + transfer) + kClusterExchange;
  }
  const double moved =
      (plan.pass == PassKind::kForward ? 1 : 2) * plan.read_vectors * sizeof(Words);
  const double busy = work + kL2Latency + moved / kL2BytesPerCycle;
  return plan.laps * busy + kGridExchange;
}

double stepwise_cost(const Stack& stack, const Value& product, Index batch, Index steps,
                     const Machine& machine) {
  const double share = double(batch) * stack.directions() * product.units / machine.multiprocessors;
  const bool strict = usable(stack.precision, machine) == Precision::kHighest;
  // Multiply-adds a cycle.
  const double rate = is_half(stored_type(stack, machine)) ? 1600 : strict ? 80 : 800;
  const double busy =
      share * product.width() / rate + share * 16 * sizeof(float) / kMemoryBytesPerCycle;
  const double launches = kKernelLaunch + stack.directions() * kBlasLaunch;
  return kKernelLaunch + steps * std::max(launches, launches / 2 + busy);
}

// How many groups the machine runs at once, at one block a multiprocessor.
int resident_groups(Route route, int slices, const Machine& machine) {
  if (route == Route::kBlock) return slices == 1 ? machine.multiprocessors : 0;
  if (route == Route::kCluster) return slices <= kMaxCluster ? machine.clusters[slices] : 0;
  return machine.cooperative ? machine.multiprocessors / slices : 0;
}

// Gives a lap as many of the wanted rows as fit.
bool fit_rows(Plan& plan, const Stack& stack, Index batch, Index wanted, const Machine& machine) {
  for (Index rows = smaller(wanted, kPersistentThreads / plan.units); rows;
       rows -= larger(rows / 4, 1)) {
    plan.tasks_per_direction = ceil_div(batch, rows * plan.laps);
    plan.rows = ceil_div(batch, plan.tasks_per_direction * plan.laps);
    plan.arithmetic = arithmetic_for(stack, machine, plan.rows);
    divide_warps(plan);
    lay_out_memory(plan, int(stack.first.states.size()));
    if (plan.shared_bytes <= machine.shared_bytes) return true;
    if (plan.operand_offset >= machine.shared_bytes) break;
  }
  return false;
}

}  // namespace

PlanOverride forced_plan() {
  const std::lock_guard lock(override_mutex);
  return current_override;
}

void override_plan(const PlanOverride& forced) {
  const std::lock_guard lock(override_mutex);
  current_override = forced;
}

Plan& last_plan(PassKind pass) {
  thread_local Plan plans[2] = {};
  return plans[int(pass)];
}

Precision usable(Precision precision, const Machine& machine) {
  return machine.kernels_for < 80 ? Precision::kHighest : precision;
}

DType stored_type(const Stack& stack, const Machine& machine) {
  const bool allowed = stack.dtype == DType::kFloat16
                           ? stack.precision != Precision::kHighest
                           : usable(stack.precision, machine) == Precision::kBf16;
  return has_simple_kernels(stack) && allowed ? stack.dtype : stack.compute_type();
}

Plan plan_sweeps(const Stack& stack, Index batch, Index steps, PassKind pass,
                 const Machine& machine, const PlanOverride& forced) {
  Plan best{};
  if (!has_simple_kernels(stack)) return best;
  const Value& product = stack.first.values[stack.first.simple->slots[kFromState]];
  const Index hidden = product.units;
  // The limits are far above what any chip holds, and keep the sizes below within an int.
  if (hidden > 1 << 13 || batch == 0 || batch > 1 << 22) return best;

  double least = forced.route ? 1e300 : stepwise_cost(stack, product, batch, steps, machine);
  const int grain = sizeof(Words) / operand_size(arithmetic_for(stack, machine, 1));
  const int most_units = smaller(round_up(hidden, grain), kPersistentThreads);
  for (int units = grain; units <= most_units; units += grain) {
    const int slices = ceil_div(hidden, units);
    if (units != round_up(ceil_div(hidden, slices), grain)) continue;  // fewer units would do
    if (slices > forced.slices.value_or(slices)) continue;
    for (const Route route : {Route::kBlock, Route::kCluster, Route::kGrid}) {
      const int resident = resident_groups(route, slices, machine);
      if (resident == 0 || route != forced.route.value_or(route)) continue;
      // With so many rows in a task, all tasks run at once.
      const Index spread = ceil_div(batch, larger(resident / stack.directions(), 1));
      const Index fewest = smaller(ceil_div(spread, kPersistentThreads / units), kMaxLaps);
      const Index most = route == Route::kCluster ? smaller(larger(fewest, 2), spread) : fewest;
      const std::optional<int> fixed = route == Route::kBlock ? 1 : forced.laps;
      for (int laps = fixed.value_or(fewest); laps <= fixed.value_or(most); ++laps) {
        Plan plan{.route = route,
                  .pass = pass,
                  .directions = stack.directions(),
                  .hidden = int(hidden),
                  .gates = product.blocks,
                  .slices = slices,
                  .units = units,
                  .laps = laps};
        const Index rows = forced.rows.value_or(ceil_div(spread, laps));
        if (!fit_rows(plan, stack, batch, rows, machine)) continue;
        // Blocks and clusters that find no room wait their turn. A cooperative grid cannot.
        plan.groups = route == Route::kGrid ? std::min(plan.tasks(), resident) : plan.tasks();
        const double setup = 2000 + plan.packed_vectors() * sizeof(Words) / kL2BytesPerCycle;
        const double cost = 2 * kKernelLaunch +
                            ceil_div(plan.tasks(), resident) * (setup + steps * step_cost(plan));
        // A test that limits the slices wants as many as it allows.
        if (cost < least) least = forced.slices ? 0 : cost, best = plan;
      }
    }
  }
  return best;
}

int plan_step_ranks(Index values, const Machine& machine, const PlanOverride& forced) {
  constexpr Index kThreads = 1024;  // keep a multiprocessor's loads in flight
  const Index each = ceil_div(values, kThreads * machine.multiprocessors);
  return int(std::clamp<Index>(forced.rows ? *forced.rows : each, 1, 8));
}

SoftmaxPlan plan_softmax(Index row_bytes, int max_threads, bool with_grad, const Machine& machine) {
  const Index vectors = larger(row_bytes / sizeof(Words), 1);
  const auto team_for = [&](Index each) {
    return Index(std::bit_ceil(std::uint64_t(ceil_div(vectors, each))));
  };
  // A thread has four loads in flight. Beyond a warp, smaller teams let more rows share a
  // multiprocessor, so that one row's arithmetic hides behind another's loads.
  const int team = std::clamp(team_for(16), smaller(team_for(4), kWarp), Index(max_threads));
  const int threads = team > kWarp ? team : 256;
  const int slot_bytes = threads * sizeof(Words);
  const int room = (machine.shared_bytes - kSoftmaxScratchBytes) / slot_bytes;
  const int cached = with_grad ? smaller(ceil_div(vectors, team), room) : 0;
  return {team, threads, cached, kSoftmaxScratchBytes + cached * slot_bytes};
}

Index plan_chunk_rows(Index positions, Index classes, const PlanOverride& forced) {
  // Each chunk reads and writes the whole weight gradient, so it should have hundreds of rows.
  constexpr Index kLogits = 32 << 20, kMaxRows = 1 << 16;
  constexpr Index kTile = 128;  // a part of one costs cuBLAS as much as the whole
  const Index most = forced.chunk_rows.value_or(std::clamp<Index>(kLogits / classes, 16, kMaxRows));
  const Index all = larger(positions, 1), grain = most >= 2 * kTile ? kTile : 1;
  return smaller(all, round_up(ceil_div(all, ceil_div(all, most / grain * grain)), grain));
}

}  // namespace fastrnn::cuda
