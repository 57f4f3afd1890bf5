// The two cross-entropy losses.
#include "cuda/loss/softmax.h"
#include "cuda/runtime/blas.h"
#include "cuda/runtime/launch.h"
#include "cuda/runtime/sums.h"

namespace fastrnn::cuda {
namespace {

// sums[result,part] = Σ term(result, i) over one part of the i below `count`: in double and in one
// order, so that a mean over millions of positions is precise and repeatable.
template <class Term, class Out>
struct SumParts {
  static constexpr int kMaxThreads = 256, kPart = 4 * kMaxThreads;
  Term term;
  Index count, parts;
  Out* sums;

  FASTRNN_DEVICE void operator()() const {
    const Index result = block_index() / parts, first = block_index() % parts * kPart;
    const Index end = smaller(first + kPart, count);
    double sum = 0;
    for (Index i = first + thread_index(); i < end; i += block_threads()) sum += term(result, i);
    sum = sum_lanes(sum);
    double* of_warps = reinterpret_cast<double*>(shared_memory());
    if (thread_index() % kWarp == 0) of_warps[thread_index() / kWarp] = sum;
    sync_block();
    if (thread_index() != 0) return;
    for (int warp = 1; warp < block_threads() / kWarp; ++warp) sum += of_warps[warp];
    sums[block_index()] = Out(sum);
  }
};

struct PartialSum {
  const double* sums;
  Index parts;
  FASTRNN_DEVICE double operator()(Index result, Index i) const { return sums[result * parts + i]; }
};

template <class Term, class Out>
void sum_terms(Call& call, const Term& term, Index results, Index count, Out* sums) {
  using Whole = SumParts<Term, Out>;
  const Index parts = larger(ceil_div(count, Whole::kPart), 1);
  const int threads = int(smaller(round_up(larger(count, 1), kWarp), Whole::kMaxThreads));
  const Launch shape{results * parts, threads, Whole::kMaxThreads / kWarp * sizeof(double)};
  if (parts == 1) return launch(call, shape, Whole{term, count, 1, sums});
  double* partial = call.take<double>(results * parts);
  launch(call, shape, SumParts<Term, double>{term, count, parts, partial});
  sum_terms(call, PartialSum{partial, parts}, results, parts, sums);
}

// The loss of the i-th position of a result or, without `losses`, its weight.
struct PositionTerm {
  Criterion c;
  const double* losses;

  FASTRNN_DEVICE double operator()(Index result, Index i) const {
    const Position at = c.reduction == Reduction::kPerSequence ? Position{int(result), int(i)}
                        : c.reduction == Reduction::kPerStep
                            ? Position{int(i), int(result)}
                            : Positions{}.at(c, c.reduction == Reduction::kNone ? result : i);
    const Weighting weighting = Weighting::of(c, at);
    if (!losses || weighting.weight == 0) return weighting.weight;
    return weighting.valid ? losses[at.row * c.steps + at.step] : not_a_number<double>();
  }
};

// The square of the factor on the i-th position's dlogits, if that is a number.
struct SquaredScale {
  Criterion c;
  const double* totals;

  FASTRNN_DEVICE double operator()(Index, Index i) const {
    const Position at = Positions{}.at(c, i);
    const Index result = c.result_of(at.row, at.step);
    const double scale = Weighting::of(c, at).factor(totals, result) * c.upstream(result);
    return scale * scale <= DBL_MAX ? scale * scale : 0;
  }
};

// The work before, on and after the logits, which both losses share.
template <class Stored, class Grad = Stored>
class LossStages {
 public:
  using T = typename Softmax<Stored>::T;

  LossStages(Call& call, const Criterion& criterion)
      : call_(call), c_(criterion), losses_(call.take<double>(c_.batch * c_.steps)) {
    if (c_.classes > 1 << 30)
      throw std::length_error("on a GPU there can be 2**30 classes at most");
    if (c_.is_mean()) sum_by_result(nullptr, totals_ = call.take<double>(c_.results()));
  }

  // Float16 would lose small dlogits. From here on they carry a factor: the power of two that
  // brings the norm of their scales to 2^15 at most. Returns its inverse, on the device.
  const double* amplify() {
    double* gain = call_.take<double>(2);
    sum_terms(call_, SquaredScale{c_, totals_}, 1, c_.batch * c_.steps, gain);
    for_each(call_, 1, 1, [=] FASTRNN_LAMBDA(Index, int) {
      *gain = *gain > 0 ? ::exp2(15 - ::ceil(::log2(*gain) / 2)) : 1;
      gain[1] = 1 / *gain;
    });
    gain_ = gain;
    return gain + 1;
  }

