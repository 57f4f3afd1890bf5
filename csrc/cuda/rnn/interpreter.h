// The kernel that runs the phases of an interpreted program, but for its sums over positions and
// cuBLAS's part of its products. A block takes one row, since a phase may read any column that the
// one before it wrote.
#pragma once

#include "cuda/rnn/phases.h"

namespace fastrnn::cuda {

template <class T>
struct Interpret : PhaseList<T> {
  const Instruction* code;

  FASTRNN_DEVICE void operator()() const {
    this->for_each_item([&](const DevicePhase<T>& phase, const PhaseRow<T>& row, int flag) {
      if (phase.op == Op::kRowSum) {
        const T sum = row_sum<T>(row, [&](int i) { return row.get(kFrom, i); });
        if (thread_index() == 0) element(row, phase.slots[kTo], 0) = row.live ? sum : 0;
      } else {
        for (int unit = thread_index(); unit < phase.units; unit += block_threads()) {
          if (phase.op == Op::kInterpreted) {
            run_code(phase, row, unit);
          } else if (phase.op == Op::kCarry) {
            this->carry(row, flag, unit);
          } else {
            T& sum = element(row, phase.slots[kTo], unit);
            sum = row.live ? sum + (phase.bias ? phase.bias[unit] : 0) : 0;
          }
        }
      }
      sync_block();  // the next phase may read any of that
    });
  }

  static FASTRNN_DEVICE T& element(const PhaseRow<T>& row, Id value, int column) {
    return row.views[value].template row<T>(row.rank, row.position)[column];
  }

  // A padded step leaves zeros everywhere, for the products and the sums.
  FASTRNN_DEVICE void run_code(const DevicePhase<T>& phase, const PhaseRow<T>& row,
                               int unit) const {
    T registers[kMaxRegisters];
    for (int i = phase.first_instruction; i < phase.end_instruction; ++i) {
      const Instruction& it = code[i];
      const bool present = row.views[it.value].data;
      const int column = it.column + (it.operation == Operation::kSpread ? 0 : unit);
      if (int(it.operation) < kArithmetic) {
        registers[it.to] = compute(it.operation, registers[it.a], registers[it.b], registers[it.c]);
      } else if (it.operation == Operation::kStore) {
        if (present) element(row, it.value, column) = row.live ? registers[it.a] : 0;
      } else if (it.operation == Operation::kDraw) {
        const Position at = this->timeline.places[row.position];
        const RandomMask mask(it.mask, *this->seed, it.layer);
        registers[it.to] = factor_of<T>(mask, mask.key(at.row, it.each_step ? at.step : 0), column);
      } else {
        registers[it.to] = present ? element(row, it.value, column) : T(it.number);
      }
    }
  }
};

}  // namespace fastrnn::cuda
