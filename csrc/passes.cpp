// Bindings of the tree passes, for hrnfast/ops/native.py.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <optional>
#include <unordered_map>

#include "cpu/backend.h"
#include "cuda/backend.h"

namespace py = pybind11;

namespace hrnfast {
namespace {

using Address = uintptr_t;
using MatrixArgument = std::optional<std::tuple<Address, int64_t, int64_t, int>>;  // address, strides, dtype
using QueueArgument = std::optional<std::tuple<int, Address, Address, int64_t>>;   // None for the CPU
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

Matrix matrix(const MatrixArgument& argument) {
  if (!argument) return {};
  const auto [address, stride, step, dtype] = *argument;
  return {reinterpret_cast<void*>(address), stride, Dtype(dtype), step};
}

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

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

Call make_call(Op op, int kind, int64_t rows, const MatrixArgument& scores, const MatrixArgument& allow) {
  return {op, Kind(kind), rows, matrix(scores), matrix(allow)};
}

void add_tree(int64_t handle, Table parent, Table depth, Table enter, Table leave, Table rank,
              Table classes) {
  const auto copy = [](const Table& table) {
    return std::vector<int32_t>(table.data(), table.data() + table.size());
  };
  trees[handle] = std::make_shared<Tree>(
      Forest{copy(parent), copy(depth), copy(enter), copy(leave), copy(rank), copy(classes)});
}

int64_t dense(QueueArgument where, int64_t handle, int op, int kind, int64_t rows, MatrixArgument scores,
              MatrixArgument allow, MatrixArgument out, MatrixArgument upstream, MatrixArgument saved) {
  Call call = make_call(Op(op), kind, rows, scores, allow);
  call.out = matrix(out), call.upstream = matrix(upstream), call.saved = matrix(saved);
  return run(where, handle, call);
}

int64_t loss(QueueArgument where, int64_t handle, int kind, int64_t rows, MatrixArgument scores,
             Address target, Address weight, int64_t ignore_index, int reduction, double smoothing,
             Address result, MatrixArgument gradient, MatrixArgument upstream) {
  Call call = make_call(Op::kLoss, kind, rows, scores, {});
  call.target = pointer<int64_t>(target), call.weight = pointer(weight), call.ignore_index = ignore_index;
  call.reduction = Reduction(reduction), call.smoothing = smoothing;
  (call.reduction == Reduction::kNone ? call.row_loss : call.loss) = pointer(result);
  call.out = matrix(gradient), call.upstream = matrix(upstream);
  return run(where, handle, call);
}

int64_t choose(QueueArgument where, int64_t handle, int kind, int64_t rows, MatrixArgument scores,
               MatrixArgument allow, double temperature, double threshold, int32_t k, int32_t rank,
               Address node, Address confidence, Address path, Address prob) {
  Call call = make_call(path ? Op::kDecode : Op::kTopK, kind, rows, scores, allow);
  call.temperature = temperature, call.threshold = threshold, call.k = k, call.rank = rank;
  call.node = pointer<int64_t>(node), call.confidence = pointer(confidence);
  call.path = pointer<int64_t>(path), call.prob = pointer(prob);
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
  m.def("rescale", [](QueueArgument where, MatrixArgument values, int64_t count, Address factor) {
    rescale_on_gpu(matrix(values), count, pointer(factor), queue(where));
  });
#endif
  m.attr("has_cuda") = py::hasattr(m, "rescale");
}

}  // namespace hrnfast
