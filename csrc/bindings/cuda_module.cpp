// fastrnn._cuda
#include "bindings/device.h"
#include "bindings/layer.h"
#include "bindings/loss.h"
#include "cuda/backend.h"
#include "cuda/runtime/blas.h"
#include "cuda/runtime/plan.h"

namespace fastrnn::bindings {
namespace {

// Hands problems on, once whatever they have on the host is on the device.
class Cuda : public DeviceArrays {
 public:
  using Frozen = cuda::Frozen;
  static constexpr bool kIsHost = false;
  static constexpr auto tape_size = cuda::tape_size;

  using DeviceArrays::DeviceArrays;

  // The first call packs, once the batch is known.
  static std::unique_ptr<Frozen> freeze(const Stack&, std::span<const Dense>, Precision) {
    return std::make_unique<Frozen>();
  }

  void run(const api::Checked& checked, const Frozen* frozen) {
    const Stack& stack = checked.stack();
    Problem problem = checked.problem;
    Padding& padding = problem.padding;
    if (!padding.lengths_on_host) move_to_device(padding.lengths, problem.batch);
    if (padding.order && padding.order_on_host)
      padding.order = call().upload(padding.order, problem.batch);
    move_to_device<std::uint8_t>(padding.mask, problem.batch, problem.steps);
    move_to_device<std::uint8_t>(padding.reset, problem.batch, problem.steps);
    if (stack.first.reads_tokens) move_to_device<Index>(problem.x, problem.batch, problem.steps);
    cuda::run(call(), stack, problem, checked.seed_offset, frozen);
  }

  void loss(LossProblem problem) {
    move_criterion(problem.criterion);
    cuda::loss(call(), problem);
  }

  void linear_loss(LinearLossProblem problem) {
    const auto candidates = candidates_of(problem.criterion);
    move_criterion(problem.criterion);
    cuda::linear_loss(call(), problem, candidates ? &*candidates : nullptr);
  }

 private:
  void move_criterion(Criterion& c) {
    move_to_device<Index>(c.targets, c.batch, c.steps);
    move_to_device<double>(c.weights, c.batch, c.steps);
    move_to_device(c.lengths, c.batch);
    move_to_device(c.dloss, c.dloss_is_scalar ? 1 : c.results());
  }

  // The positions that nothing on the host rules out. The size of a product must be known without
  // waiting for the device.
  std::optional<std::vector<Position>> candidates_of(const Criterion& c) const {
    const bool lengths = is_on_host(c.lengths), targets = is_on_host(c.targets.data);
    const bool weights = is_on_host(c.weights.data);
    if (!lengths && !targets && !weights) return {};
    std::vector<Position> candidates;
    for (std::int32_t row = 0; row < c.batch; ++row) {
      const Index steps = lengths ? smaller(c.lengths[row], c.steps) : c.steps;
      for (std::int32_t step = 0; step < steps; ++step) {
        if (targets && c.target(row, step) == c.ignore_index) continue;
        if (weights && *c.weights.at<double>(row, step) == 0) continue;
        candidates.push_back({row, step});
      }
    }
    return candidates;
  }
};

void override_plan(std::optional<std::string> route, std::optional<int> slices,
                   std::optional<int> rows, std::optional<int> laps,
                   std::optional<int> chunk_rows) {
  for (const auto& size : {slices, rows, laps, chunk_rows}) {
    if (size && *size < 1) throw py::value_error("sizes must be positive");
  }
  cuda::PlanOverride forced{{}, slices, rows, laps, chunk_rows};
  if (route) forced.route = cuda::Route(api::choice("route", *route, cuda::kRouteNames));
  cuda::override_plan(forced);
}

py::tuple last_routes() {
  const auto name = [](cuda::PassKind pass) {
    return cuda::kRouteNames[int(cuda::last_plan(pass).route)];
  };
  return py::make_tuple(name(cuda::PassKind::kForward), name(cuda::PassKind::kBackward));
}

py::tuple last_plans() {
  const auto describe = [](cuda::PassKind pass) {
    using namespace py::literals;
    const cuda::Plan& plan = cuda::last_plan(pass);
    return py::dict("route"_a = cuda::kRouteNames[int(plan.route)], "slices"_a = plan.slices,
                    "units"_a = plan.units, "rows"_a = plan.rows, "laps"_a = plan.laps,
                    "tasks"_a = plan.tasks(), "arithmetic"_a = int(plan.arithmetic),
                    "chunks"_a = plan.chunks, "depth"_a = plan.depth, "parts"_a = plan.parts,
                    "warps"_a = plan.product_warps(), "terms"_a = plan.terms);
  };
  return py::make_tuple(describe(cuda::PassKind::kForward), describe(cuda::PassKind::kBackward));
}

py::object probe(py::handle input_in, py::handle device) {
  DeviceArrays arrays(device);
  const Array input = arrays.view(input_in, "input");
  const Result output = arrays.empty({cuda::kWarp, cuda::kProbeResults}, DType::kFloat32);
  const void* values = input.of(DType::kFloat32).shaped({cuda::kWarp, 8}, "").dense();
  cuda::probe(arrays.call(), static_cast<const float*>(values), static_cast<float*>(output.data));
  return output.object;
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  using namespace py::literals;
  translate_errors();
  define_layer<Cuda>(module);
  define_losses<Cuda>(module);
  module.def("device_count", cuda::runtime::device_count);
  module.def("has_context", cuda::runtime::has_context);
  module.def("load_blas", cuda::load_blas);
  module.def("override_plan", override_plan, "route"_a = py::none(), "slices"_a = py::none(),
             "rows"_a = py::none(), "laps"_a = py::none(), "chunk_rows"_a = py::none());
  module.def("last_routes", last_routes);
  module.def("last_plans", last_plans);
  module.def("probe", probe);
}

}  // namespace fastrnn::bindings