  void score(Positions positions, Sequence logits, Sequence dlogits, bool numbered,
             const Stored* bias = nullptr) const {
    const SoftmaxPlan plan = plan_softmax(c_.classes * sizeof(Stored), Softmax<Stored>::kMaxThreads,
                                          bool(dlogits), call_.machine());
    launch(call_,
           Launch{ceil_div(positions.count, plan.threads / plan.team), plan.threads,
                  plan.shared_bytes},
           Softmax<Stored, Grad>{plan, c_, positions, logits, dlogits, numbered, totals_, gain_,
                                 losses_, bias});
  }

  void reduce(void* loss) const {
    T* results = static_cast<T*>(loss);
    if (c_.reduction != Reduction::kNone) return sum_by_result(losses_, results);
    const PositionTerm term{c_, losses_};
    for_each(call_, c_.results(), 1,
             [=] FASTRNN_LAMBDA(Index i, int) { results[i] = T(term(i, 0)); });
  }

 private:
  template <class Out>
  void sum_by_result(const double* losses, Out* sums) const {
    const Index each = c_.batch * c_.steps / larger(c_.results(), 1);
    sum_terms(call_, PositionTerm{c_, losses}, c_.results(), each, sums);
  }

  Call& call_;
  const Criterion& c_;
  double *losses_, *totals_ = nullptr, *gain_ = nullptr;
};

template <class Stored>
void run_loss(Call& call, const LossProblem& problem) {
  const Criterion& c = problem.criterion;
  const LossStages<Stored> stages(call, c);
  stages.score(Positions{nullptr, 0, c.batch * c.steps}, problem.logits, problem.dlogits, false);
  stages.reduce(problem.loss);
}

// Copies a chunk's rows of x, as zeros where they are not live.
template <class T, class Operand>
void read_x(const Call& call, const LinearLossProblem& p, Positions chunk, Operand* x,
            Index x_stride) {
  const Criterion c = p.criterion;
  const Sequence source = p.x;
  const Index width = p.width;
  for_each(call, chunk.count, width, [=] FASTRNN_LAMBDA(Index i, int column) {
    const Position at = chunk.at(c, i);
    const bool live = Weighting::of(c, at).weight != 0;
    narrow(live ? source.at<T>(at.row, at.step)[column] : 0, x[i * x_stride + column]);
  });
}

// Writes a chunk's rows of dx, or zeros without `values`.
template <class T>
void write_dx(const Call& call, const LinearLossProblem& p, Positions chunk, const T* values,
              Index stride, const double* factor = nullptr) {
  const Criterion c = p.criterion;
  const Sequence dx = p.dx;
  const Index width = p.width;
  for_each(call, chunk.count, width, [=] FASTRNN_LAMBDA(Index i, int column) {
    const Position at = chunk.at(c, i);
    const bool live = values && Weighting::of(c, at).weight != 0;
    const T value = live ? values[i * stride + column] : 0;
    dx.at<T>(at.row, at.step)[column] = factor ? T(value * *factor) : value;
  });
}

// Takes the gain out of both parameters' gradients.
template <class T>
void attenuate(const Call& call, const LinearLossProblem& p, const double* factor) {
  T *dweight = static_cast<T*>(p.dweight), *dbias = static_cast<T*>(p.dbias);
  const Index width = p.width;
  for_each(call, p.criterion.classes, width, [=] FASTRNN_LAMBDA(Index row, int column) {
    if (dweight) dweight[row * width + column] *= *factor;
    if (dbias && column == 0) dbias[row] *= *factor;
  });
}

// The weight in a half type, with rows as far apart as those of x.
template <class Operand>
const void* rounded_weight(Call& call, const LinearLossProblem& p, Index stride) {
  Operand* rounded = call.take<Operand>(checked_product(p.criterion.classes, stride));
  const float* weight = static_cast<const float*>(p.weight);
  const Index width = p.width;
  for_each(call, p.criterion.classes, width, [=] FASTRNN_LAMBDA(Index row, int column) {
    narrow(weight[row * width + column], rounded[row * stride + column]);
  });
  return rounded;
}

// Logits exist for one chunk of positions at a time. Their gradient takes their place, and that of
// x takes x's, unless the products' operands are narrower than their results.
template <class T, class Operand>
void run_linear_loss(Call& call, const LinearLossProblem& p,
                     const std::vector<Position>* candidates) {
  const Index all = p.criterion.batch * p.criterion.steps;
  const Index count = candidates ? Index(candidates->size()) : all;
  const Index classes = p.criterion.classes, width = p.width;
  const Position* list = count < all ? call.upload(candidates->data(), count) : nullptr;
  LossStages<T, Operand> stages(call, p.criterion);
  if (p.dx && count < all) write_dx<T>(call, p, Positions{nullptr, 0, all}, nullptr, 0);
  if (count == 0) {
    copy_dense<T>(call, Dense{p.dweight, p.dtype}, Dense{}, classes * width);
    copy_dense<T>(call, Dense{p.dbias, p.dtype}, Dense{}, classes);
    return stages.reduce(p.loss);
  }

  const Index most = plan_chunk_rows(count, classes, forced_plan());
  constexpr bool kRounds = !std::is_same_v<T, Operand>;
  constexpr bool kIsFloat16 = std::is_same_v<Operand, Half>;
  const DType operand_type = !kRounds ? p.dtype : kIsFloat16 ? DType::kFloat16 : DType::kBFloat16;
  const double* inverse_gain = kIsFloat16 && p.needs_grad() ? stages.amplify() : nullptr;
  const Index stride = round_up(classes, Vector<Operand>::kSize);
  const Index x_stride = round_up(width, Vector<Operand>::kSize);
  Operand* x = call.take<Operand>(most * x_stride);
  T* logits = call.take<T>(most * stride);
  void* dx = kRounds && p.dx ? call.take<T>(most * x_stride) : static_cast<void*>(x);
  void* dlogits =
      kRounds && p.needs_grad() ? call.take<Operand>(most * stride) : static_cast<void*>(logits);
  Matrix weight{p.weight, width, p.dtype};
  if constexpr (kRounds)
    weight = Matrix{rounded_weight<Operand>(call, p, x_stride), x_stride, operand_type};
  const Matrix inputs{x, x_stride, operand_type}, grads{dlogits, stride, operand_type};
  T* bias = p.bias ? call.take<T>(classes) : nullptr;  // aligned
  copy_dense<T>(call, Dense{bias, p.dtype}, Dense{const_cast<void*>(p.bias), p.dtype}, classes);
  const ColumnSums<T> sums(call, most, classes);
  const Blas blas(call, p.precision);

  for (Index first = 0; first < count; first += most) {
    const Positions chunk{list, first, smaller(most, count - first)};
    read_x<T>(call, p, chunk, x, x_stride);
    blas.multiply(chunk.count, classes, width, inputs, weight.transposed(),
                  Matrix{logits, stride, p.dtype});
    stages.score(chunk, Sequence{logits, stride},
                 Sequence{p.needs_grad() ? dlogits : nullptr, stride}, true, bias);
    if (p.dweight) {
      blas.multiply(classes, width, chunk.count, grads.transposed(), inputs,
                    Matrix{p.dweight, width, p.dtype}, first > 0);
    }
    sums.sum(grads, chunk.count, SumTargets{Dense{p.dbias, p.dtype}, Dense{}, first > 0});
    if (!p.dx) continue;
    blas.multiply(chunk.count, width, classes, grads, weight, Matrix{dx, x_stride, p.dtype});
    write_dx(call, p, chunk, static_cast<const T*>(dx), x_stride, inverse_gain);
  }
  if (inverse_gain) attenuate<T>(call, p, inverse_gain);
  stages.reduce(p.loss);
}

}  // namespace

void loss(Call& call, const LossProblem& problem) {
  if (problem.dtype == DType::kFloat16) return run_loss<Half>(call, problem);
  if (problem.dtype == DType::kBFloat16) return run_loss<BFloat16>(call, problem);
  visit_float(problem.dtype, [&](auto zero) { run_loss<decltype(zero)>(call, problem); });
}

void linear_loss(Call& call, const LinearLossProblem& problem,
                 const std::vector<Position>* candidates) {
  if (problem.allows_float16) return run_linear_loss<float, Half>(call, problem, candidates);
  if (usable(problem.precision, call.machine()) == Precision::kBf16)
    return run_linear_loss<float, BFloat16>(call, problem, candidates);
  visit_float(problem.dtype, [&](auto zero) {
    run_linear_loss<decltype(zero), decltype(zero)>(call, problem, candidates);
  });
}

}  // namespace fastrnn::cuda
