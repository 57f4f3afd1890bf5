// A sweep's parameters in the forms that its phases read.
#pragma once

#include "core/layers.h"
#include "cpu/gemm/linear.h"
#include "cpu/rnn/layout.h"

namespace fastrnn::cpu {

struct Packing {
  bool hoisted, step;     // which products' weights are packed
  bool lasting;           // nothing may point into the caller's arrays afterwards
  bool few_rows = false;  // no product has more than kFewRows, so halves can stay where they lie
};

// It owns nothing: all that it needs lies in the arena.
template <class T>
struct Weights {
  T** params = nullptr;
  Linear<T>* linears = nullptr;  // for the pass's products, in the order in which they run

  Weights() = default;
  Weights(const Program& program, const Pass& pass, std::span<const Dense> given,
          bool with_input_grad, Packing packing, const Executor<T>& executor, Arena& arena)
      : params(arena.array<T*>(given.size())), linears(arena.array<Linear<T>>(pass.products)) {
    const bool keeps_halves = packing.few_rows && !packing.hoisted && !packing.step;
    const auto stored = [&](int i) {
      const bool kept = keeps_halves && program.params[i].columns && i != program.table;
      return kept ? given[i].dtype : kDTypeOf<T>;
    };
    // Rows in lanes read small weights unpacked, and the outliers among 16-bit values read any.
    const IntegerKernels* integers = executor.kernels.integers;
    const auto stays_in_use = [&](const Param& param) {
      return !param.columns || param.is_read_by_stages || param.size() <= kMaxLaneWeights ||
             (integers && integers->balance);
    };
    Arena until_packed;
    for (int i = 0; i < int(given.size()); ++i) {
      const Param& param = program.params[i];
      const bool copied = given[i].dtype != stored(i) || param.is_read_by_stages ||
                          (packing.lasting && stays_in_use(param));
      Arena& home = packing.lasting && !stays_in_use(param) ? until_packed : arena;
      params[i] =
          copied ? padded_copy(given[i], param.size(), executor, home) : as<T>(given[i].data);
    }
    Linear<T>* linear = linears;
    for (const auto* phases : {&pass.before, &pass.step, &pass.after}) {
      const bool packs = phases == &pass.step ? packing.step : packing.hoisted;
      for (const Phase& phase : *phases) {
        if (!phase.is_product()) continue;
        *linear = linear_of(program, phase, stored(phase.weight), executor.kernels);
        if (is_half(stored(phase.weight))) linear->read_as(stored(phase.weight));
        if (packs && (with_input_grad || phases != &pass.after)) {
          linear->pack(executor, arena, program.looks_up(phase));
        }
        ++linear;
      }
    }
  }

 private:
  static T* padded_copy(Dense from, Index size, const Executor<T>& executor, Arena& arena) {
    T* copy = arena.array<T>(size + executor.kernels.lanes);
    executor.copy({1, size, Rows<T>{copy}, {from.rows(0), nullptr}});
    return copy;
  }

  Linear<T> linear_of(const Program& program, const Phase& phase, DType stored,
                      const Kernels<T>& kernels) const {
    const Value &from = program.values[phase.slots[kFrom]], &to = program.values[phase.slots[kTo]];
    const Index columns = program.params[phase.weight].columns;
    T* weight = as<T>(as<char>(params[phase.weight]) + phase.first_row * columns * size_of(stored));
    if (phase.op == Op::kBackProduct) {
      return {{weight, Matrix<T>::kRowMajor, columns}, nullptr, 1, columns, from.width()};
    }
    const Matrix<T> transposed{weight, Matrix<T>::kColumnMajor, columns};
    T* bias = phase.bias == kNone ? nullptr : params[phase.bias] + phase.first_row;
    const bool joined = Layout<T>{kernels}.joins(program.values[program.root(phase.slots[kTo])]);
    if (joined) return {transposed, bias, 1, to.width(), columns, to.whole != 0};
    return {transposed, bias, to.blocks, to.units, columns};
  }
};

}  // namespace fastrnn::cpu
