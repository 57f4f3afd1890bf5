// A SimpleStep of one unit of one row, with all its values in registers. Padded steps may compute
// with anything, so their results are selected away, never multiplied.
#pragma once

#include "core/mask.h"
#include "cuda/rnn/simple_sweep.h"

namespace fastrnn::cuda {

// Slots are constants in a stage, so this array falls apart into registers.
template <class Functions>
struct RegisterUnit : Functions {
  bool has_vector;
  float factor = 0;
  float values[kSlots][4] = {};

  FASTRNN_DEVICE bool has(int slot) const {
    if (slot == kVector) return has_vector;
    return slot != kInner && slot != kOutput && slot != grad(kOutput);
  }
  FASTRNN_DEVICE float load(int slot, int block = 0) const { return values[slot][block]; }
  FASTRNN_DEVICE void store(int slot, float value, int block = 0) { values[slot][block] = value; }
  FASTRNN_DEVICE float mask() const { return factor; }
};

// Without general functions it has no option at all, which keeps the plain time loops short.
// kPins keeps what does not change in registers, which only a loop with spare ones repays.
template <class Cell, class Functions, class StoredType, bool kPins>
class SimpleUnit {
 public:
  static constexpr bool kGeneral = Functions::kGeneral, kSplitsGrads = Cell::kSplitsGrads;
  static constexpr int kBlocks = Cell::kBlocks, kGateBlocks = Cell::kGateBlocks,
                       kStates = Cell::kStates;
  static constexpr int kVectorBlocks = kGeneral ? Cell::kVectorBlocks : 0;
  static constexpr int kOutputs = kGeneral ? kStates : 1;
  static_assert(kBlocks <= 4 && kGateBlocks <= 4 && kVectorBlocks <= 4);
  using Stored = StoredType;  // of the values that have positions
  using Blocks = Values<float, kBlocks>;
  using Gates = Packet<Stored, kGateBlocks>;
  using States = Values<float, kStates>;
  using Keys = Values<std::uint64_t, kStates>;

  struct Biases {
    Blocks ih, hh;
  };

  // What a step reads is apart from the step, and stays as it was loaded, so that a kernel can
  // fetch it early without waiting for it.
  struct Place {
    int at, flag;
    float factor;  // on h as it enters the product
    Keys keys;
  };

  struct Input : Place {
    Blocks x;
  };

  struct Output {
    int at;
    float gates[kGateBlocks];
    States old, now;
    float operand;
  };

  struct GradInput : Place {
    Gates gates;
    Values<Stored, kStates> saved, outputs;
  };

  struct GradOutput {
    int at;
    Blocks dinput, dstate;
    Values<float, kVectorBlocks + 1> dvector;
  };

  // A unit or a rank beyond the last has no position at any step, and a state of zeros.
  FASTRNN_DEVICE SimpleUnit(const SimpleSweeps& sweeps, int direction, int unit)
      : all_(sweeps),
        s_(sweeps.of[direction]),
        unit_(minimum(unit, sweeps.hidden - 1)),
        ranks_(keep(unit < sweeps.hidden ? sweeps.timeline.batch : 0)),
        column_(direction * sweeps.hidden + unit),
        boundary_(keep(boundary_after(s_.descending))) {
    each<kVectorBlocks>([&](int b) { vector_[b] = load_param(s_.vector, b); });
  }

  FASTRNN_DEVICE Output forward(const Input& in, const Blocks& product, const Biases& biases,
                                States& state) const {
    Registers u = registers();
    each<kBlocks>([&](int b) {
      u.store(kFromInput, in.x[b] + biases.ih[b], b);
      u.store(kFromState, kSplitsGrads ? product[b] + biases.hh[b] : product[b], b);
    });
    each<kStates>([&](int i) { u.store(kState + i, state[i]); });
    Cell::Forward::for_each([&](auto stage) { decltype(stage)::run(u); });

    const bool live = in.flag & kLive;
    Output out{in.at};
    each<kGateBlocks>([&](int b) { out.gates[b] = u.load(kGates, b); });
    each<kStates>([&](int i) {
      float now = u.load(kNext + i);
      if (kGeneral && all_.blends) {
        Registers blend = registers(in.keys[i]);
        blend.store(kFrom, now), blend.store(kState, state[i]);
        Blend::run(blend);
        now = blend.load(kNext);
      }
      out.old[i] = live ? state[i] : 0;
      out.now[i] = live ? now : 0;
      if (live) state[i] = in.flag & boundary_ ? 0 : now;
    });
    out.operand = in.factor * out.old[0];
    return out;
  }

