// The two cross-entropy losses.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/gemm/sums.h"
#include "cpu/runtime/isa.h"

namespace fastrnn::cpu {
namespace {

// The positions that count, in memory order, with what the softmax kernel needs for each.
template <class T>
class LivePositions {
 public:
  Index count = 0;
  Position* positions;  // the live ones first, then the others

  LivePositions(const Criterion& criterion, Arena& arena) : criterion_(criterion) {
    const Index total = criterion.batch * criterion.steps;
    positions = arena.array<Position>(total);
    targets_ = arena.array<Index>(total);
    if (criterion.weights || criterion.results() != 1) factors_ = arena.array<double>(total);
    scales_ = arena.array<T>(total);
    losses_ = arena.array<T>(total);
    sums_ = arena.array<double>(criterion.results());
    collect();
    weigh();
  }

  // `logits` and `grads` start at live position `first`.
  Softmax<T> softmax(Index first, Index rows, GatheredRows logits, GatheredRows grads) const {
    return {rows,
            criterion_.classes,
            logits,
            grads,
            targets_ + first,
            scales_ + first,
            T(criterion_.smoothing),
            losses_ + first};
  }

  void zero_others(const Executor<T>& executor, const Sequence& grads, Index width) const {
    if (!grads) return;
    executor.copy(
        {criterion_.batch * criterion_.steps - count, width, {grads, positions + count}, {}});
  }

  void reduce(void* loss) const {
    const double equal = share();
    sum_by_result([&](Index i) { return (factors_ ? factors_[i] : equal) * losses_[i]; });
    std::copy_n(sums_, criterion_.results(), as<T>(loss));
  }

 private:
  void collect() {
    const Criterion c = criterion_;
    const Index outer = c.time_major ? c.steps : c.batch, inner = c.time_major ? c.batch : c.steps;
    Index live = 0, other = outer * inner;
    // Copies, which no store below can change.
    Position* const list = positions;
    Index* const targets = targets_;
    double* const factors = factors_;
    for (std::int32_t i = 0; i < outer; ++i) {
      for (std::int32_t j = 0; j < inner; ++j) {
        const Position at = c.time_major ? Position{j, i} : Position{i, j};
        const double weight = c.weight(at.row, at.step);
        if (weight == 0) {
          list[--other] = at;
          continue;
        }
        list[live] = at;
        // They have been checked, but another thread may have written to them since.
        targets[live] = std::clamp<Index>(c.target(at.row, at.step), 0, c.classes - 1);
        if (factors) factors[live] = weight;
        ++live;
      }
    }
    count = live;
  }

  double share() const { return criterion_.is_mean() ? 1.0 / larger(count, 1) : 1; }

  void weigh() {
    const Criterion c = criterion_;
    if (!factors_) return std::fill(scales_, scales_ + count, T(share() * c.upstream(0)));
    if (c.is_mean()) sum_by_result([&](Index i) { return factors_[i]; });
    const auto scale = [&](auto result_of) {
      for (Index i = 0; i < count; ++i) {
        if (c.is_mean()) factors_[i] /= sums_[result_of(i)];
        scales_[i] = factors_[i] * c.upstream(result_of(i));
      }
    };
    if (c.results() == 1) return scale([](Index) { return 0; });  // this one vectorises
    scale([&](Index i) { return c.result_of(positions[i].row, positions[i].step); });
  }

  // In double and in one order, so a mean over millions of positions is precise and repeatable.
  template <class Term>
  void sum_by_result(const Term& term) const {
    const Criterion c = criterion_;
    std::fill_n(sums_, c.results(), 0.0);
    if (c.results() == 1) {
      double sum = 0;
      for (Index i = 0; i < count; ++i) sum += term(i);
      sums_[0] = sum;
      return;
    }
    for (Index i = 0; i < count; ++i) {
      sums_[c.result_of(positions[i].row, positions[i].step)] += term(i);
    }
  }

