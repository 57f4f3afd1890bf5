// The leaf routines of the CPU back end, as a table of function pointers. cpu/simd/ and the files
// named *_kernel are compiled into one table per instruction set; everything else is compiled once
// and calls through it.
#pragma once

#include "cpu/gemm/product.h"
#include "cpu/rnn/jobs.h"
#include "cpu/train/jobs.h"

namespace fastrnn::cpu {

// to = from, or to += from. Touches exactly `width` elements of each row. Either side may be
// halves.
struct Copy {
  Index rows, width;
  GatheredRows to, from;  // no source means zeros
  bool add = false;
  const RandomMask* mask = nullptr;     // scales the source
  const Position* positions = nullptr;  // these two place the block in the mask
  Index first_column = 0;
};

// losses[i] is row i's cross-entropy; grads[i], if given, is scales[i] times its gradient.
template <class T>
struct Softmax {
  Index rows, classes;
  GatheredRows logits, grads;  // may be the same rows
  const Index* targets;
  const T* scales;
  T smoothing;
  T* losses;
  // From one class to the next. Unless both are 1, `scratch` must hold a vector for each class.
  Index logit_stride = 1, grad_stride = 1;
  T* scratch = nullptr;
};

enum class Function { kExp, kLog, kSigmoid, kTanh };

// Float32 products on weights that are packed as integers: see gemm/integer_kernel.h.
struct IntegerKernels {
  Index per_element = 0;
  void (*pack)(const Matrix<float>& to, const Matrix<float>& from, Index depth, Index columns,
               const float* balance);
  void (*multiply)(const IntegerProduct&);
  void (*balance)(const Matrix<float>& from, Index depth, Index columns, float* balance) = nullptr;
};

template <class T>
struct Kernels {
  Index lanes;
  void (*copy)(const Copy&);
  // Rewrites [depth, columns] of a row- or column-major operand as strips, or pairs.
  void (*pack)(const Matrix<T>& to, const Matrix<T>& from, Index depth, Index columns);
  void (*multiply)(const Product<T>&);
  void (*norm)(const Norm<T>&);
  void (*norm_grad)(const Norm<T>&);
  void (*column_dots)(const ColumnDots<T>&);
  void (*softmax)(const Softmax<T>&);
  std::uint64_t (*hash)(const std::uint32_t* words, Index count);
  // Runs independent multiply-adds from registers and returns how many operations that was.
  double (*burn)(Index rounds);
  StageKernel<T> stages[Stages::kSize][2];  // with the standard functions, and the general ones
  typename Matrix<T>::Layout packed_layout = Matrix<T>::kStrips;  // what multiply likes best
  void (*sequences[Cells::kSize])(const SequenceJob<T>&, const Cursor&) = {};
  StageKernel<T> interpret = nullptr;
  void (*row_sums)(Index rows, Index width, Rows<T> from, Rows<T> to) = nullptr;
  void (*lane_copy)(const LaneCopy<T>&) = nullptr;
  void (*lane_sums)(const LaneSums<T>&) = nullptr;
  // For up to kFewRows rows, and a row- or column-major b that holds halves of that type.
  void (*multiply_halves)(const Product<T>&, DType) = nullptr;
  const IntegerKernels* integers = nullptr;  // for the weights that suit them
  Index stack_bytes = 192 << 10;  // enough for any call, most of it for multiply's panels
  // y = function(x), for measuring its error.
  void (*evaluate)(Function, const T* x, T* y, Index count) = nullptr;
  TrainKernels<T> train = {};

  // The stride for scratch rows of n elements: whole vectors, and never a multiple of 512 bytes,
  // which would crowd a column's elements into a few cache sets.
  Index stride(Index n) const {
    const Index padded = pad(n);
    return padded * sizeof(T) % 512 ? padded : padded + kCacheLine / Index(sizeof(T));
  }
  Index pad(Index n) const { return (n + lanes - 1) & -lanes; }
  // The weights that one element holds, once they are packed.
  Index per_element() const {
    return integers ? integers->per_element : packed_layout == Matrix<T>::kPairs ? 2 : 1;
  }
  // Scratch rows as the right-hand side of a product.
  Matrix<T> operand(Rows<T> rows) const {
    return {rows.data, Matrix<T>::kStrips, rows.stride, lanes};
  }
};

struct KernelTable {
  Kernels<float> float32;
  Kernels<double> float64;
};

struct IntegerTable {
  IntegerKernels int16, int8;
  void (*multiply_int16)(const Product<float>&);  // replaces multiply
};

// What replaces AVX-512's float32 pack and multiply where operands may be rounded to bfloat16.
void pack_bf16(const Matrix<float>& to, const Matrix<float>& from, Index depth, Index columns);
void multiply_bf16(const Product<float>& job);
// Weights up to this size stay in a core's L2, beside the rest.
extern const Index kCachedBytes;

extern const KernelTable kTable_avx512, kTable_avx2, kTable_baseline;
extern const IntegerTable kTable_avx512_vnni, kTable_avx_vnni, kTable_avx2_integers, kTable_dotprod;

}  // namespace fastrnn::cpu
