// A weight matrix as the right-hand side of products, packed or where it lies.
#pragma once

#include "cpu/runtime/executor.h"
#include "cpu/runtime/memory.h"

namespace fastrnn::cpu {

template <class T>
T* as(const void* data) {
  return static_cast<T*>(const_cast<void*>(data));
}

// input·matrix + bias, for a matrix of `depth` rows and `blocks` blocks of `units` columns. In the
// result, blocks lie a whole number of vectors apart.
template <class T>
class Linear {
 public:
  Linear() = default;
  // If `exact`, other numbers follow the result's last unit at once.
  Linear(Matrix<T> matrix, const void* bias, int blocks, Index units, Index depth,
         bool exact = false)
      : matrix_(matrix),
        bias_(as<T>(bias)),
        blocks_(blocks),
        exact_(exact),
        units_(units),
        depth_(depth),
        pitch_(units),
        all_columns_(blocks == 1 || units * sizeof(T) % kCacheLine == 0 ? blocks * units : 0) {}

  // For a matrix that holds halves. It cannot be packed, and takes kFewRows rows at most.
  void read_as(DType stored) { stored_ = stored, all_columns_ = 0; }

  Index units() const { return units_; }
  const Matrix<T>& matrix() const { return matrix_; }
  T* bias() const { return bias_; }
  Index all_columns() const { return all_columns_; }

  // As a table, each of the matrix's rows lies in one piece, with the bias added, for look_up.
  void pack(const Executor<T>& executor, Arena& arena, bool as_table = false) {
    const Kernels<T>& kernels = executor.kernels;
    const Index pitch = kernels.pad(units_), columns = blocks_ * pitch;
    if (!as_table) choose_integers(executor, arena);
    const Matrix<T> packed = as_table
                                 ? kernels.operand(arena.rows<T>(depth_, kernels.stride(columns)))
                                 : empty_strips(kernels, columns, arena);
    T* bias = bias_ ? arena.array<T>(columns) : nullptr;
    // Tiled as the steps will be, so each core packs what it is going to read.
    executor.tile(1, units_, blocks_ * depth_ * kPackCost, [&](Area area) {
      for (int block = 0; block < blocks_; ++block) {
        const Index from = block * units_ + area.column, to = block * pitch + area.column;
        pack_columns(kernels, packed.from(0, to, kernels.lanes),
                     matrix_.from(0, from, kernels.lanes), area.columns);
        if (bias) kernels.copy({1, area.columns, Rows<T>{bias + to}, Rows<T>{bias_ + from}});
      }
    });
    if (as_table && bias) {
      executor.copy({depth_, columns, Rows<T>{packed.data, packed.stride}, Rows<T>{bias}, true});
    }
    matrix_ = packed;
    bias_ = bias;
    pitch_ = pitch;
    all_columns_ = exact_ ? units_ : columns;  // whole vectors are faster, and there is room now
  }

  // Computes an area of rows and units in every block. `adds` puts the output in the bias's place.
  FASTRNN_INLINE void apply(const Kernels<T>& kernels, Rows<T> input, Rows<T> output, bool adds,
                            Area area, CacheHints<T> hints = {}) const {
    const Rows<T> a{input[area.row], input.stride}, c{output[area.row], output.stride};
    hints.weights = blocks_ * area.columns * depth_;
    if constexpr (kMayRound) {
      if (integers_) return apply_integers(kernels, a, c, adds, area, hints);
    }
    if (area.columns == units_ && all_columns_) {
      return kernels.multiply({area.rows, all_columns_, depth_, a, matrix_, c,
                               adds ? c : Rows<T>{bias_}, false, hints});
    }
    const Index pitch = kernels.pad(units_);
    const Index columns = pitch_ == pitch && !exact_ ? kernels.pad(area.columns) : area.columns;
    for (int i = 0; i < blocks_; ++i) {
      const int block = hints.descending ? blocks_ - 1 - i : i;
      const Index column = block * pitch_ + area.column;
      const Rows<T> result = c.from(0, block * pitch + area.column);
      Product<T> product{area.rows,
                         columns,
                         depth_,
                         a,
                         matrix_.from(0, column, kernels.lanes),
                         result,
                         adds ? result : Rows<T>{bias_}.from(0, column),
                         false,
                         hints};
      if (is_half(stored_)) {
        product.b.data = as<T>(as<std::uint16_t>(matrix_.data) + (product.b.data - matrix_.data));
        kernels.multiply_halves(product, stored_);
      } else {
        kernels.multiply(product);
      }
    }
  }

