// All the steps of one narrow sequence in one loop. Finding each phase's operands and kernel would
// take as long as its arithmetic.
#pragma once

#include "cpu/gemm/tile_kernel.h"
#include "cpu/rnn/stage_kernel.h"

namespace fastrnn::cpu {
namespace {

// Vectors [first, first + kVectors) of h times the weights, plus the bias.
template <int kVectors, class T>
FASTRNN_INLINE void multiply_state(const SequenceJob<T>& job, const T* h, T* to, Index first) {
  constexpr int kSets = kSumsInFlight / kVectors;
  const T* weights = job.weight.data + first * job.weight.strip_stride;
  Vec<T> sums[kSets][kVectors] = {};
  const auto accumulate = [&](int set, Index k) FASTRNN_INLINE_LAMBDA {
    FASTRNN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[set][v] += h[k] * load(weights + v * job.weight.strip_stride + k * kLanes<T>);
    }
  };
  FASTRNN_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    if (job.bias) sums[kSets - 1][v] = load(job.bias + (first + v) * kLanes<T>);
  }
  Index k = 0;
  for (; k + kSets <= job.units; k += kSets) {
    FASTRNN_UNROLL
    for (int set = 0; set < kSets; ++set) accumulate(set, k + set);
  }
  FASTRNN_UNROLL
  for (int set = 0; set < kSets - 1; ++set) {
    if (k + set < job.units) accumulate(set, k + set);
  }
  FASTRNN_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    FASTRNN_UNROLL
    for (int set = kSets - 1; set > 0; --set) sums[(set - 1) / 2][v] += sums[set][v];
    store(to + (first + v) * kLanes<T>, sums[0][v]);
  }
}

template <class Cell, class T, int... kSlot>
FASTRNN_INLINE void run_steps(const SequenceJob<T> job, const Cursor& cursor,
                              std::integer_sequence<int, kSlot...>) {
  const auto resolve = [&](int slot) FASTRNN_INLINE_LAMBDA {
    const View<T>& view = job.context->views[job.slots[slot]];
    return Operand<T>{view.at(cursor).data, job.descending ? -view.stride : view.stride,
                      view.pitch};
  };
  Operand<T> operands[] = {resolve(kSlot)...};
  const auto advance = [&](int slot)
                           FASTRNN_INLINE_LAMBDA { operands[slot].data += operands[slot].stride; };
  VectorUnit<T, StandardFunctions<Vec<T>>> unit{{}, operands, 0, 0, kLanes<T>};
  const Index vectors = ceil_div(job.columns, kLanes<T>);

  for (Index step = 0; step < job.steps; ++step) {
    T *h = operands[kState].data, *product = operands[kFromState].data;
    Index v = 0;
    for (; v + 8 <= vectors; v += 8) multiply_state<8>(job, h, product, v);
    if (vectors & 4) multiply_state<4>(job, h, product, v), v += 4;
    if (vectors & 2) multiply_state<2>(job, h, product, v), v += 2;
    if (vectors & 1) multiply_state<1>(job, h, product, v);

    Cell::Forward::for_each([&]<class Stage>(Stage) FASTRNN_INLINE_LAMBDA {
      for (unit.column = 0; unit.column < job.units; unit.column += kLanes<T>) Stage::run(unit);
    });
    advance(kFromInput), advance(kGates), advance(kOutput);
    FASTRNN_UNROLL
    for (int i = 0; i < Cell::kStates; ++i) {
      T* const old = operands[kState + i].data;
      operands[kState + i].data = operands[kNext + i].data, operands[kNext + i].data = old;
      advance(kSaved + i);
    }
  }
}

template <class Cell, class T>
void run_sequence(const SequenceJob<T>& job, const Cursor& cursor) {
  run_steps<Cell>(job, cursor, std::make_integer_sequence<int, kSlots>{});
}

}  // namespace
}  // namespace fastrnn::cpu
