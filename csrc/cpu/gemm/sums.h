// The sums over positions that form the gradients of parameters.
#pragma once

#include "cpu/gemm/linear.h"

namespace fastrnn::cpu {

// Adds the share of `count` positions to dense gradients, skipping those that are null.
template <class T>
struct ChunkSums {
  const Executor<T>& executor;
  Index count;
  bool first;  // the first chunk overwrites

  // The sum that a program's phase describes.
  void add(const Program& program, const Phase& phase, T* total, Rows<T> from, Rows<T> other,
           const Position* tokens = nullptr) const {
    const Index width = program.values[phase.slots[kFrom]].width();
    const Index columns = program.params[phase.weight].columns;
    if (phase.op == Op::kColumnSum) return column_sums(total + phase.first_row, from, width, other);
    if (program.looks_up(phase)) return table(total, from, width, tokens);
    weight(total + phase.first_row * columns, from, width, other, columns);
  }

  void weight(T* total, Rows<T> doutput, Index outputs, Rows<T> input, Index inputs) const {
    if (!total) return;
    const Rows<T> sum{total, inputs};
    executor.multiply({outputs, inputs, count, doutput, executor.kernels.operand(input), sum,
                       first ? Rows<T>{} : sum, true});
  }

  // The same into halves, for the only chunk. Each piece is rounded while it is in the cache.
  void rounded_weight(GatheredRows total, Rows<T> doutput, Index outputs, Rows<T> input,
                      Index inputs) const {
    if (!total) return;
    executor.spread(outputs, count * inputs, [&](Index first, Index rows) {
      constexpr Index kPiece = 48;
      Arena arena;
      const Rows<T> sums = arena.rows<T>(kPiece, executor.kernels.stride(inputs));
      for (Index row = first; row < first + rows; row += kPiece) {
        const Index size = smaller(kPiece, first + rows - row);
        executor.kernels.multiply({size,
                                   inputs,
                                   count,
                                   doutput.from(0, row),
                                   executor.kernels.operand(input),
                                   sums,
                                   {},
                                   true});
        executor.kernels.copy({size, inputs, total.from(row), sums});
      }
    });
  }

  void column_sums(T* total, Rows<T> doutput, Index outputs, Rows<T> input) const {
    if (!total) return;
    by_columns(outputs, [&](Area area) {
      executor.kernels.column_dots(
          {count, area.columns, area.of(doutput), area.of(input), total + area.column, !first});
    });
  }

  void bias(T* total, Rows<T> doutput, Index outputs) const {
    column_sums(total, doutput, outputs, {});
  }

  // One padded row for each token. The table must start as zeros.
  void table(T* total, Rows<T> doutput, Index outputs, const Position* tokens) const {
    if (!total) return;
    // Added one by one, millions of rows would lose percents, so each token's are summed first.
    // A hash table numbers the distinct tokens: a sort would cost as much as a narrow layer.
    Arena arena;
    const Index buckets = 8 * count;
    auto* numbers = arena.array<std::int32_t>(buckets);
    for (Index i = 0; i < buckets; ++i) numbers[i] = -1;
    Position *distinct = arena.array<Position>(count), *picks = arena.array<Position>(count);
    std::int32_t found = 0;
    for (Index i = 0; i < count; ++i) {
      Index at = Index(std::uint32_t(tokens[i].row) * 0x9E3779B1u) * buckets >> 32;
      while (numbers[at] >= 0 && distinct[numbers[at]].row != tokens[i].row) {
        if (++at == buckets) at = 0;
      }
      if (numbers[at] < 0) distinct[numbers[at] = found++] = tokens[i];
      picks[i] = {numbers[at], 0};
    }
    const Rows<T> sums = arena.rows<T>(found, executor.kernels.stride(outputs));
    const GatheredRows by_token{sums, picks}, rows{Rows<T>{total, sums.stride}, distinct};
    by_columns(outputs, [&](Area area) {
      executor.kernels.copy({found, area.columns, area.of(sums), {}});
      executor.kernels.copy({count, area.columns, area.of(by_token), area.of(doutput), true});
      executor.kernels.copy({found, area.columns, area.of(rows), area.of(sums), true});
    });
  }

 private:
  // Never by rows: positions share their sums.
  template <class Task>
  void by_columns(Index columns, const Task& task) const {
    executor.tile(1, columns, 2 * count, task);
  }
};

// One gradient, summed by several shards: the first in place, the others in scratch.
template <class T>
class PartialSums {
 public:
  PartialSums() = default;
  PartialSums(void* total, Index size, Index shards, Arena& arena)
      : total_(as<T>(total)), size_(size), shards_(shards) {
    if (total) others_ = arena.rows<T>(shards - 1, round_up(size, kCacheLine));
  }

  T* operator[](Index shard) const { return shard && total_ ? others_[shard - 1] : total_; }

  void zero(Index shard, const Executor<T>& executor) const {
    if (total_) executor.kernels.copy({1, size_, Rows<T>{(*this)[shard]}, {}});
  }

  // Adds the shards in a fixed order.
  void combine(const Executor<T>& executor) const {
    if (!total_ || shards_ == 1) return;
    executor.tile(1, size_, 4 * shards_, [&](Area area) {
      executor.kernels.copy({shards_ - 1, area.columns, Rows<T>{total_ + area.column},
                             others_.from(0, area.column), true});
    });
  }

 private:
  T* total_ = nullptr;
  Index size_ = 0, shards_ = 0;
  Rows<T> others_;
};

}  // namespace fastrnn::cpu
