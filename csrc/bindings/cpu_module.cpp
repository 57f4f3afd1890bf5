// fastrnn._cpu
#include "bindings/host.h"
#include "bindings/layer.h"
#include "bindings/loss.h"
#include "bindings/probes.h"
#include "bindings/symbolic.h"
#include "bindings/train.h"
#include "bindings/xla.h"
#include "cpu/backend.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/team.h"
#include "platform/process.h"

namespace fastrnn::bindings {
namespace {

struct Cpu : HostArrays {
  using HostArrays::HostArrays;
  using Frozen = cpu::Frozen;
  static constexpr auto freeze = cpu::freeze;
  static constexpr auto tape_size = cpu::tape_size;
  static constexpr bool kIsHost = true;

  void run(const api::Checked& checked, const Frozen* frozen) const {
    const auto workers = choose_workers();
    cpu::run(checked.stack(), checked.problem, frozen);
  }

  void sum_up(const Stack& stack, const SumProblem& problem) const {
    const auto workers = choose_workers();
    cpu::sum_up(stack, problem);
  }

  void loss(const api::StridedLoss& problem) const {
    const auto workers = choose_workers();
    cpu::loss(problem, problem.logit_stride, problem.grad_stride);
  }

  void linear_loss(const LinearLossProblem& problem) const {
    const auto workers = choose_workers();
    cpu::linear_loss(problem);
  }

  // PyTorch's workers spin between its operations: threads of our own would fight them.
  cpu::OpenMpChoice choose_workers() const { return cpu::OpenMpChoice(!is_numpy()); }
};

unsigned long main_thread;

// Only the main thread handles signals; the others need not wait for the GIL to learn that.
// Inside XLA, what a handler raises could not reach Python as itself.
void run_signal_handlers() {
  if (PyThread_get_thread_ident() != main_thread || xla::is_running()) return;
  const py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

void define_machine(py::module_& module) {
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  // Whichever thread forks is the child's main thread.
  platform::on_fork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
  cpu::set_interrupt_check(run_signal_handlers);
  module.def("available_isas", cpu::available_isas);
  module.def("isa", cpu::current_isa);
  module.def("set_isa", cpu::set_isa);
  module.attr("MAX_THREADS") = cpu::kMaxThreads;
  module.def("num_threads", cpu::thread_count);
  module.def("set_num_threads", cpu::set_thread_count);
  module.def("hash", [](const py::array_t<std::uint32_t, py::array::c_style>& words) {
    const Unlocked unlocked;
    return cpu::current_kernels<float>().hash(words.data(), words.size());
  });
  module.def(
      "fma_peak",
      [](const std::string& dtype) {
        return cpu::measure_peak(DType(api::choice("dtype", dtype, {"float32", "float64"})));
      },
      py::call_guard<Unlocked>());
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  // pybind11 gives up the GIL while it first looks NumPy up: that must not meet an exit or a fork.
  py::dtype::of<float>();
  translate_errors();
  define_layer<Cpu>(module);
  define_losses<Cpu>(module);
  define_symbolic<Layer<Cpu>>(module);
  define_train(module);
  define_machine(module);
  define_probes<Layer<Cpu>>(module);
  module.attr("xla_handler") = py::capsule(reinterpret_cast<void*>(xla::handler));
  module.def("xla_results", xla::results_of);
}

}  // namespace fastrnn::bindings
