// One direction of one layer as plain data: its values, and the phases that compute them. Drivers
// run any program, and know no cell and no option. docs/architecture.md traces one.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cells/cells.h"
#include "cells/operations.h"
#include "core/mask.h"

namespace fastrnn {

// An index into Program::values. The first value is a placeholder, so 0 means none.
using Id = std::uint16_t;

inline constexpr int kNone = -1;  // in place of any other index
inline constexpr double kLayerNormEpsilon = 1e-5;

// A dense matrix, or a vector if it has no columns.
struct Param {
  std::string name;
  Index rows, columns;
  bool is_read_by_stages = false;

  Index size() const { return rows * larger(columns, 1); }
};

// For each row, `blocks` blocks of `units` numbers. A back end may pad the blocks.
struct Value {
  Index units = 0;
  int blocks = 1;
  Id whole = 0;  // if given, this is only some of that value's blocks
  int first_block = 0;
  int param = kNone;  // if given, every row is that vector

  // These follow from the phases that use it.
  bool by_position = false;  // it has a row for each position, not just for each row of the batch
  bool unpadded = false;     // something reads it across its blocks
  bool is_product = false;   // a product writes all of it at once

  Index width() const { return units * blocks; }
};

enum class Op {
  kStage,        // a pointwise stage on its slots
  kInterpreted,  // a pointwise stage that is a list of instructions
  kRowSum,       // to = the sum of each row of from
  kProduct,      // to = from·Wᵀ + bias
  kBackProduct,  // to = from·W
  kNorm,         // to = gain · standardised from + bias; other = those numbers, then 1 / deviation
  kNormGrad,     // to = the gradient of a norm's input, from that of its result and its `other`
  kCarry,        // the state is complete, and goes on to the next step unless a reset drops it
  kOuterSum,     // W's gradient = the sum over positions of from ⊗ other
  kColumnSum     // a vector's gradient = the sum over positions of from, times other if given
};

inline constexpr int kMaxRegisters = 128;

// A unit loads and stores `column` places further than its own. It spreads that very column.
struct Instruction {
  Operation operation;
  std::uint8_t to = 0, a = 0, b = 0, c = 0;  // registers; a store reads a
  Id value = 0;                              // one that the call lacks holds zeros
  int column = 0;
  double number = 0;
  // What is drawn: that layer's mask, from `column` on, for the position or for its whole row.
  MaskRule mask = {};
  int layer = 0;
  bool each_step = false;
};

struct Phase {
  Op op;
  std::array<Id, kSlots> slots{};  // products and stages add kAddend to kTo
  std::uint64_t written = 0;       // a bit for each slot
  Id only_with = 0;                // a call that lacks this value skips the phase

  int stage = 0;                     // in Stages
  int mask = kNone;                  // in Program::masks
  int state = kNone;                 // in Pass::states
  int weight = kNone, bias = kNone;  // in Program::params; a norm's weight is its gain
  Index first_row = 0;               // of those two

  std::vector<Instruction> code = {};
  int registers = 0;

  Index units = 0;  // the columns that it can be cut along: those of one block of its result
  Index cost = 0;   // multiply-adds for each of those in each row

  bool writes(int slot) const { return written >> slot & 1; }
  bool is_product() const { return op == Op::kProduct || op == Op::kBackProduct; }
  bool is_norm() const { return op == Op::kNorm || op == Op::kNormGrad; }
  // Whether a unit may depend on other columns than its own of what the phases before it wrote.
  bool takes_whole_rows() const { return is_norm() || op == Op::kRowSum || op == Op::kInterpreted; }
  bool is_sum() const { return op == Op::kOuterSum || op == Op::kColumnSum; }
};

// Phases that can run one after the other on any rows and units, without waiting for the rest.
struct Segment {
  int first, end;  // in Pass::step
  Index units;
  Index cost = 0;
  bool whole_rows = false;  // it cannot be cut along its units
};

// What a step receives from the one before it, and hands to the one after it.
struct Carried {
  Id now, next;
};

// A backward pass is a sweep too: it goes the other way, and its states are gradients.
struct Pass {
  std::vector<Phase> start;   // once for each row
  std::vector<Phase> before;  // on many positions at once
  std::vector<Phase> step;
  std::vector<Phase> after;  // on many positions at once

  std::vector<Carried> states;
  Id input = 0;             // x, or its gradient
  std::vector<Id> outputs;  // y and any others at every step, or their gradients; all are optional

  // These follow from the phases.
  std::vector<Id> temporaries;
  int products = 0;
  Index step_weights = 0;  // that a step's products read
  std::vector<Segment> segments;
  bool overlaps = false;  // a step's last segment can run together with the next one's first
};

// A step that is one product and one cell, as kernels that keep it all in registers need to know
// it.
struct SimpleStep {
  int cell;                      // in Cells
  std::array<Id, kSlots> slots;  // of its stages, in both passes
  int weight, bias;              // of the product
  Id factors = 0;                // on h as it enters the product
  Id operand = 0;                // the tape's copy of h after those
  int first_blend_mask = kNone;  // each state has one, if it is blended with its old value
};

struct Named {
  std::string name;
  Index width;
};

struct Program {
  std::vector<Param> params;
  std::vector<Value> values{1};
  std::vector<MaskRule> masks;
  std::vector<Named> states;
  // The caller supplies a row of each for each row of the batch.
  std::vector<Named> constants;
  std::vector<Id> constant_values;

  Pass forward, backward;
  std::optional<SimpleStep> simple;
  Activations activations;
  bool general = false;       // the stages need their variant that chooses at run time
  bool interpreted = false;   // it was written out as text: see api/listing.h
  bool reads_tokens = false;  // the input is a token, and the products that read it are look-ups

  // These follow from the phases.
  std::vector<Id> taped;     // the forward pass writes them, and the backward pass reads them
  std::vector<Id> aliases;   // parts of other values, and parameters
  Index units = 0;           // of the widest state
  std::vector<Id> summands;  // what the sums for the parameters' gradients read, each once
  int table = kNone;         // the parameter that tokens pick from

  Index input_width() const { return values[forward.input].units; }
  Index output_width(std::size_t i) const { return values[forward.outputs[i]].units; }
  // Where a summand starts in a row of them all. For 0, that is the row's width.
  Index summand_column(Id id = 0) const {
    Index column = 0;
    for (auto other = summands.begin(); other != summands.end() && *other != id; ++other)
      column += values[*other].width();
    return column;
  }
  Id root(Id id) const { return values[id].whole ? values[id].whole : id; }
  bool looks_up(const Phase& phase) const {
    return reads_tokens && phase.slots[phase.is_sum() ? kOther : kFrom] == forward.input;
  }
};

// Fills in all that follows from the phases, and adds each state's kCarry.
void complete(Program& program);

}  // namespace fastrnn
