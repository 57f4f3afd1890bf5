// Which instruction set's kernels run.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "core/stack.h"
#include "cpu/runtime/kernels.h"
#include "cpu/runtime/plan.h"

namespace fastrnn::cpu {

// The sets that this processor can run, best first.
std::vector<std::string> available_isas();
// Uses the best available set that is no higher than `cap`. Throws on an unknown name.
void set_isa(const std::string& cap);
std::string current_isa();
const KernelTable& current_table();

template <class T>
const Kernels<T>& current_kernels() {
  if constexpr (std::is_same_v<T, float>) {
    return current_table().float32;
  } else {
    return current_table().float64;
  }
}

// The current set's fastest float32 kernels whose products are at least that precise.
const Kernels<float>& rounding_kernels(Precision precision);

// For products of about that depth.
template <class T>
const Kernels<T>& kernels_for(Precision precision, Index depth) {
  if constexpr (std::is_same_v<T, float>) {
    // In narrower layers, rounding takes longer than the products that it would speed up.
    if (precision != Precision::kHighest && depth >= kMinIntegerDepth)
      return rounding_kernels(precision);
  }
  return current_kernels<T>();
}

template <class T>
const Kernels<T>& kernels_for(const Stack& stack) {
  return kernels_for<T>(stack.precision, stack.first.units);
}

template <class T>
Machine machine_of(const Kernels<T>& kernels, int threads) {
  return {threads, kCachedBytes, kernels.per_element(), kernels.lanes};
}

// The multiply-add peak of the current set on the current threads, in GFLOP/s.
double measure_peak(DType dtype);

}  // namespace fastrnn::cpu
