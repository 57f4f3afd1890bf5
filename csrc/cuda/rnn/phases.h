// The kernel that runs a list of any phases but products and sums. A block takes one row, or a part
// of it if there is no norm. A thread keeps to the same columns throughout, so only norms need
// barriers.
#pragma once

#include "cuda/rnn/copies.h"
#include "cuda/rnn/norm.h"
#include "cuda/rnn/sweep.h"

namespace fastrnn::cuda {

template <class T>
struct DevicePhase {
  Op op;
  int stage, units;
  MaskRule mask;
  const T *gain, *bias;
  int first_instruction, end_instruction;
  Id slots[kSlots];
};

// One row of a phase's values. Padded steps compute with anything, so their results are selected
// away: they leave zeros at their position, for the sums, and nothing else.
template <class T>
struct PhaseRow {
  const View* views;
  const Id* slots;
  int rank, position;
  bool live;

  FASTRNN_DEVICE const View& view(int slot) const { return views[slots[slot]]; }
  FASTRNN_DEVICE bool has(int slot) const { return view(slot).data; }

  FASTRNN_DEVICE T get(int slot, int column) const {
    const View& from = view(slot);
    const T bias = from.bias ? static_cast<const T*>(from.bias.data)[column] : 0;
    return from.row<T>(rank, position)[column] + bias;
  }

  FASTRNN_DEVICE void set(int slot, int column, T value) const {
    const View& to = view(slot);
    if (live || to.by_position) to.row<T>(rank, position)[column] = live ? value : 0;
  }
};

template <class T>
struct MemoryUnit : GeneralFunctions<T, T>, PhaseRow<T> {
  int unit;
  T factor;

  FASTRNN_DEVICE T load(int slot, int block = 0) const {
    return this->get(slot, block * this->view(slot).units + unit);
  }
  FASTRNN_DEVICE void store(int slot, T value, int block = 0) {
    this->set(slot, block * this->view(slot).units + unit, value);
  }
  FASTRNN_DEVICE T mask() const { return factor; }
};

// What a phase is run on.
enum class Scope { kEachRow, kEachPosition, kStep };

// Some phases for one launch.
template <class T>
struct PhaseList {
  static constexpr int kMaxThreads = 256, kMaxItems = 32;

  struct Item {
    int phase, turn;
  };

  Timeline timeline;
  const View* views;             // [D,values]
  const DevicePhase<T>* phases;  // [D,phases]
  int value_count, phase_count;
  bool descending[2];
  Activations activations;
  const std::uint64_t* seed;
  int layer;

  Scope scope;
  int rows, pieces;  // in each direction, and in each row
  int item_count;
  Item items[kMaxItems];

  FASTRNN_DEVICE int direction() const { return block_index() / pieces / rows; }

  // Calls visit(phase, row, the position's flags) for each item that has this block's row.
  template <class Visit>
  FASTRNN_DEVICE void for_each_item(const Visit& visit) const {
    const int index = block_index() / pieces % rows, way = direction();
    for (int i = 0; i < item_count; ++i) {
      const DevicePhase<T>& phase = phases[way * phase_count + items[i].phase];
      const int step = timeline.step_at(items[i].turn, descending[way]);
      const int at = scope == Scope::kStep ? timeline.position(index, step) : index;
      if (at < 0) continue;
      const int flag = scope == Scope::kEachRow ? int(kLive) : timeline.flags[at];
      visit(phase,
            PhaseRow<T>{views + way * value_count, phase.slots, index, at, bool(flag & kLive)},
            flag);
    }
  }

  // A state stays where it is, so a padded step leaves it alone.
  FASTRNN_DEVICE void carry(const PhaseRow<T>& row, int flag, int unit) const {
    row.set(kFrom, unit, flag & boundary_after(descending[direction()]) ? 0 : row.get(kTo, unit));
  }
};

template <class T>
struct RunPhases : PhaseList<T> {
  FASTRNN_DEVICE void operator()() const {
    const int first_unit = block_index() % this->pieces * block_threads() + thread_index();
    this->for_each_item([&](const DevicePhase<T>& phase, const PhaseRow<T>& row, int flag) {
      if (phase.op == Op::kNorm) return normalise(row, phase.gain, phase.bias);
      if (phase.op == Op::kNormGrad) return normalise_grad(row, phase.gain);
      for (int unit = first_unit; unit < phase.units; unit += this->pieces * block_threads()) {
        phase.op == Op::kStage ? run_stage(phase, row, unit) : this->carry(row, flag, unit);
      }
    });
  }

  FASTRNN_DEVICE void run_stage(const DevicePhase<T>& phase, const PhaseRow<T>& row,
                                int column) const {
    MemoryUnit<T> unit{{this->activations}, row, column, 1};
    if (phase.mask.active()) {
      const Timeline& times = this->timeline;
      const Position place = this->scope == Scope::kEachRow ? Position{times.row_of(row.rank), 0}
                                                            : times.places[row.position];
      const std::uint64_t key =
          RandomMask(phase.mask, *this->seed, this->layer).key(place.row, place.step);
      unit.factor = factor_of<T>(phase.mask, key, this->direction() * phase.units + column);
    }
    Stages::visit(phase.stage, [&](auto stage) { decltype(stage)::run(unit); });
  }
};

}  // namespace fastrnn::cuda
