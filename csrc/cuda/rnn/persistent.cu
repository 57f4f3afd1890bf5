// The launches of a persistent route.
#include "cuda/rnn/persistent.h"

namespace fastrnn::cuda {
namespace {

// Packs the weights before the first launch, and empties the mailboxes before each.
template <class Sums>
void prepare(const Call& call, const Job& job) {
  const Index packed =
      job.first_task == 0 && !job.buffers.is_packed ? job.plan.weight_vectors() : 0;
  for_each(call, 1, packed + job.plan.mail_vectors(), [=] FASTRNN_LAMBDA(Index, int i) {
    const Plan& plan = job.plan;
    if (i >= packed) {
      job.buffers.mail[i - packed] = {};
      return;
    }
    const int block = i / plan.packed_vectors();
    job.buffers.weights[i] = pack_vector<Sums>(plan, job.sweeps.of[block / plan.slices].weight_hh,
                                               block % plan.slices, i % plan.packed_vectors());
  });
}

}  // namespace

bool run_persistent(const Call& call, const Program& program, const Plan& plan,
                    const SimpleSweeps& sweeps, const PersistentBuffers& buffers) {
  Job job{plan, sweeps, buffers, 0};
  const auto launch_pass = plan.pass == PassKind::kForward ? launch_forward : launch_backward;
  for (; job.first_task < plan.tasks(); job.first_task += plan.groups) {
    visit_arithmetic(plan.arithmetic, [&](auto sums) { prepare<decltype(sums)>(call, job); });
    const Launch shape{smaller(plan.groups, plan.tasks() - job.first_task) * plan.slices,
                       plan.threads, plan.shared_bytes,
                       plan.route == Route::kCluster ? plan.slices : 1, plan.route == Route::kGrid};
    if (launch_pass(call, shape, program, job)) continue;
    if (job.first_task == 0) return false;
    throw std::runtime_error("CUDA refused a launch that it had just accepted");
  }
  return true;
}

}  // namespace fastrnn::cuda
