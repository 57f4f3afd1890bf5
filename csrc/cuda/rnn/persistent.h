// The persistent kernels: a layer's whole time loop in one launch. At each turn a thread steps one
// unit of one row, and the warps share the product between steps.
#pragma once

#include "cuda/rnn/product.h"
#include "cuda/rnn/step.h"
#include "cuda/rnn/turns.h"
#include "cuda/runtime/launch.h"

namespace fastrnn::cuda {

// Adds up the terms of a thread's kCount outputs, with kFirst loads in flight at first.
template <int kCount, int kFirst>
class TermSums {
 public:
  FASTRNN_DEVICE TermSums(const Plan& plan, const Member& member)
      : first_(
            pinned(member.local_row * plan.terms_stride + member.local_unit * int(sizeof(Term)))),
        stride_(uniform(plan.rows * plan.terms_stride)),
        count_(uniform(plan.terms)) {}

  FASTRNN_DEVICE Values<float, kCount> operator()(int terms) const {
    terms += first_;
    Values<float, kCount> sums = add_some<kFirst>(terms, count_);
    FASTRNN_NO_UNROLL
    for (int done = kFirst; done < count_; done += kLater) {
      const auto more = add_some<kLater>(terms + done * stride_, count_ - done);
      FASTRNN_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] += more[i];
    }
    return sums;
  }

 private:
  using Term = Packet<float, kCount>;
  static constexpr int kLater = kCount == 1 ? 8 : 3;

  template <int kMost>
  FASTRNN_DEVICE Values<float, kCount> add_some(int at, int count) const {
    auto sums = bits_as<Values<float, kCount>>(Term(in_shared<Term>(at)));
    FASTRNN_UNROLL
    for (int k = 1; k < kMost; ++k) {
      const Term term = k < count ? in_shared<Term>(at + k * stride_) : Term{};
      FASTRNN_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] += term[i];
    }
    return sums;
  }

  const int first_, stride_, count_;
};

// The grid route's mail takes the last ones, and so do the options of the kernels for any route.
template <Route kRoute>
inline constexpr bool kHasSpareRegisters = kRoute == Route::kBlock || kRoute == Route::kCluster;

template <class Step, class Sums, Route kRoute>
struct PersistentForward : Job {
  static constexpr int kMaxThreads = kPersistentThreads;

  FASTRNN_DEVICE void operator()() const {
    const Member member(*this);
    Turns<Step::kStates, kRoute != Route::kBlock> turn(*this, member);
    const Step unit(sweeps, member.direction, member.unit);
    turn.template clear_the_rest<typename Step::Output>(sweeps.timeline, unit);
    if (turn.steps == 0) return;
    const BlockProduct<Sums, kHasSpareRegisters<kRoute>> product(plan,
                                                                 member.packed_weights(*this));
    Exchange<kRoute, PassKind::kForward, typename Sums::Element> exchange(*this, member,
                                                                          product.part);
    // The fewer outputs a block has, the more of its warps share each.
    constexpr int kTerms = kRoute == Route::kBlock  ? 2
                           : Step::kBlocks == 1     ? 8
                           : kRoute == Route::kGrid ? 4
                                                    : 2;
    const TermSums<Step::kBlocks, kTerms> add_terms(plan, member);
    const int terms_stride = uniform(plan.terms_stride);
    const int own_terms = uniform(product.part * plan.rows * terms_stride);
    const typename Step::Biases biases = unit.load_biases();
    typename Step::Input input = unit.load_input(turn.rank, turn.step);
    turn.for_each_lap([&]() FASTRNN_ALWAYS_INLINE {
      const auto state = unit.load_state(turn.rank);
      turn.keep(state);
      exchange.send_operand(Sums::encode(unit.load_factor(turn.rank) * state[0]));
      exchange.end_sending();
    });

    do {
      const int terms = exchange.local_buffer();
      product.multiply(
          exchange.receive(), [&](bool exists, int row, int output, const Floats& sums) {
            if (exists)
              in_shared<Floats>(terms + own_terms + row * terms_stride + 4 * output) = sums;
          });
      sync_block();  // the terms are complete, and the operand may be overwritten

      typename Step::Output output;
      if (member.warp_has_units) {
        auto state = turn.state();
        output = unit.forward(input, add_terms(terms), biases, state);
        if (turn.steps > 1 || !exchange.has_peers())
          exchange.send_operand(Sums::encode(input.factor * state[0]));
        turn.keep(state);
      }
      exchange.end_sending();
      turn.advance();
      if (!member.warp_has_units) continue;
      input = unit.load_input(turn.rank, turn.step);
      unit.store(output);
      unit.template prefetch_input<false>(unsigned(output.at) + turn.lookahead);
    } while (turn.steps > 0);
    turn.for_each_lap([&]() FASTRNN_ALWAYS_INLINE { unit.store_state(turn.rank, turn.state()); });
    exchange.leave();
  }
};

