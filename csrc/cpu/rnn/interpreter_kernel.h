// Runs an interpreted stage. A register holds a whole tile of rows and units, so that choosing an
// instruction costs little beside running it, and all the registers together stay in L1.
#pragma once

#include "cpu/rnn/jobs.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/math.h"

namespace fastrnn::cpu {
namespace {

constexpr Index kRegisterVectors = (16 << 10) / kVectorBytes;  // in all the registers
static_assert(kRegisterVectors >= kMaxRegisters);

template <class T, int kOperation>
void compute_each(Vec<T>* to, const Vec<T>* a, const Vec<T>* b, const Vec<T>* c, Index count) {
  _Pragma("GCC unroll 2") for (Index i = 0; i < count; ++i) to[i] =
      compute(Operation(kOperation), a[i], b[i], c[i]);
}

template <class T, class = std::make_integer_sequence<int, kArithmetic>>
constexpr int kComputeEach = 0;
template <class T, int... kOperation>
constexpr decltype(&compute_each<T, 0>)
    kComputeEach<T, std::integer_sequence<int, kOperation...>>[] = {compute_each<T, kOperation>...};

// Everything but arithmetic, on one register.
template <class T>
FASTRNN_INLINE void move(const Instruction& it, const StageContext<T>& context,
                         const Cursor& cursor, const Area tile, Vec<T>* own) {
  const auto for_each = [&](const auto& start_row) FASTRNN_INLINE_LAMBDA {
    for (Index row = tile.row; row < tile.row + tile.rows; ++row) {
      const auto body = start_row(row);
      for_each_vector<T>(tile.columns,
                         [&](Index j, Index n) FASTRNN_INLINE_LAMBDA { body(*own++, j, n); });
    }
  };
  const auto fill = [&](const auto& number) FASTRNN_INLINE_LAMBDA {
    for_each([&](Index row) FASTRNN_INLINE_LAMBDA {
      return [all = splat<T>(number(row))](Vec<T>& to, Index, Index)
                 FASTRNN_INLINE_LAMBDA { to = all; };
    });
  };
  if (it.operation == Operation::kDraw) {
    const RandomMask mask(it.mask, context.seed, it.layer);
    return for_each([&](Index row) FASTRNN_INLINE_LAMBDA {
      const Position at = cursor.positions[row];
      return [&, drawn = RowMask<T>(mask, {at.row, it.each_step ? at.step : 0})](Vec<T>& to,
                                                                                 Index j, Index)
                 FASTRNN_INLINE_LAMBDA { to = drawn.factors(it.column + tile.column + j); };
    });
  }
  const View<T>& view = context.views[it.value];
  if (!view.data) {
    if (it.operation != Operation::kStore) fill([number = T(it.number)](Index) { return number; });
    return;
  }
  const Rows<T> rows = view.at(cursor).from(0, it.column), part = rows.from(0, tile.column);
  if (it.operation == Operation::kSpread) return fill([&](Index row) { return *rows[row]; });
  if (it.operation == Operation::kLoad) {
    return for_each([&](Index row) FASTRNN_INLINE_LAMBDA {
      return [from = part[row]](Vec<T>& to, Index j, Index n)
                 FASTRNN_INLINE_LAMBDA { to = load(from + j, n); };
    });
  }
  for_each([&](Index row) FASTRNN_INLINE_LAMBDA {
    return [to = part[row]](Vec<T>& from, Index j, Index n)
               FASTRNN_INLINE_LAMBDA { store(to + j, from, n); };
  });
}

template <class T>
void interpret(const StageJob<T>& job, const Cursor& cursor, const Area& area) {
  alignas(kCacheLine) Vec<T> registers[kRegisterVectors];
  const Index room = kRegisterVectors / job.registers;
  const Index columns = smaller(area.columns, room * kLanes<T>);
  const Index rows = room / ceil_div(columns, kLanes<T>);
  const Index end_row = area.row + area.rows, end_column = area.column + area.columns;
  for (Index row = area.row; row < end_row; row += rows) {
    for (Index column = area.column; column < end_column; column += columns) {
      const Area tile = Area{row, rows, column, columns}.within(end_row, end_column);
      const Index count = tile.rows * ceil_div(tile.columns, kLanes<T>);
      const auto at = [&](int i) FASTRNN_INLINE_LAMBDA { return registers + i * count; };
      for (const Instruction* it = job.code; it < job.code_end; ++it) {
        if (int(it->operation) < kArithmetic) {
          kComputeEach<T>[int(it->operation)](at(it->to), at(it->a), at(it->b), at(it->c), count);
        } else {
          move(*it, *job.context, cursor, tile,
               at(it->operation == Operation::kStore ? it->a : it->to));
        }
      }
    }
  }
}

}  // namespace
}  // namespace fastrnn::cpu
