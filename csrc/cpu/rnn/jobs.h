// A program's phases as the kernels receive them.
#pragma once

#include "core/mask.h"
#include "core/program.h"
#include "cpu/gemm/product.h"

namespace fastrnn::cpu {

// Where a sweep has got to. Each value's rows are counted in one of these ways.
struct Cursor {
  enum Counter {
    kInGroup,     // always 0
    kInSchedule,  // the first position
    kInChunk,
    kNowRows,  // a state has two sets of rows, which take turns
    kNextRows,
    kCounters
  };
  Index first[kCounters];
  const Position* positions;  // from the first on
};

// Where a value lives. If this call lacks it, all is zero.
template <class T>
struct View {
  T* data = nullptr;
  Index stride = 0, pitch = 0;  // between rows, and between blocks
  Cursor::Counter counter = Cursor::kInGroup;

  FASTRNN_INLINE Rows<T> at(const Cursor& cursor) const {
    return {data + cursor.first[counter] * stride, stride};
  }
};

// What all the stages of a sweep share.
template <class T>
struct StageContext {
  const View<T>* views;
  const RandomMask* masks;
  Activations activations;
  int direction;
  std::uint64_t seed = 0;
};

template <class T>
struct StageJob {
  const StageContext<T>* context;
  const Id* slots;
  int mask;
  Index units;
  const Instruction *code = nullptr, *code_end = nullptr;  // if it is interpreted
  int registers = 0;
};

template <class T>
using StageKernel = void (*)(const StageJob<T>&, const Cursor&, const Area&);

// The forward steps of one row, in a program with a SimpleStep and no option.
template <class T>
struct SequenceJob : StageJob<T> {
  Matrix<T> weight;  // in strips
  T* bias;
  Index columns;  // of the product
  Index steps;
  bool descending;
};

// In lanes, a value holds `rows` batch rows as [width, rows]. These two take a chunk of steps,
// whose values lie `rows` times the stride apart.

// Between that and one row for each position. Touches exactly `width` elements of those.
template <class T>
struct LaneCopy {
  Index steps, rows, width;
  Rows<T> lanes;
  GatheredRows positions;
  bool to_lanes;
};

// sums[m][n] = the sum over all positions of a's m-th times b's n-th, plus what it held if `add`.
template <class T>
struct LaneSums {
  Index steps, rows, a_width, b_width;
  Rows<T> a, b, sums;
  bool add;
};

// Layer norm. A saved row is the standardised row, followed by its inverse deviation.
template <class T>
struct Norm {
  Index rows, width;
  Rows<T> from, to;  // values, or gradients
  Rows<T> saved;     // absent in inference
  const T *gain, *bias;
};

}  // namespace fastrnn::cpu