  // Leaves in `state` the old state's gradient, but for what `finish` adds.
  FASTRNN_DEVICE GradOutput backward(const GradInput& in, States& state) const {
    Registers u = registers();
    States kept{};
    each<kGateBlocks>([&](int b) { u.store(kGates, widen(in.gates[b]), b); });
    each<kStates>([&](int i) {
      float dnow = i < kOutputs ? state[i] + widen(in.outputs[i]) : state[i];
      if (kGeneral && all_.blends) {
        Registers blend = registers(in.keys[i]);
        blend.store(grad(kNext), dnow);
        BlendGrad::run(blend);
        dnow = blend.load(kTo), kept[i] = blend.load(grad(kState));
      }
      u.store(grad(kNext + i), dnow), u.store(kSaved + i, widen(in.saved[i]));
    });
    Cell::Backward::for_each([&](auto stage) { decltype(stage)::run(u); });

    const bool live = in.flag & kLive;
    const auto if_live = [&](int slot, int b) { return live ? u.load(grad(slot), b) : 0; };
    GradOutput out{in.at};
    each<kStates>([&](int i) {
      const float direct = u.load(grad(kState + i));
      if (live) state[i] = kGeneral ? direct + kept[i] : direct;
    });
    each<kBlocks>([&](int b) {
      out.dinput[b] = if_live(kFromInput, b);
      out.dstate[b] = if_live(kSplitsGrads ? kFromState : kFromInput, b);
    });
    each<kVectorBlocks>([&](int b) { out.dvector[b] = if_live(kVector, b); });
    return out;
  }

  // With what the product of the step whose flag this is gives back to h.
  FASTRNN_DEVICE void finish(int flag, float dh, States& state) const {
    if (flag & kLive) state[0] += dh;
    if (flag & boundary_) state = {};
  }

  // Loads and stores. A row that has no position at a step reads the first one's, and writes
  // nothing.

  FASTRNN_DEVICE int position(int rank, int step) const {
    const bool exists = (rank < ranks_) & (unsigned(step) < unsigned(steps_));
    const int at = dense_batch_ ? int(unsigned(step) * dense_batch_ + rank)
                                : timeline_.packed_position(rank, exists ? step : 0);
    return exists ? at : -1;
  }

  FASTRNN_DEVICE int flag_at(int at) const { return at < 0 ? 0 : *advanced(flags_, at, 1); }

  FASTRNN_DEVICE float load_factor(int rank) const {
    return kGeneral && s_.factors.data && rank < ranks_ ? s_.factors.at<float>(rank)[unit_] : 1;
  }

  FASTRNN_DEVICE States load_state(int rank) const {
    States state{};
    if (rank < ranks_) each<kStates>([&](int i) { state[i] = state_of(rank, i); });
    return state;
  }

  FASTRNN_DEVICE void store_state(int rank, const States& state) const {
    if (rank < ranks_) each<kStates>([&](int i) { state_of(rank, i) = state[i]; });
  }

  FASTRNN_DEVICE Biases load_biases() const {
    Biases biases;
    each<kBlocks>([&](int b) {
      biases.ih[b] = load_param(s_.bias_ih, b), biases.hh[b] = load_param(s_.bias_hh, b);
      if (!kSplitsGrads) biases.ih[b] += biases.hh[b];  // the cell reads only the two sides' sum
    });
    return biases;
  }

  FASTRNN_DEVICE Input load_input(int rank, int step) const {
    const Place place = load_place(rank, step);
    return {place, load_blocks(from_input_.template at<float>(maximum(place.at, 0)), hidden_)};
  }

  FASTRNN_DEVICE GradInput load_grad_input(int rank, int step) const {
    const Place place = load_place(rank, step);
    const int at = maximum(place.at, 0);
    GradInput in{place, *gates_.template at<Gates>(at), {}, {}};
    each<kStates>([&](int i) {
      if (!kGeneral || saved_[i].exists) in.saved[i] = *saved_[i].template at<Stored>(at);
      if (i < kOutputs && outputs_[i].exists) in.outputs[i] = *outputs_[i].template at<Stored>(at);
    });
    return in;
  }

  FASTRNN_DEVICE void store(const Output& out) const {
    if (out.at < 0) return;
    each<kOutputs>([&](int i) {
      if (outputs_[i].exists) narrow(out.now[i], *outputs_[i].template at<Stored>(out.at));
    });
    if (!gates_.exists) return;
    Gates gates;
    each<kGateBlocks>([&](int b) { narrow(out.gates[b], gates[b]); });
    *gates_.template at<Gates>(out.at) = gates;
    each<kStates>([&](int i) {
      if (!kGeneral || saved_[i].exists) narrow(out.old[i], *saved_[i].template at<Stored>(out.at));
    });
    if (kGeneral && s_.operand.data) narrow(out.operand, s_.operand.at<Stored>(out.at)[unit_]);
  }

  FASTRNN_DEVICE void store(const GradOutput& out) const {
    if (out.at < 0) return;
    store_blocks<kBlocks>(dinput_.template at<Stored>(out.at), out.dinput);
    if (kSplitsGrads) store_blocks<kBlocks>(dstate_.template at<Stored>(out.at), out.dstate);
    if (kVectorBlocks && s_.vector)
      store_blocks<kVectorBlocks>(s_.dvector.at<Stored>(out.at) + unit_, out.dvector);
  }

