// Bindings of the tree passes, for hrnfast/ops/launchers.py.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <optional>
#include <unordered_map>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "tensors.h"

namespace py = pybind11;

namespace hrnfast {
namespace {

using Tensor = py::handle;  // or None
// The device, the stream, and the workspace with its bytes; None for the CPU.
using QueueArgument = std::optional<std::tuple<int, uintptr_t, uintptr_t, int64_t>>;
using Table = py::array_t<int32_t, py::array::c_style | py::array::forcecast>;

// Tests change these two. The GIL guards them and the trees.
const VectorWidth* cpu_width = nullptr;  // null for the GPU's program on host threads
LayoutRules gpu_rules = kGpuRules;

struct Tree {
  explicit Tree(Forest source) : forest(std::move(source)), whole(forest) {}

  const TiledLayout& tiled() { return cut ? *cut : cut.emplace(forest, gpu_rules); }

  Forest forest;
  CpuTree whole;
  std::optional<TiledLayout> cut;
  std::map<int, std::shared_ptr<DeviceTables>> devices;
};

// Never destroyed: CUDA may be gone by the time that the process exits.
auto& trees = *new std::unordered_map<int64_t, std::shared_ptr<Tree>>;

[[maybe_unused]] Queue queue(const QueueArgument& argument) {
  const auto [device, stream, workspace, bytes] = *argument;
  return {device, stream, workspace, bytes};
}

void check_targets(const Call& call, int32_t nodes) {
  for (int64_t row = 0; call.target && row < call.rows; ++row) {
    if (const int64_t target = call.target[row];
        target != call.ignore_index && (target < 0 || target >= nodes)) {
      throw py::index_error("target " + std::to_string(target) + " in row " + std::to_string(row) +
                            " is out of range: the taxonomy has " + std::to_string(nodes) + " nodes");
    }
  }
}

// Returns the bytes of GPU workspace that the call needs and was not given, else 0.
int64_t run(const QueueArgument& where, int64_t handle, const Call& call) {
  const auto found = trees.find(handle);
  if (found == trees.end()) throw std::runtime_error("the Taxonomy that this graph was traced with is gone");
  const std::shared_ptr<Tree> tree = found->second;
  if (where) {
#ifdef HRNFAST_CUDA
    auto& tables = tree->devices[queue(where).device];
    if (!tables) tables = upload(tree->tiled(), queue(where));
    return run_on_gpu(tree->tiled(), *tables, call, queue(where));
#else
    throw std::runtime_error("hrnfast was built without CUDA");
#endif
  }
  check_targets(call, tree->forest.parent.size());
  if (cpu_width || call.masked_gradient()) {
    const VectorWidth& width = cpu_width ? *cpu_width : vector_widths()[0];
    py::gil_scoped_release unlocked;
    run_on_cpu(width, tree->whole, call);
  } else {
    run_on_host_team(tree->tiled(), call);
  }
  return 0;
}

Call make_call(Op op, int kind, Tensor scores, Tensor allow) {
  return {op, Kind(kind), Tensors::rows(scores), Tensors::matrix(scores), Tensors::matrix(allow)};
}

void add_tree(int64_t handle, Table parent, Table depth, Table enter, Table leave, Table rank,
              Table classes) {
  const auto copy = [](const Table& table) {
    return std::vector<int32_t>(table.data(), table.data() + table.size());
  };
  trees[handle] = std::make_shared<Tree>(
      Forest{copy(parent), copy(depth), copy(enter), copy(leave), copy(rank), copy(classes)});
}

int64_t dense(QueueArgument where, int64_t handle, int op, int kind, Tensor scores, Tensor allow, Tensor out,
              Tensor upstream, Tensor saved) {
  Call call = make_call(Op(op), kind, scores, allow);
  call.out = Tensors::matrix(out), call.upstream = Tensors::matrix(upstream),
  call.saved = Tensors::matrix(saved);
  return run(where, handle, call);
}

int64_t loss(QueueArgument where, int64_t handle, int kind, Tensor scores, Tensor target, Tensor weight,
             int64_t ignore_index, int reduction, double smoothing, Tensor result, Tensor gradient,
             Tensor upstream) {
  Call call = make_call(Op::kLoss, kind, scores, py::none());
  call.target = Tensors::address<int64_t>(target), call.weight = Tensors::address(weight),
  call.ignore_index = ignore_index;
  call.reduction = Reduction(reduction), call.smoothing = smoothing;
  (call.reduction == Reduction::kNone ? call.row_loss : call.loss) = Tensors::address(result);
  call.out = Tensors::matrix(gradient), call.upstream = Tensors::matrix(upstream);
  call.upstream.stride = call.upstream.step;  // one value a row
  return run(where, handle, call);
}

int64_t choose(QueueArgument where, int64_t handle, int kind, Tensor scores, Tensor allow, double temperature,
               double threshold, int32_t k, int32_t rank, Tensor node, Tensor confidence, Tensor path,
               Tensor prob) {
  Call call = make_call(path.is_none() ? Op::kTopK : Op::kDecode, kind, scores, allow);
  call.temperature = temperature, call.threshold = threshold, call.k = k, call.rank = rank;
  call.node = Tensors::address<int64_t>(node), call.confidence = Tensors::address(confidence);
  call.path = Tensors::address<int64_t>(path), call.prob = Tensors::address(prob);
  return run(where, handle, call);
}

// A `tile` above 0 sets the size of GPU tiles for trees that have not been cut yet.
void select_backend(const std::string& name, int32_t tile) {
  cpu_width = name == "team" ? nullptr : &vector_widths()[0];
  for (const VectorWidth& width : vector_widths()) {
    if (width.name == name) cpu_width = &width;
  }
  gpu_rules = kGpuRules;
  if (tile > 0) gpu_rules.one_tile = gpu_rules.tile = std::min(tile, kGpuRules.one_tile);
}

}  // namespace

void bind_passes(py::module_& m) {
  select_backend("", 0);
  m.def("add_tree", add_tree);
  m.def("drop_tree", [](int64_t handle) { trees.erase(handle); });
  m.def("dense", dense);
  m.def("loss", loss);
  m.def("choose", choose);
  m.def("select_backend", select_backend);
  py::list widths;
  for (const VectorWidth& width : vector_widths()) widths.append(width.name);
  m.attr("vector_widths") = py::tuple(widths);
#ifdef HRNFAST_CUDA
  m.def("rescale", [](QueueArgument where, Tensor values, int64_t count, Tensor factor) {
    rescale_on_gpu(Tensors::matrix(values), count, Tensors::address(factor), queue(where));
  });
#endif
  m.attr("has_cuda") = py::hasattr(m, "rescale");
}

}  // namespace hrnfast
