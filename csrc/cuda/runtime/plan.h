// Chooses a route and its shape: a pure function of the problem and the machine.
//
// On a persistent route, a task is a few batch rows of one direction. A group of blocks takes it
// through all steps, and each block of the group keeps a slice of the hidden units and of W_hh.
// A task's rows come in one or more laps, which take turns at each step. So one lap can compute
// while another's values travel, and a block can have more values to step than it has threads.
// The block route has nothing that travels, and so only one lap.
#pragma once

#include <optional>

#include "core/stack.h"
#include "cuda/runtime/runtime.h"
#include "cuda/runtime/vector.h"

namespace fastrnn::cuda {

enum class PassKind { kForward, kBackward };
enum class Route { kStepwise, kBlock, kCluster, kGrid };
// The last two also keep their sequences and their tape in that type.
enum class Arithmetic { kFmaOneRow, kFmaFourRows, kTf32, kBf16, kAllBf16, kAllFp16 };

inline constexpr const char* kRouteNames[] = {"stepwise", "block", "cluster", "grid"};

// With 256 threads each may have 255 registers, and half of those hold weights.
inline constexpr int kPersistentThreads = 256;

// A warp takes its weights in chunks of 32 outputs by 64 bytes of inputs: four vectors a lane.
inline constexpr int kChunkOutputs = 32, kChunkBytes = 64, kChunkVectors = 4 * kWarp;
inline constexpr int kChunksInRegisters = 8;
inline constexpr int kRunChunks = 2;  // between two branches

// The grid route's mail comes in sheets, which have a place for each thread of the block that reads
// them. So a thread's vectors lie at constant distances, and it polls them with no arithmetic.
inline constexpr int kSheetVectors = kPersistentThreads;

inline constexpr int kMaxLaps = 8, kInboxBytes = 8;

// Whether a stack's steps run on the kernels for a SimpleStep, on whichever route.
inline bool has_simple_kernels(const Stack& stack) {
  return stack.first.simple && stack.compute_type() == DType::kFloat32;
}

// What this machine makes of a permission to round. Turing has tensor cores for float16 alone.
Precision usable(Precision precision, const Machine& machine);

// That of the values which have positions, and of the large products' operands. Halves stay as
// they are where the precision allows that rounding.
DType stored_type(const Stack& stack, const Machine& machine);

// Batch rows that one pass over the weights serves.
FASTRNN_INLINE constexpr int rows_at_once(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kFmaOneRow ? 1 : arithmetic == Arithmetic::kFmaFourRows ? 4 : 8;
}

// A peer may be a whole step ahead. A single block going forward needs no second slot, since a turn
// has two barriers.
FASTRNN_INLINE constexpr int slots_of(Route route, PassKind pass, int laps) {
  return (route == Route::kBlock && pass == PassKind::kForward ? 1 : 2) * laps;
}

struct Plan {
  Route route = Route::kStepwise;
  PassKind pass;
  Arithmetic arithmetic;
  int directions, hidden, gates;

  int slices;  // blocks in a group
  int units;   // in a slice; their operands fill whole vectors
  int rows;    // in a lap; a thread steps one unit of one row in each
  int laps;
  int tasks_per_direction;
  int groups;  // in one launch
  int threads;
  int first_stepper;  // the threads before it only multiply

  // A block's product. Forward, it maps all of h to the slice's gates. Backward, it maps the
  // gradients of the slice's gates to a term of the gradient of all of h.
  int outputs, inputs;
  int tile_warps;  // warps that take different tiles of 32 outputs
  int parts;       // warps that take different inputs for one tile, and so give separate terms
  int depth;       // chunks in one part of one tile
  int chunks;      // for one warp

  // Shared memory has the weights that registers cannot hold, and then these. All are in bytes.
  int operand_offset, operand_stride, operand_bytes;  // [rows,inputs] in each buffer
  int terms_offset, terms_stride, terms_bytes;        // [terms,rows,·] floats in each buffer
  int carried_offset;                                 // [laps,states + 1,kPersistentThreads]
  int outbox_offset, inbox_offset;                    // the cluster route's
  int shared_bytes;
  int terms;  // that a thread adds up

  // Exchanges take these buffers in turn: of operands going forward, and of terms going backward.
  int slots;
  int received_bytes;  // by a block of a cluster, in one exchange

  // The grid route's global memory for one exchange: a group's, and what one block reads of it.
  // In a sheet, `mail_width` threads take a piece of each row going forward, or one term backward.
  int mailbox_vectors, read_vectors, sheets, mail_width;

  FASTRNN_INLINE int tasks() const { return directions * tasks_per_direction; }
  FASTRNN_INLINE int product_warps() const { return tile_warps * parts; }
  FASTRNN_INLINE int packed_vectors() const { return product_warps() * chunks * kChunkVectors; }
  FASTRNN_INLINE Index weight_vectors() const {
    return Index(directions) * slices * packed_vectors();
  }
  FASTRNN_INLINE Index mail_vectors() const { return Index(groups) * slots * mailbox_vectors; }
};

// For tests. A route that cannot take a problem leaves it to the stepwise one.
struct PlanOverride {
  std::optional<Route> route;
  std::optional<int> slices;  // at most
  std::optional<int> rows;    // at most
  std::optional<int> laps;    // on the routes that have them
  std::optional<Index> chunk_rows;
};

PlanOverride forced_plan();
void override_plan(const PlanOverride& forced);

// What this thread's last such pass took.
Plan& last_plan(PassKind pass);

Plan plan_sweeps(const Stack& stack, Index batch, Index steps, PassKind pass,
                 const Machine& machine, const PlanOverride& forced);

// How many ranks a thread takes in a single step of so many values.
int plan_step_ranks(Index values, const Machine& machine, const PlanOverride& forced);

struct SoftmaxPlan {
  int team;     // threads for one row: a power of two; more than a warp is a whole block
  int threads;  // in a block
  int cached;   // vectors of logits that each thread keeps in shared memory
  int shared_bytes;
};

inline constexpr int kSoftmaxScratchBytes = 2048;  // before the cache, for the warps' results

SoftmaxPlan plan_softmax(Index row_bytes, int max_threads, bool with_grad, const Machine& machine);

// How many positions' logits the linear loss holds at once.
Index plan_chunk_rows(Index positions, Index classes, const PlanOverride& forced);

}  // namespace fastrnn::cuda
