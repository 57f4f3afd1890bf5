// The parameters' gradients from summands, for callers that put them off over many short calls.
#include "cpu/backend.h"
#include "cpu/gemm/sums.h"
#include "cpu/runtime/isa.h"

namespace fastrnn::cpu {
namespace {

template <class T>
void add_chunk(const Stack& stack, const SumProblem& problem, Rows<T> chunk,
               const ChunkSums<T>& sums) {
  for (int sweep = 0; sweep < stack.sweeps(); ++sweep) {
    const Program& program = stack.program(sweep / stack.directions());
    const auto rows = [&](Id id) {
      return id ? chunk.from(0, stack.summand_column(sweep) + program.summand_column(id))
                : Rows<T>{};
    };
    for (const Phase& phase : program.backward.after) {
      if (!phase.is_sum()) continue;
      T* total = as<T>(problem.dparams[sweep * program.params.size() + phase.weight]);
      if (total)
        sums.add(program, phase, total, rows(phase.slots[kFrom]), rows(phase.slots[kOther]));
    }
  }
}

template <class T>
void run_sums(const Stack& stack, const SumProblem& problem) {
  const Kernels<T>& kernels = kernels_for<T>(stack);
  const Index parts = problem.summands.size(), width = stack.summand_column(stack.sweeps());
  const Plan plan =
      plan_sums(stack, parts * problem.rows, machine_of(kernels, thread_count()), forced_plan());
  const Index together = smaller(parts, larger(plan.chunk_rows / problem.rows, 1));
  Arena arena;
  // Whole vectors are read from any column on.
  const Rows<T> chunk =
      arena.rows<T>(together * problem.rows, kernels.stride(width + kernels.lanes));
  with_team(plan.threads, [&](Team& team) {
    const Executor<T> executor(kernels, team, plan);
    for (Index first = 0; first < parts; first += together) {
      executor.checkpoint();
      const Index count = smaller(together, parts - first);
      for (Index i = 0; i < count; ++i) {
        executor.copy({problem.rows, width, chunk.from(i * problem.rows),
                       Rows<T>{as<T>(problem.summands[first + i]), width}});
      }
      add_chunk<T>(stack, problem, chunk, {executor, count * problem.rows, first == 0});
    }
  });
}

}  // namespace

void sum_up(const Stack& stack, const SumProblem& problem) {
  visit_float(stack.compute_type(), [&]<class T>(T) { run_sums<T>(stack, problem); });
}

}  // namespace fastrnn::cpu
