// Compiled once per instruction set. FASTRNN_TABLE names the one symbol that each object exports.
#include "cpu/gemm/halves_kernel.h"
#include "cpu/loss/softmax_kernel.h"
#include "cpu/rnn/interpreter_kernel.h"
#include "cpu/rnn/lanes_kernel.h"
#include "cpu/rnn/norm_kernel.h"
#include "cpu/rnn/sequence_kernel.h"
#include "cpu/simd/hash.h"
#include "cpu/simd/peak.h"
#include "cpu/train/train_kernel.h"

namespace fastrnn::cpu {
namespace {

template <class T>
constexpr Kernels<T> make_kernels() {
  Kernels<T> kernels{kLanes<T>,      copy<T>,    pack<T>,    multiply<T>, norm<T>, norm_grad<T>,
                     column_dots<T>, softmax<T>, hash_words, burn<T>,     {}};
  Stages::for_each([&]<class Stage>(Stage) {
    auto& variants = kernels.stages[Stages::index_of<Stage>()];
    variants[0] = run_stage<Stage, T, StandardFunctions<Vec<T>>>;
    variants[1] = run_stage<Stage, T, GeneralFunctions<Vec<T>, T>>;
  });
  if constexpr (sizeof(T) == 4) {
    kernels.lane_copy = lane_copy<T>, kernels.lane_sums = lane_sums<T>;
    kernels.multiply_halves = multiply_halves;
    Cells::for_each([&]<class Cell>(Cell) {
      if constexpr (Cell::kHasOneProduct) {
        kernels.sequences[Cells::index_of<Cell>()] = run_sequence<Cell, T>;
      }
    });
  }
  kernels.interpret = interpret<T>, kernels.row_sums = row_sums<T>;
  kernels.evaluate = evaluate<T>;
  kernels.train = kTrainKernels<T>;
  return kernels;
}

}  // namespace

// Constant-initialised, so loading the library runs none of this object's instructions.
extern constexpr KernelTable FASTRNN_TABLE{make_kernels<float>(), make_kernels<double>()};

}  // namespace fastrnn::cpu