  void apply(const Executor<T>& executor, Rows<T> input, Rows<T> output, Index rows) const {
    executor.tile(rows, units_, blocks_ * depth_,
                  [&](Area area) { apply(executor.kernels, input, output, false, area); });
  }

  // The same for one-hot inputs.
  void look_up(const Executor<T>& executor, const Position* tokens, Rows<T> output,
               Index rows) const {
    const Index pitch = executor.kernels.pad(units_);
    if (matrix_.layout == Matrix<T>::kStrips) {
      return executor.copy(
          {rows, blocks_ * pitch, output, {Rows<T>{matrix_.data, matrix_.stride}, tokens}});
    }
    executor.spread(rows, blocks_ * units_ * kGatherCost, [&](Index first, Index count) {
      for (Index row = first; row < first + count; ++row) {
        for (int block = 0; block < blocks_; ++block) {
          for (Index unit = 0, i = block * units_; unit < units_; ++unit, ++i) {
            output[row][block * pitch + unit] =
                matrix_.data[i * depth_ + tokens[row].row] + (bias_ ? bias_[i] : 0);
          }
        }
      }
    });
  }

 private:
  static constexpr Index kPackCost = 4, kGatherCost = 64;  // multiply-adds per element
  static constexpr bool kMayRound = std::is_same_v<T, float>;

  void choose_integers(const Executor<T>& executor, Arena& arena) {
    const IntegerKernels* integers = executor.kernels.integers;
    const Index columns = blocks_ * units_;
    if (!integers || depth_ < kMinIntegerDepth || columns < kMinIntegerColumns) return;
    if constexpr (kMayRound) {
      if (integers->balance) {
        float* balance = arena.array<float>(depth_);
        executor.tile(1, depth_, columns * kPackCost, [&](Area area) {
          integers->balance(matrix_.from(area.column, 0, executor.kernels.lanes), area.columns,
                            columns, balance + area.column);
        });
        if (!is_balanced(balance, depth_)) return;
        balance_ = balance;
        unrounded_ = matrix_;
      }
    }
    integers_ = integers;
  }

  // An odd number of rows keeps strips out of each other's cache sets.
  Matrix<T> empty_strips(const Kernels<T>& kernels, Index columns, Arena& arena) const {
    const auto layout = integers_ ? Matrix<T>::kIntegers : kernels.packed_layout;
    Index rows = layout == Matrix<T>::kStrips ? depth_ : ceil_div(depth_, kernels.per_element());
    if (integers_) rows += ceil_div(rows, kDepthBlock) * kScaleElements;
    const Rows<T> strips =
        arena.rows<T>(ceil_div(columns, kernels.lanes), (rows | 1) * kernels.lanes);
    return {strips.data, layout, kernels.lanes, strips.stride};
  }

  void pack_columns(const Kernels<T>& kernels, Matrix<T> to, Matrix<T> from, Index columns) const {
    if constexpr (kMayRound) {
      if (integers_) return integers_->pack(to, from, depth_, columns, balance_);
    }
    kernels.pack(to, from, depth_, columns);
  }

  void apply_integers(const Kernels<T>& kernels, Rows<T> a, Rows<T> output, bool adds, Area area,
                      const CacheHints<T>& hints) const {
    const bool whole = area.columns == units_;
    const Index columns = whole ? all_columns_ : exact_ ? area.columns : kernels.pad(area.columns);
    const Rows<T> c = output.from(0, area.column);
    integers_->multiply(
        {{area.rows, columns, depth_, a, matrix_.from(0, area.column, kernels.lanes), c,
          adds ? c : Rows<T>{bias_}.from(0, area.column), false, hints},
         balance_,
         {unrounded_.from(0, area.column, kernels.lanes), area.columns, blocks_, units_},
         whole ? 1 : blocks_,
         pitch_});
  }

  Matrix<T> matrix_;
  T* bias_ = nullptr;
  const IntegerKernels* integers_ = nullptr;  // if the matrix is packed for them
  const float* balance_ = nullptr;
  Matrix<T> unrounded_;
  DType stored_ = kDTypeOf<T>;
  int blocks_ = 0;
  bool exact_ = false;
  Index units_ = 0, depth_ = 0;
  Index pitch_ = 0;        // between blocks of matrix_ and bias_
  Index all_columns_ = 0;  // of one product for all the blocks, if they lie as in the result
};

}  // namespace fastrnn::cpu
