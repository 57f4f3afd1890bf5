// Runs a stack's sweeps at the same time, for batches too small to be shared out by rows.
//
// Each task has a run of the sweeps' parts. In a round it takes the chunk that the task before it
// took in the last, so threads meet once for each chunk, not at each step.
#pragma once

#include <deque>

#include "cpu/rnn/sweep.h"
#include "cpu/runtime/isa.h"

namespace fastrnn::cpu {

// The sweeps are in the order of the pass, and all go the same way.
template <class T>
void run_pipeline(const CallContext<T>& call, const std::deque<SweepRunner<T>>& sweeps,
                  const Executor<T>& executor) {
  const std::vector<int> cuts = plan_pipeline(call.stack, call.problem.batch, call.problem.backward,
                                              machine_of(call.kernels, call.plan.threads));
  const Index tasks = cuts.size() - 1;
  bool first = true;
  for (const Group& group : call.schedule.groups(0)) {
    std::vector<Chunk> chunks;
    group.for_each_chunk(call.plan.chunk_rows, sweeps[0].is_descending(), [&](Chunk chunk) {
      chunk.scratch = chunks.size() % kParts * call.schedule.max_chunk_rows;
      chunks.push_back(chunk);
    });
    const Index count = chunks.size();

    for (const SweepRunner<T>& sweep : sweeps) sweep.begin(group);
    for (Index round = 0; round < count + tasks - 1; ++round) {
      executor.checkpoint();
      executor.for_each(Split::kPipeline, tasks, [&](Index task, const Executor<T>& own) {
        const Index i = round - task;
        if (i < 0 || i >= count) return;
        const ChunkSums<T> sums{own, chunks[i].count, first && i == 0};
        for (int part = cuts[task]; part < cuts[task + 1]; ++part) {
          sweeps[part / kParts].run(Part(part % kParts), group, chunks[i], 0, sums);
        }
      });
    }
    for (const SweepRunner<T>& sweep : sweeps) sweep.end(group);
    first &= count == 0;
  }
  for (std::size_t i = 0; first && i < sweeps.size(); ++i) sweeps[i].zero_sums(0, executor);
}

}  // namespace fastrnn::cpu
