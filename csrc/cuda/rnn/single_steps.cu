// A SimpleStep on the stepwise route: at each step, cuBLAS for the product and one launch.
#include "cuda/rnn/routes.h"
#include "cuda/rnn/step.h"
#include "cuda/rnn/tape.h"

namespace fastrnn::cuda {
namespace {

// A thread steps one unit in a few ranks of one direction, which share what it sets up.
struct SingleStep {
  static constexpr int kMaxThreads = 128;
  SimpleSweeps sweeps;
  StepBuffers buffers;
  int ranks;  // for each thread
  int turn;

  FASTRNN_INLINE int blocks_across() const {
    return (sweeps.hidden + kMaxThreads - 1) / kMaxThreads;
  }
  FASTRNN_INLINE int blocks_down() const { return (sweeps.timeline.batch - 1) / ranks + 1; }

  Launch shape(int directions) const {
    return {Index(directions) * blocks_down() * blocks_across(), kMaxThreads};
  }

  struct Share {
    int direction, column, first_rank, end_rank;
    Index first_line;  // of the direction, in the buffers
  };

  FASTRNN_DEVICE Share share() const {
    const int batch = sweeps.timeline.batch, down = block_index() / blocks_across();
    const int direction = down >= blocks_down(), first = (down - direction * blocks_down()) * ranks;
    const int column = block_index() % blocks_across() * kMaxThreads + thread_index();
    const int count = column < sweeps.hidden ? minimum(ranks, batch - first) : 0;
    return {direction, column, first, first + count, Index(direction) * batch};
  }

  FASTRNN_DEVICE int step_at(const Share& own, int some_turn) const {
    return sweeps.timeline.step_at(some_turn, sweeps.of[own.direction].descending);
  }
};

// Turn -1 has no position, and so only writes the first operand.
template <class Step>
struct StepForward : SingleStep {
  FASTRNN_DEVICE void operator()() const {
    const Share own = share();
    const Step unit(sweeps, own.direction, own.column);
    const auto biases = unit.load_biases();
    FASTRNN_NO_UNROLL
    for (int rank = own.first_rank; rank < own.end_rank; ++rank) {
      const Index line = own.first_line + rank;
      const auto input = unit.load_input(rank, step_at(own, turn));
      auto state = unit.load_state(rank);
      if (input.at >= 0) {
        const float* sums = buffers.sums + line * buffers.sums_stride + own.column;
        unit.store(unit.forward(input, Step::load_blocks(sums, sweeps.hidden), biases, state));
        unit.store_state(rank, state);
      }
      auto* operand = static_cast<typename Step::Stored*>(buffers.operand);
      narrow(input.factor * state[0], operand[line * buffers.operand_stride + own.column]);
    }
  }
};

// Finishes the turn before this one. So there is a turn more than there are steps.
template <class Step>
struct StepBackward : SingleStep {
  FASTRNN_DEVICE void operator()() const {
    const Share own = share();
    const Step unit(sweeps, own.direction, own.column);
    FASTRNN_NO_UNROLL
    for (int rank = own.first_rank; rank < own.end_rank; ++rank) {
      const Index line = own.first_line + rank;
      const auto input = unit.load_grad_input(rank, step_at(own, turn));
      const int flag = unit.flag_at(unit.position(rank, step_at(own, turn - 1)));
      auto state = unit.load_state(rank);
      unit.finish(flag, input.factor * buffers.sums[line * buffers.sums_stride + own.column],
                  state);
      unit.store(unit.backward(input, state));
      unit.store_state(rank, state);
    }
  }
};

template <class Step>
void run_steps(const CallContext& context, const Blas& blas, const SimpleSweeps& sweeps,
               const StepBuffers& buffers) {
  const Timeline& timeline = sweeps.timeline;
  const int directions = context.stack.directions();
  const Index hidden = sweeps.hidden, gates = Step::kBlocks * hidden;
  const Index lines = directions * Index(timeline.batch), size = sizeof(typename Step::Stored);
  const bool backward = context.problem.backward;
  const auto multiply = [&](int turn) {
    for (int direction = 0; direction < directions; ++direction) {
      const SimpleSweep& sweep = sweeps.of[direction];
      const int step = timeline.step_at(turn, sweep.descending);
      const Index rows = context.timeline.rows(step), line = direction * Index(timeline.batch);
      const DType dtype = sweep.weight_hh.dtype;
      const Matrix weight{sweep.weight_hh.data, hidden, dtype};
      const Matrix sums{buffers.sums + line * buffers.sums_stride, buffers.sums_stride,
                        DType::kFloat32};
      if (backward) {
        const PositionRows& dstate = Step::kSplitsGrads ? sweep.dstate : sweep.dinput;
        const char* first = dstate.data + context.timeline.first(step) * dstate.stride;
        blas.multiply(rows, hidden, gates, Matrix{first, dstate.stride / size, dtype}, weight,
                      sums);
      } else {
        const char* first =
            static_cast<char*>(buffers.operand) + line * buffers.operand_stride * size;
        blas.multiply(rows, gates, hidden, Matrix{first, buffers.operand_stride, dtype},
                      weight.transposed(), sums);
      }
    }
  };
  SingleStep job{sweeps, buffers,
                 plan_step_ranks(lines * hidden, context.call.machine(), forced_plan())};
  for (int turn = 0; turn <= timeline.steps; ++turn) {
    job.turn = backward ? turn : turn - 1;
    backward ? launch(context.call, job.shape(directions), StepBackward<Step>{job})
             : launch(context.call, job.shape(directions), StepForward<Step>{job});
    if (turn < timeline.steps) multiply(turn);
  }
}

}  // namespace

StepBuffers take_step_buffers(const CallContext& context) {
  const Program& program = context.stack.first;
  const Value& product = program.values[program.simple->slots[kFromState]];
  const bool backward = context.problem.backward;
  const Index lines = context.stack.directions() * context.problem.batch;
  const Index operand = backward ? 0 : Layout{}.stride(product.units);
  const Index sums = Layout{}.stride(backward ? product.units : product.width());
  return {context.call.take<float>(checked_product(lines, operand)),
          context.call.take<float>(checked_product(lines, sums)), int(operand), int(sums)};
}

void run_single_steps(const CallContext& context, const Blas& blas, const Program& program,
                      const SimpleSweeps& sweeps, const StepBuffers& buffers) {
  visit_stored<float>(context.stored_type(), [&](auto stored) {
    visit_cell(program, [&](auto cell) {
      const auto run = sweeps.general
                           ? run_steps<GeneralUnit<decltype(cell), decltype(stored)>>
                           : run_steps<PlainUnit<decltype(cell), decltype(stored), false>>;
      run(context, blas, sweeps, buffers);
    });
  });
}

}  // namespace fastrnn::cuda
