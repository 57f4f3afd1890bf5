// Runs an interpreted stage. A register stands for a whole tile of rows and units, so that choosing
// an instruction costs little beside running it, and all the registers together stay in L1. Where
// it can, a register points at a value's own memory, and then a load or a store copies nothing.
#pragma once

#include "cpu/rnn/jobs.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/math.h"

namespace fastrnn::cpu {
namespace {

constexpr Index kRegisterVectors = (16 << 10) / kVectorBytes;  // in all the registers
static_assert(kRegisterVectors >= kMaxRegisters);

// `width` is a whole number of vectors.
template <class T, int kOperation>
void compute_tile(const Rows<T>& result, const Instruction& it, const Rows<T>* registers,
                  Index rows, Index width) {
  Rows<T> to = result, a = registers[it.a], b = registers[it.b], c = registers[it.c];
  do {
    Index j = 0;
    do
      store(to.data + j,
            compute(Operation(kOperation), load(a.data + j), load(b.data + j), load(c.data + j)));
    while ((j += kLanes<T>) < width);
    to.data += to.stride, a.data += a.stride, b.data += b.stride, c.data += c.stride;
  } while (--rows);
}

template <class T, class = std::make_integer_sequence<int, kArithmetic>>
constexpr int kComputeTile = 0;
template <class T, int... kOperation>
constexpr decltype(&compute_tile<T, 0>)
    kComputeTile<T, std::integer_sequence<int, kOperation...>>[] = {compute_tile<T, kOperation>...};

template <class T>
class TileInterpreter {
 public:
  FASTRNN_INLINE TileInterpreter(const StageJob<T>& job, const Cursor& cursor, Area tile,
                                 T* scratch)
      : job_(job),
        cursor_(cursor),
        tile_(tile),
        width_(round_up(tile.columns, kLanes<T>)),
        scratch_(scratch) {}

  FASTRNN_INLINE void run() {
    for (const Instruction* it = job_.code; it < job_.code_end; ++it) {
      if (int(it->operation) >= kArithmetic) {
        it->operation == Operation::kStore ? store_tile(*it)
                                           : void(registers_[it->to] = fetch(*it));
        continue;
      }
      const Instruction* next = it + 1;
      const bool is_stored = next < job_.code_end && next->operation == Operation::kStore &&
                             next->a == it->to && width_ == tile_.columns && view(*next).data;
      const Rows<T> to = is_stored ? memory(*next, tile_.column) : own(*it);
      kComputeTile<T>[int(it->operation)](to, * it, registers_, tile_.rows, width_);
      registers_[it->to] = to;
      it += is_stored;
    }
  }

 private:
  FASTRNN_INLINE const View<T>& view(const Instruction& it) const {
    return job_.context->views[it.value];
  }

  FASTRNN_INLINE Rows<T> memory(const Instruction& it, Index column) const {
    return view(it).at(cursor_).from(tile_.row, it.column + column);
  }

  FASTRNN_INLINE Rows<T> own(const Instruction& it) const {
    return {scratch_ + it.to * tile_.rows * width_, width_};
  }

  // Calls vector(row, offset, n) for each of the register's vectors.
  template <class Vector>
  FASTRNN_INLINE Rows<T> fill(Rows<T> to, Index rows, const Vector& vector) const {
    const Index columns = tile_.columns;
    for (Index row = 0; row < rows; ++row) {
      for_each_vector<T>(columns, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
        store(to[row] + j, vector(row, j, n));
      });
    }
    return to;
  }

  FASTRNN_INLINE Rows<T> fetch(const Instruction& it) const {
    if (it.operation == Operation::kDraw) return draw(it);
    if (!view(it).data) {
      // One row serves them all. It is the last, which a result in this register overwrites last.
      const Vec<T> number = splat(T(it.number));
      return fill({own(it)[tile_.rows - 1], 0}, 1, [&](Index, Index, Index) { return number; });
    }
    if (it.operation == Operation::kSpread) {
      const Rows<T> from = memory(it, 0);
      return fill(own(it), tile_.rows, [&](Index row, Index, Index) { return splat(*from[row]); });
    }
    // Rows are padded to whole vectors.
    const Rows<T> from = memory(it, tile_.column);
    if (it.column + tile_.column + width_ <= round_up(view(it).pitch, kLanes<T>)) return from;
    return fill(own(it), tile_.rows,
                [&](Index row, Index j, Index n) { return load(from[row] + j, n); });
  }

  Rows<T> draw(const Instruction& it) const {
    const RandomMask mask(it.mask, job_.context->seed, it.layer);
    for (Index row = 0; row < tile_.rows; ++row) {
      const Position at = cursor_.positions[tile_.row + row];
      const RowMask<T> drawn(mask, {at.row, it.each_step ? at.step : 0});
      fill(own(it).from(row), 1,
           [&](Index, Index j, Index) { return drawn.factors(it.column + tile_.column + j); });
    }
    return own(it);
  }

  FASTRNN_INLINE void store_tile(const Instruction& it) const {
    if (!view(it).data) return;
    const Rows<T> to = memory(it, tile_.column), from = registers_[it.a];
    for (Index row = 0, rows = tile_.rows, columns = tile_.columns; row < rows; ++row) {
      for_each_vector<T>(columns, [&](Index j, Index n) FASTRNN_INLINE_LAMBDA {
        store(to[row] + j, load(from[row] + j), n);
      });
    }
  }

  const StageJob<T>& job_;
  const Cursor& cursor_;
  const Area tile_;
  const Index width_;
  T* const scratch_;
  union {  // which leaves them uninitialised
    Rows<T> registers_[kMaxRegisters];
  };
};

template <class T>
void interpret(const StageJob<T>& job, const Cursor& cursor, const Area& area) {
  alignas(kCacheLine) T scratch[kRegisterVectors * kLanes<T>];
  const Index room = int(kRegisterVectors) / job.registers;
  const Index columns = smaller(area.columns, room * kLanes<T>);
  const Index rows = int(room) / int(ceil_div(columns, kLanes<T>));
  const Index end_row = area.row + area.rows, end_column = area.column + area.columns;
  for (Index row = area.row; row < end_row; row += rows) {
    for (Index column = area.column; column < end_column; column += columns) {
      const Area tile = Area{row, rows, column, columns}.within(end_row, end_column);
      TileInterpreter<T>(job, cursor, tile, scratch).run();
    }
  }
}

}  // namespace
}  // namespace fastrnn::cpu