template <class Step, class Sums, Route kRoute>
struct PersistentBackward : Job {
  static constexpr int kMaxThreads = kPersistentThreads;
  using Operand = Packet<typename Sums::Element, Step::kBlocks>;
  // A turn needs its input as soon as the exchange ends. Only the grid route's is long enough to
  // hide a load.
  static constexpr bool kLoadsTwoEarly = kHasSpareRegisters<kRoute>;

  FASTRNN_DEVICE void operator()() const {
    const Member member(*this);
    Turns<Step::kStates, kRoute != Route::kBlock> turn(*this, member);
    const Step unit(sweeps, member.direction, member.unit);
    turn.template clear_the_rest<typename Step::GradOutput>(sweeps.timeline, unit);
    const int steps = turn.steps;
    if (steps == 0) return;
    const BlockProduct<Sums, kHasSpareRegisters<kRoute>> product(plan,
                                                                 member.packed_weights(*this));
    Exchange<kRoute, PassKind::kBackward, typename Sums::Element> exchange(*this, member,
                                                                           product.part);
    const TermSums<1, kRoute == Route::kBlock ? 2 : 8> add_terms(plan, member);
    const int own_operand =
        pinned(member.local_row * plan.operand_stride + member.local_unit * int(sizeof(Operand)));
    auto input = unit.load_grad_input(turn.rank, turn.step);
    auto next_input = unit.load_grad_input(turn.next_rank(), turn.next_step());
    turn.for_each_lap([&]() FASTRNN_ALWAYS_INLINE {
      turn.keep(unit.load_state(turn.rank));
      turn.flag() = 0;
    });

    // A turn finishes its lap's step before, and starts the next. The first has a flag of 0 to
    // finish, and so adds nothing.
    do {
      auto state = turn.state();
      const int flag = turn.flag(), operand = exchange.local_buffer();
      const int terms = turn.steps < steps ? exchange.receive() : exchange.unused_slot();
      typename Step::GradOutput output;
      if (member.warp_has_units) {
        unit.finish(flag, input.factor * add_terms(terms)[0], state);
        output = unit.backward(input, state);
        Operand own;
        FASTRNN_UNROLL
        for (int b = 0; b < Step::kBlocks; ++b) own[b] = Sums::encode(output.dstate[b]);
        if (member.has_unit) in_shared<Operand>(operand + own_operand) = own;
        turn.keep(state);
        turn.flag() = input.flag;
      }
      sync_block();  // the operand is complete, and the terms may be overwritten

      const auto load_and_store = [&]() FASTRNN_ALWAYS_INLINE {
        turn.advance();
        if (!member.warp_has_units) return;
        unit.store(output);
        input = kLoadsTwoEarly ? next_input : unit.load_grad_input(turn.rank, turn.step);
        if (kLoadsTwoEarly) next_input = unit.load_grad_input(turn.next_rank(), turn.next_step());
        unit.template prefetch_input<true>(unsigned(output.at) + turn.lookahead);
      };
      // That hides behind the exchange or, where there is none, behind the other warps' products.
      if (kRoute == Route::kBlock) load_and_store();
      product.multiply(operand, [&](bool exists, int row, int first, const Floats& sums) {
        exchange.send_terms(exists, row, first, sums);
      });
      exchange.end_sending();
      if (kRoute != Route::kBlock) load_and_store();
    } while (turn.steps > 0);

    turn.for_each_lap([&]() FASTRNN_ALWAYS_INLINE {
      auto state = turn.state();
      unit.finish(turn.flag(), unit.load_factor(turn.rank) * add_terms(exchange.receive())[0],
                  state);
      unit.store_state(turn.rank, state);
    });
    exchange.leave();
  }
};

// Each pass is instantiated in a file of its own, so that the two compile side by side.
template <template <class, class, Route> class Kernel>
bool launch_persistent(const Call& call, const Launch& shape, const Program& program,
                       const Job& job) {
  bool launched = false;
  visit_arithmetic(job.plan.arithmetic, [&](auto sums) {
    visit_cell(program, [&](auto cell) {
      using Sums = decltype(sums);
      using General = GeneralUnit<decltype(cell), typename Sums::Stored>;
      using Plain = PlainUnit<decltype(cell), typename Sums::Stored, true>;
      const Route route = job.plan.route;
      launched = job.sweeps.general ? try_launch(call, shape, Kernel<General, Sums, kAnyRoute>{job})
                 : route == Route::kBlock
                     ? try_launch(call, shape, Kernel<Plain, Sums, Route::kBlock>{job})
                 : route == Route::kGrid
                     ? try_launch(call, shape, Kernel<Plain, Sums, Route::kGrid>{job})
                     : try_launch(call, shape, Kernel<Plain, Sums, Route::kCluster>{job});
    });
  });
  return launched;
}

bool launch_forward(const Call& call, const Launch& shape, const Program& program, const Job& job);
bool launch_backward(const Call& call, const Launch& shape, const Program& program, const Job& job);

}  // namespace fastrnn::cuda
