// The threads and kernels that one piece of work may use, and how it is tiled over them.
#pragma once

#include "cpu/runtime/kernels.h"
#include "cpu/runtime/plan.h"
#include "cpu/runtime/team.h"

namespace fastrnn::cpu {

template <class T>
class Executor {
 public:
  const Kernels<T>& kernels;

  Executor(const Kernels<T>& kernels, Team& team, const Plan& plan)
      : kernels(kernels),
        team_(&team),
        threads_(plan.threads),
        grain_(plan.grain),
        min_lines_(plan.min_lines) {
    require_stack(kernels.stack_bytes);
  }

  // Runs task(i, executor) for each i. When splitting units the tasks take turns with all the
  // threads; otherwise they run side by side, each alone.
  template <class Task>
  void for_each(Split split, Index count, const Task& task) const {
    if (split == Split::kUnits) {
      for (Index i = 0; i < count; ++i) task(i, *this);
      return;
    }
    Executor alone = *this;
    alone.threads_ = 1;
    team_->run(count, [&](Index i) { task(i, alone); });
  }

  // For the tasks of for_each: throws if the call is to end early.
  void checkpoint() const { team_->checkpoint(); }

  // Covers a matrix with calls of task(area). `cost` is the multiply-adds per element. The areas
  // depend on the plan alone, not on how many threads turn up, so neither do the results.
  template <class Task>
  FASTRNN_INLINE void tile(Index rows, Index columns, Index cost, const Task& task) const {
    if (rows == 0) return;
    threads_ == 1 ? task(Area{0, rows, 0, columns}) : share(rows, columns, cost, task);
  }

  // Runs steps(executor), which must do all its work through tile, on matrices of about this size.
  template <class Steps>
  void in_lockstep(Index rows, Index columns, Index cost, const Steps& steps) const {
    Executor executor = *this;
    executor.threads_ =
        threads_ == 1 ? 1 : smaller(tasks_for(rows, columns, cost), kMaxLockstepTasks);
    if (executor.threads_ == 1) return steps(executor);
    team_->in_lockstep(executor.threads_, [&](Team& team) {
      Executor member = executor;
      member.team_ = &team;
      steps(member);
    });
  }

  // Covers [0, count) with calls of task(first, count).
  template <class Task>
  FASTRNN_INLINE void spread(Index count, Index cost, const Task& task) const {
    tile(count, 1, cost, [&](Area area) { task(area.row, area.rows); });
  }

  void multiply(const Product<T>& whole) const {
    tile(whole.rows, whole.columns, whole.depth, [&](Area area) {
      kernels.multiply({area.rows, area.columns, whole.depth,
                        whole.transposed ? whole.a.from(0, area.row) : whole.a.from(area.row),
                        whole.b.from(0, area.column, kernels.lanes), area.of(whole.c),
                        area.of(whole.addend), whole.transposed});
    });
  }

  void copy(const Copy& whole) const {
    if (threads_ == 1) return kernels.copy(whole);
    tile(whole.rows, whole.width, kCopyCost, [&](Area area) {
      Copy part = whole;
      part.rows = area.rows;
      part.width = area.columns;
      part.to = area.of(whole.to);
      part.from = area.of(whole.from);
      if (part.positions) part.positions += area.row;
      part.first_column += area.column;
      kernels.copy(part);
    });
  }

  void pack(const Matrix<T>& to, const Matrix<T>& from, Index depth, Index columns) const {
    tile(1, columns, kCopyCost * depth, [&](Area area) {
      kernels.pack(to.from(0, area.column, kernels.lanes), from.from(0, area.column, kernels.lanes),
                   depth, area.columns);
    });
  }

 private:
  template <class Task>
  void share(Index rows, Index columns, Index cost, const Task& task) const {
    const Index tasks = tasks_for(rows, columns, cost);
    const Index lines = ceil_div(columns, kLine);
    // Columns are cut first, and alike in every matrix of that width: a thread then keeps to its
    // own part of the weights, and mostly reads what it wrote itself.
    // Rows are cut too, if that makes the largest area clearly smaller.
    const Index most = smaller(smaller(tasks, lines), larger(lines / min_lines_, tasks / rows));
    const auto largest = [&](Index cuts) {
      return ceil_div(lines, cuts) * ceil_div(rows, tasks / cuts);
    };
    Index across = larger(most, 1);
    for (Index cuts = across - 1; 2 * cuts > most; --cuts) {
      if (16 * largest(cuts) < 15 * largest(across)) across = cuts;
    }
    const Index down = smaller(rows, tasks / across);
    team_->run(down * across, [&, rows, columns, lines, across, down](Index i) {
      const Index r = i / across, c = i % across;
      const Index row = rows * r / down, column = lines * c / across * kLine;
      task(Area{row, rows * (r + 1) / down - row, column,
                smaller(columns, lines * (c + 1) / across * kLine) - column});
    });
  }

  Index tasks_for(Index rows, Index columns, Index cost) const {
    // Fewer than three rows take as long as three: the weights must still be read.
    const double parts = double(larger(rows, 3)) * columns * cost / grain_;
    return parts < threads_ ? larger(Index(parts), 1) : threads_;
  }

  // Areas meet at cache lines, which are also whole vectors.
  static constexpr Index kLine = kCacheLine / sizeof(T);
  static constexpr Index kCopyCost = 8;

  Team* team_;
  Index threads_, grain_, min_lines_;
};

}  // namespace fastrnn::cpu
