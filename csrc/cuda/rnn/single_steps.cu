// A SimpleStep on the stepwise route: at each step, cuBLAS for the product and one launch.
#include "cuda/rnn/routes.h"
#include "cuda/rnn/step.h"
#include "cuda/rnn/tape.h"

namespace fastrnn::cuda {
namespace {

template <class Step>
struct SingleStep {
  SimpleSweeps sweeps;
  StepBuffers buffers;
  int turn;

  // A line is a rank of a direction.
  struct Place {
    int direction, rank;
  };

  FASTRNN_DEVICE Place place_of(Index line) const {
    const bool second = line >= sweeps.timeline.batch;
    return {second, int(line - second * sweeps.timeline.batch)};
  }

  FASTRNN_DEVICE int step_at(Place place, int some_turn) const {
    return sweeps.timeline.step_at(some_turn, sweeps.of[place.direction].descending);
  }
};

// Turn -1 has no position, and so only writes the first operand.
template <class Step>
struct StepForward : SingleStep<Step> {
  FASTRNN_DEVICE void operator()(Index line, int column) const {
    const auto& [sweeps, buffers, turn] = static_cast<const SingleStep<Step>&>(*this);
    const auto place = this->place_of(line);
    const Step unit(sweeps, place.direction, column);
    const auto input = unit.load_input(place.rank, this->step_at(place, turn));
    auto state = unit.load_state(place.rank);
    if (input.at >= 0) {
      const float* sums = buffers.sums + line * buffers.sums_stride + column;
      const auto product = Step::load_blocks(sums, sweeps.hidden);
      unit.store(unit.forward(input, product, unit.load_biases(), state));
      unit.store_state(place.rank, state);
    }
    auto* operand = static_cast<typename Step::Stored*>(buffers.operand);
    narrow(input.factor * state[0], operand[line * buffers.operand_stride + column]);
  }
};

// Finishes the turn before this one. So there is a turn more than there are steps.
template <class Step>
struct StepBackward : SingleStep<Step> {
  FASTRNN_DEVICE void operator()(Index line, int column) const {
    const auto& [sweeps, buffers, turn] = static_cast<const SingleStep<Step>&>(*this);
    const auto place = this->place_of(line);
    const Step unit(sweeps, place.direction, column);
    const auto input = unit.load_grad_input(place.rank, this->step_at(place, turn));
    const int flag = unit.flag_at(unit.position(place.rank, this->step_at(place, turn - 1)));
    auto state = unit.load_state(place.rank);
    unit.finish(flag, input.factor * buffers.sums[line * buffers.sums_stride + column], state);
    unit.store(unit.backward(input, state));
    unit.store_state(place.rank, state);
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
  for (int turn = 0; turn <= timeline.steps; ++turn) {
    if (backward) {
      for_each(context.call, lines, hidden, StepBackward<Step>{{sweeps, buffers, turn}});
    } else {
      for_each(context.call, lines, hidden, StepForward<Step>{{sweeps, buffers, turn - 1}});
    }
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
      const auto run = sweeps.general ? run_steps<GeneralUnit<decltype(cell), decltype(stored)>>
                                      : run_steps<PlainUnit<decltype(cell), decltype(stored)>>;
      run(context, blas, sweeps, buffers);
    });
  });
}

}  // namespace fastrnn::cuda
