// The contract between the pointwise mathematics and the drivers of every back end.
//
// A stage is a stateless struct with a function run(u). The driver calls it for each unit `u` of
// each row: a SIMD vector of units on the CPU, a single one on a GPU. A stage sees values, never
// pointers, and must not branch on them. A unit offers
//
//   u.load(slot, block), u.store(slot, value, block)   its element in a block of H of some value
//   u.has(slot)                                        whether this call has that value at all
//   u.mask()                                           its factor in a mask, with kUsesMask
//   u.gate(x), u.activation(x) and their gradients     see activations.h
//
// and the program says which value stands in each slot.
#pragma once

#include "cells/list.h"

namespace fastrnn {

inline constexpr int kMaxCellStates = 4;

enum Slot {
  kFromInput,  // W_ih·x + b_ih
  kFromState,  // W_hh·h + b_hh
  kGates,      // whatever the gradient needs besides the old states; absent in inference
  kOutput,     // a second home for the new h; may be absent
  kInner,      // what a cell passes to a phase between two of its stages, or gets back
  kVector,     // a parameter with values for each unit
  kState,      // + i: state i as it came into the step; h is the first
  kNext = kState + kMaxCellStates,  // + i: as it leaves
  kSaved = kNext + kMaxCellStates,  // + i: the tape's copy of kState + i; may be absent
  kFirstGrad = kSaved + kMaxCellStates,
  // Phases that are no cell's.
  kFrom = 2 * kFirstGrad,
  kTo,
  kAddend,
  kOther,
  kSlots
};

FASTRNN_INLINE constexpr int grad(int slot) { return kFirstGrad + slot; }

// Products and sums read these gradients across their blocks, so no padding lies between those.
FASTRNN_INLINE constexpr bool is_unpadded(int slot) {
  return slot == grad(kFromInput) || slot == grad(kFromState) || slot == grad(kVector);
}

template <class Unit>
FASTRNN_INLINE auto load_or_zero(const Unit& u, int slot) {
  return u.has(slot) ? u.load(slot) : decltype(u.load(slot)){};
}

template <class Unit, class V>
FASTRNN_INLINE void store_if_wanted(Unit& u, int slot, V value) {
  if (u.has(slot)) u.store(slot, value);
}

// What most cells do.

template <class Unit>
FASTRNN_INLINE auto preactivation(const Unit& u, int block) {
  return u.load(kFromInput, block) + u.load(kFromState, block);
}

template <class Unit, class V>
FASTRNN_INLINE void finish_step(Unit& u, V h) {
  if (u.has(kSaved)) u.store(kSaved, u.load(kState));
  u.store(kNext, h);
  store_if_wanted(u, kOutput, h);
}

template <class Unit>
FASTRNN_INLINE auto upstream_grad(const Unit& u) {
  return u.load(grad(kNext)) + load_or_zero(u, grad(kOutput));
}

// A cell overrides those that differ, and adds kName, Forward and Backward: the lists of its
// stages.
struct CellDefaults {
  static constexpr int kBlocks = 1;             // of H rows in each weight matrix
  static constexpr int kGateBlocks = 1;         // in kGates
  static constexpr int kVectorBlocks = 0;       // in kVector
  static constexpr int kStates = 1;             // each has a letter in kStateNames
  static constexpr bool kSplitsGrads = false;   // kFromState's gradient is not kFromInput's
  static constexpr bool kHasOneProduct = true;  // its step is a single product, and then its stages
  static constexpr const char* kStateNames = "h";
  // Stages that need another phase between them and the rest.
  using Extra = List<>;
};

}  // namespace fastrnn