  // Between them, a row's units bring into L2 what load_input or load_grad_input will read there.
  template <bool kBackward>
  FASTRNN_DEVICE void prefetch_input(unsigned at) const {
    if (at >= unsigned(timeline_.count)) return;
    if (!kBackward)
      return prefetch(advanced(from_input_.template at<float>(at), unit_, 4 * (kBlocks - 1)));
    prefetch(gates_.template at<Gates>(at));
    each<kStates>([&](int i) {
      if (!kGeneral || saved_[i].exists) prefetch(saved_[i].template at<Stored>(at));
      if (i < kOutputs && outputs_[i].exists) prefetch(outputs_[i].template at<Stored>(at));
    });
  }

  static FASTRNN_DEVICE Blocks load_blocks(const float* first, int hidden) {
    Blocks values;
    each<kBlocks>([&](int b) { values[b] = *block_of(first, hidden, b); });
    return values;
  }

 private:
  using Registers = RegisterUnit<Functions>;

  template <int kCount, class Body>
  static FASTRNN_DEVICE void each(const Body& body) {
    if constexpr (kCount > 0) each<kCount - 1>(body), body(kCount - 1);
  }

  template <class T>
  static FASTRNN_DEVICE T* block_of(T* first, int hidden, int block) {
    return block ? advanced(first, hidden, block * sizeof(T)) : first;
  }

  FASTRNN_DEVICE Registers registers() const {
    Registers u{{all_.activations}, kVectorBlocks && s_.vector};
    each<kVectorBlocks>([&](int b) { u.store(kVector, vector_[b], b); });
    return u;
  }

  FASTRNN_DEVICE Registers registers(std::uint64_t key) const {
    Registers u = registers();
    u.factor = RandomMask::bits(key, column_) >= all_.threshold ? all_.share : 0;
    return u;
  }

  FASTRNN_DEVICE Place load_place(int rank, int step) const {
    const int at = position(rank, step);
    Place place{at, flag_at(at), load_factor(rank), {}};
    if (kGeneral && all_.keys && at >= 0)
      each<kStates>([&](int i) { place.keys[i] = all_.keys[Index(at) * kStates + i]; });
    return place;
  }

  FASTRNN_DEVICE float load_param(Dense param, int block) const {
    return param ? read_element<float>(param.data, param.dtype, block * all_.hidden + unit_) : 0;
  }

  FASTRNN_DEVICE float& state_of(int rank, int i) const {
    return s_.states[i][Index(rank) * all_.hidden + unit_];
  }

  template <int kCount, class Blocks>
  FASTRNN_DEVICE void store_blocks(Stored* first, const Blocks& values) const {
    each<kCount>([&](int b) { narrow(values[b], *block_of(first, hidden_, b)); });
  }

  static FASTRNN_DEVICE int keep(int value) { return kPins ? pinned(value) : value; }

  // This unit's column of a value.
  struct Column : PositionRows {
    bool exists;
  };

  template <class T>
  FASTRNN_DEVICE Column column_of(PositionRows rows) const {
    return {{advanced(rows.data, keep(unit_), sizeof(T)), keep(rows.stride)},
            bool(keep(rows.data != nullptr))};
  }

  FASTRNN_DEVICE Values<Column, kStates> columns_of(const PositionRows* rows) const {
    Values<Column, kStates> columns;
    each<kStates>([&](int i) { columns[i] = column_of<Stored>(rows[i]); });
    return columns;
  }

  const SimpleSweeps& all_;
  const SimpleSweep& s_;
  const int unit_, ranks_;
  const std::uint32_t column_;  // in the masks
  const int boundary_, hidden_ = keep(all_.hidden);
  const Timeline& timeline_ = all_.timeline;
  const int steps_ = keep(timeline_.steps);
  const int dense_batch_ = keep(timeline_.offsets ? 0 : timeline_.batch);
  const std::uint8_t* const flags_ = advanced(timeline_.flags, keep(0), 1);
  float vector_[kVectorBlocks + 1] = {};
  const Column from_input_ = column_of<float>(s_.from_input);
  const Column gates_ = column_of<Gates>(s_.gates);
  const Column dinput_ = column_of<Stored>(s_.dinput), dstate_ = column_of<Stored>(s_.dstate);
  const Values<Column, kStates> saved_ = columns_of(s_.saved), outputs_ = columns_of(s_.outputs);
};

template <class Cell, class Stored>
using GeneralUnit = SimpleUnit<Cell, GeneralFunctions<float, float>, Stored, false>;

template <class Cell, class Stored, bool kPins>
using PlainUnit = SimpleUnit<Cell, StandardFunctions<float>, Stored, kPins>;

// Calls visit(Cell{}) with the cell of the program's SimpleStep.
template <class Visitor>
void visit_cell(const Program& program, const Visitor& visit) {
  Cells::visit(program.simple->cell, [&](auto cell) {
    if constexpr (decltype(cell)::kHasOneProduct) visit(cell);
  });
}

}  // namespace fastrnn::cuda
