#include "cpu/train/train.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/runtime/executor.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/memory.h"

namespace fastrnn::cpu {
namespace {

// In multiply-adds for each element, as the plans count.
constexpr Index kMoveCost = 8, kUpdateCost = 48;

// Runs body(executor) on as many threads as that work repays.
template <class T, class Body>
void with_executor(double work, const Body& body) {
  const Plan plan = plan_work(work, thread_count(), forced_plan());
  with_team(plan.threads, [&](Team& team) { body(Executor<T>(current_kernels<T>(), team, plan)); });
}

// Covers [0, count) with calls of task(kernels, first, count).
template <class T, class Task>
void spread(Index count, Index cost, const Task& task) {
  with_executor<T>(double(count) * cost, [&](const Executor<T>& executor) {
    executor.spread(count, cost, [&](Index first, Index n) { task(executor.kernels, first, n); });
  });
}

// The same in whole cache lines, so that each element takes the same lane for any thread count.
template <class T, class Task>
void spread_elements(Index count, Index cost, const Task& task) {
  constexpr Index kLine = kCacheLine / sizeof(T);
  spread<T>(ceil_div(count, kLine), cost * kLine, [&](auto& kernels, Index line, Index lines) {
    task(kernels.train, line * kLine, smaller(lines * kLine, count - line * kLine));
  });
}

}  // namespace

template <class T>
void Train<T>::multiply(const Product<T>& product) {
  const Index rows = product.rows, columns = product.columns, depth = product.depth;
  if (rows == 0 || columns == 0) return;
  if (columns == 1 && rows > 1 && !product.transposed) {
    // One column would fill one lane. Its transpose is a row of dot products, which fill them all.
    const Rows<T> c{product.c.data, rows};
    if (product.addend) std::fill_n(c.data, rows, *product.addend.data);
    return multiply({1,
                     rows,
                     depth,
                     {product.b.data, depth},
                     {product.a.data, Matrix<T>::kColumnMajor, product.a.stride},
                     c,
                     product.addend ? c : Rows<T>{}});
  }
  // A thin product waits for memory.
  const double moved = double(rows) * (columns + depth) + double(columns) * depth;
  with_executor<T>(double(rows) * columns * depth + kMoveCost * moved, [&](auto&& executor) {
    depth ? executor.multiply(product) : executor.copy({rows, columns, product.c, product.addend});
  });
}

template <class T>
void Train<T>::copy(const T* from, Index count, T* to) {
  spread_elements<T>(count, kMoveCost, [&](auto&, Index first, Index n) {
    std::copy_n(from + first, n, to + first);
  });
}

template <class T>
void Train<T>::look_up(const Lookup& lookup, const T* table, T* rows) {
  const Index width = lookup.width;
  spread<T>(lookup.count, kMoveCost * width, [&](auto&, Index first, Index count) {
    for (Index i = first; i < first + count; ++i) {
      std::copy_n(table + lookup.token(i) * width, width, rows + i * width);
    }
  });
}

// A counting sort brings each token's rows together, so the table is written once.
template <class T>
void Train<T>::sum_by_token(const Lookup& lookup, const T* rows, T* table) {
  const Index count = lookup.count, entries = lookup.entries, width = lookup.width;
  Arena arena;
  Index *tokens = arena.array<Index>(count), *picks = arena.array<Index>(count);
  Index* starts = arena.array<Index>(entries + 1);
  std::fill_n(starts, entries + 1, 0);
  for (Index i = 0; i < count; ++i) ++starts[tokens[i] = lookup.token(i)];
  std::partial_sum(starts, starts + entries + 1, starts);
  for (Index i = count; i--;) picks[--starts[tokens[i]]] = i;

  // Tasks get equal shares of the rows that are read and written, not of the tokens.
  const auto token_at = [&](Index work) {
    const auto is_before = [&](const Index& start) { return start + (&start - starts) < work; };
    return std::partition_point(starts, starts + entries, is_before) - starts;
  };
  spread<T>(count + entries, kMoveCost * width, [&](auto& kernels, Index first, Index work) {
    for (Index token = token_at(first), end = token_at(first + work), next; token < end;
         token = next) {
      const Index start = starts[token];
      next = token + 1;
      if (const Index uses = starts[next] - start) {
        kernels.train.sum_of_rows({rows, width}, picks + start, uses, width, table + token * width);
        continue;
      }
      while (next < end && starts[next + 1] == start) ++next;
      std::memset(table + token * width, 0, (next - token) * width * sizeof(T));
    }
  });
}

template <class T>
void Train<T>::update(const Update<T>& job) {
  spread_elements<T>(job.count, kUpdateCost, [&](auto& kernels, Index first, Index count) {
    kernels.update({count, job.param + first, job.grad + first, job.mean_square + first,
                    job.mean ? job.mean + first : nullptr, job.decay, job.momentum, job.eps,
                    job.rate});
  });
}

template <class T>
void Train<T>::scale(T* x, Index count, T factor) {
  spread_elements<T>(count, kMoveCost, [&](auto& kernels, Index first, Index n) {
    kernels.scale(x + first, n, factor);
  });
}

// In fixed blocks, so that the thread count does not change the sum.
template <class T>
double Train<T>::sum_of_squares(const T* x, Index count) {
  constexpr Index kBlock = 1 << 13;
  const Index blocks = ceil_div(count, kBlock);
  Arena arena;
  double* sums = arena.array<double>(blocks);
  spread<T>(blocks, kMoveCost * kBlock, [&](auto& kernels, Index first, Index n) {
    for (Index i = first; i < first + n; ++i) {
      sums[i] = kernels.train.sum_of_squares(x + i * kBlock, smaller(kBlock, count - i * kBlock));
    }
  });
  return std::accumulate(sums, sums + blocks, 0.0);
}

template struct Train<float>;
template struct Train<double>;

}  // namespace fastrnn::cpu