  const Criterion& criterion_;
  Index* targets_;
  double* factors_ = nullptr;  // each position's share of its result, unless all have share()
  T *scales_, *losses_;
  double* sums_;
};

constexpr Index kSoftmaxCost = 24;               // multiply-adds per logit
constexpr Index kLogitsPerCheckpoint = 1 << 24;  // for each thread

template <class T>
void run_loss(const LossProblem& problem, Index logit_stride, Index grad_stride) {
  const Index classes = problem.criterion.classes;
  const bool strided = logit_stride != 1 || grad_stride != 1;
  Arena arena;
  const LivePositions<T> live(problem.criterion, arena);
  const Plan plan = plan_loss(live.count, classes, thread_count(), forced_plan());
  with_team(plan.threads, [&](Team& team) {
    const Executor<T> executor(current_kernels<T>(), team, plan);
    const Index stretch = plan.threads * larger(1, kLogitsPerCheckpoint / classes);
    for (Index done = 0; done < live.count; done += stretch) {
      executor.checkpoint();
      executor.spread(smaller(stretch, live.count - done), kSoftmaxCost * classes,
                      [&](Index first, Index rows) {
                        const Position* positions = live.positions + done + first;
                        Softmax<T> job =
                            live.softmax(done + first, rows, {problem.logits, positions},
                                         {problem.dlogits, positions});
                        Arena own;
                        job.logit_stride = logit_stride, job.grad_stride = grad_stride;
                        if (strided) job.scratch = own.array<T>(classes * executor.kernels.lanes);
                        executor.kernels.softmax(job);
                      });
    }
    // Classes that lie apart are each a row of their own.
    const Index width = grad_stride == 1 ? classes : 1;
    for (Index first = 0; first < classes; first += width) {
      live.zero_others(executor, problem.dlogits.from(first * grad_stride), width);
    }
  });
  live.reduce(problem.loss);
}

// Logits exist for one chunk of live positions at a time, and turn into their gradient in place.
template <class T>
void run_linear_loss(const LinearLossProblem& problem) {
  const Kernels<T>& kernels = kernels_for<T>(problem.precision, problem.width);
  const Index classes = problem.criterion.classes, width = problem.width;
  Arena arena;
  const LivePositions<T> live(problem.criterion, arena);
  const Plan plan = plan_linear_loss(live.count, classes, width, problem.dtype,
                                     machine_of(kernels, thread_count()), forced_plan());
  const Index shards = plan.shards, chunk = smaller(plan.chunk_rows, ceil_div(live.count, shards));
  const Rows<T> all_x = arena.rows<T>(shards * chunk, kernels.stride(width));
  const Rows<T> all_logits = arena.rows<T>(shards * chunk, kernels.stride(classes));
  // Halves stay where they lie if one chunk of a few rows is all that reads them.
  const Index weights = classes * width;
  const bool streams = problem.has_bfloat16_weight && !plan.pack && shards == 1 && 0 < live.count &&
                       live.count <= smaller(chunk, kFewRows);
  const bool widens = problem.has_bfloat16_weight && !streams;
  const auto halves = [&](const void* data) {
    return GatheredRows(Dense{as<void>(data), DType::kBFloat16}.rows(width), nullptr);
  };
  T* const weight = widens ? arena.array<T>(weights) : as<T>(problem.weight);
  const PartialSums<T> dweight(
      widens && problem.dweight ? arena.array<T>(weights) : problem.dweight, weights, shards,
      arena);
  const PartialSums<T> dbias(problem.dbias, classes, shards, arena);

  with_team(plan.threads, [&](Team& team) {
    const Executor<T> everyone(kernels, team, plan);
    if (widens) everyone.copy({classes, width, Rows<T>{weight, width}, halves(problem.weight)});
    Linear<T> linear({weight, Matrix<T>::kColumnMajor, width}, problem.bias, 1, classes, width);
    Linear<T> back({weight, Matrix<T>::kRowMajor, width}, nullptr, 1, width, classes);
    if (streams) linear.read_as(DType::kBFloat16), back.read_as(DType::kBFloat16);
    if (plan.pack) linear.pack(everyone, arena);
    if (plan.pack && problem.dx) back.pack(everyone, arena);

    everyone.for_each(plan.split, shards, [&](Index shard, const Executor<T>& executor) {
      const Rows<T> x = all_x.from(shard * chunk), logits = all_logits.from(shard * chunk);
      const Index begin = live.count * shard / shards;
      const Index size = live.count * (shard + 1) / shards - begin;
      if (size == 0) return dweight.zero(shard, executor), dbias.zero(shard, executor);

      for (Index part = 0, parts = ceil_div(size, chunk), first = begin; part < parts; ++part) {
        executor.checkpoint();
        const Index rows = size / parts + (part < size % parts);
        const Position* positions = live.positions + first;
        executor.copy({rows, width, x, {problem.x, positions}});
        linear.apply(executor, x, logits, rows);
        executor.spread(rows, kSoftmaxCost * classes, [&](Index row, Index count) {
          const Rows<T> own = logits.from(row);
          kernels.softmax(
              live.softmax(first + row, count, own, problem.needs_grad() ? own : Rows<T>{}));
        });
        const ChunkSums<T> sums{executor, rows, part == 0};
        streams ? sums.rounded_weight(halves(problem.dweight), logits, classes, x, width)
                : sums.weight(dweight[shard], logits, classes, x, width);
        sums.bias(dbias[shard], logits, classes);
        if (problem.dx) {
          back.apply(executor, logits, x, rows);
          executor.copy({rows, width, {problem.dx, positions}, x});
        }
        first += rows;
      }
    });
    dweight.combine(everyone);
    if (widens && problem.dweight) {
      everyone.copy({classes, width, halves(problem.dweight), Rows<T>{dweight[0], width}});
    }
    dbias.combine(everyone);
    live.zero_others(everyone, problem.dx, width);
  });
  live.reduce(problem.loss);
}

}  // namespace

void loss(const LossProblem& problem, Index logit_stride, Index grad_stride) {
  visit_float(problem.dtype, [&]<class T>(T) { run_loss<T>(problem, logit_stride, grad_stride); });
}

void linear_loss(const LinearLossProblem& problem) {
  visit_float(problem.dtype, [&]<class T>(T) { run_linear_loss<T>(problem); });
}

}  // namespace fastrnn::cpu
