// Every op on random trees, through every backend that runs without a GPU, for the sanitizers to watch.
// Buffers have their exact sizes. Results must equal the portable width's, which pytest holds to the oracle.
#include <cstdio>
#include <functional>
#include <random>
#include <thread>

#include "../../csrc/cpu/backend.h"
#include "../../csrc/cuda/backend.h"

using namespace hrnfast;

namespace {

std::mt19937 generator(0);

int32_t below(int32_t n) { return generator() % n; }

// A random recursive tree with a few wide families. Classes are any nodes, and may repeat.
Forest random_forest(int32_t size) {
  Forest f;
  for (int32_t v = 0; v < size; ++v) {
    f.parent.push_back(below(below(3) ? v + 1 : std::min(v + 1, 3)) - 1);
    f.depth.push_back(f.parent[v] < 0 ? 0 : f.depth[f.parent[v]] + 1);
  }
  f.rank = f.depth, f.enter = f.leave = f.parent;
  int32_t position = 0;
  const std::function<void(int32_t)> visit = [&](int32_t parent) {
    for (int32_t v = 0; v < size; ++v) {
      if (f.parent[v] == parent) f.enter[v] = position++, visit(v), f.leave[v] = position;
    }
  };
  visit(-1);
  for (int32_t column = below(size) + 1; column--;) f.classes.push_back(below(size));
  return f;
}

struct Case {
  Op op;
  Kind kind;
  bool option;  // a mask, or label smoothing
  int64_t rows;
  unsigned seed;
};

// Runs a case, and returns all of its outputs.
template <class T>
std::vector<double> outputs(const Forest& forest, const Case& c,
                            const std::function<void(const Call&)>& run) {
  std::mt19937 own(c.seed);
  const auto normal = [&](int64_t count) {
    std::vector<T> values(count);
    for (T& value : values) value = std::normal_distribution<T>()(own);
    return values;
  };
  const Dtype dtype = sizeof(T) == 4 ? Dtype::kFloat32 : Dtype::kFloat64;
  const int64_t nodes = forest.parent.size(), columns = forest.classes.size(), k = c.op == Op::kTopK ? 3 : 1;
  const int64_t width = c.kind == Kind::kFlat ? columns : nodes,
                out_width = c.op < Op::kPathSum ? nodes : width;
  const int64_t depth = *std::max_element(forest.depth.begin(), forest.depth.end()) + 1;
  auto scores = normal(c.rows * width), upstream = normal(c.rows * nodes), saved = normal(c.rows * nodes);
  std::vector<T> out(c.rows * out_width), loss(1), confidence(c.rows * k), prob(c.rows * depth);
  std::vector<int64_t> target(c.rows), node(c.rows * k), path(c.rows * depth);
  std::vector<uint8_t> allow(c.rows * columns);
  for (auto& label : target) label = own() % 5 ? int64_t(own() % nodes) : -100;
  for (auto& allowed : allow) allowed = own() % 3 > 0;

  Call call{c.op, c.kind, c.rows, {scores.data(), width, dtype}};
  if (c.op <= Op::kLoss) call.out = {out.data(), out_width, dtype};
  if (c.op < Op::kLoss)
    call.upstream = {upstream.data(), nodes, dtype}, call.saved = {saved.data(), nodes, dtype};
  const bool backward = c.op == Op::kMarginalsBackward || c.op == Op::kLogMarginalsBackward;
  if (c.option && (c.op < Op::kPathSum || backward || c.op > Op::kLoss))
    call.allow = {allow.data(), columns, Dtype::kBool};
  if (c.op == Op::kLoss) {
    call.target = target.data(), call.ignore_index = -100, call.reduction = Reduction::kMean;
    call.smoothing = 0.1 * c.option, call.loss = loss.data();
  }
  call.k = k, call.rank = c.op == Op::kTopK && c.seed % 2 ? 1 : -1;
  call.threshold = c.op == Op::kDecode && c.seed % 2 ? 0.123 : 0;
  call.node = node.data(), call.confidence = confidence.data(), call.path = path.data(),
  call.prob = prob.data();
  std::thread(run, call).join();  // a new thread has new scratch, of the exact size

  std::vector<double> all(path.begin(), path.end());
  for (const auto* part : {&out, &loss, &confidence, &prob})
    all.insert(all.end(), part->begin(), part->end());
  return all;
}

template <class T>
int mismatches(const Forest& forest, const Case& c) {
  LayoutRules sectioned = kCpuRules;
  sectioned.section = 64;
  const CpuTree whole(forest, sectioned);
  const auto on = [&](const VectorWidth& width) {
    return outputs<T>(forest, c, [&](const Call& call) { run_on_cpu(width, whole, call); });
  };
  std::vector<std::vector<double>> results;
  const bool masked_gradient = c.option && c.kind != Kind::kFlat &&
                               (c.op == Op::kMarginalsBackward || c.op == Op::kLogMarginalsBackward);
  for (const VectorWidth& width : vector_widths()) results.push_back(on(width));
  for (int32_t tile : {kGpuRules.one_tile, 40}) {
    LayoutRules rules = kGpuRules;
    rules.one_tile = rules.tile = tile;
    const TiledLayout tiled(forest, rules);
    if (c.rows < 3 && !masked_gradient)
      results.push_back(outputs<T>(forest, c, [&](const Call& call) { run_on_host_team(tiled, call); }));
  }
  const auto expected = on(vector_widths().back());
  const auto near = [](double a, double b) { return a == b || fabs(a - b) <= 1e-4 * (1 + fabs(b)); };
  return std::count_if(results.begin(), results.end(), [&](const auto& result) {
    return !std::equal(result.begin(), result.end(), expected.begin(), near);
  });
}

}  // namespace

int main() {
  int cases = 0, failures = 0;
  for (int32_t size : {1, 17, 150, 300}) {
    const Forest forest = random_forest(size);
    for (int op = 0; op <= int(Op::kTopK); ++op) {
      const bool bare =
          (Op(op) >= Op::kPathSum && Op(op) <= Op::kSubtreeMax) || Op(op) == Op::kSubtreeMaxBackward;
      for (int kind = 0; kind < (bare ? 1 : 3); ++kind) {
        for (int variant = 0; variant < 3; ++variant, ++cases) {
          const Case c{Op(op), Kind(kind), below(2) > 0, variant ? variant : 27, unsigned(generator())};
          if (below(2) ? mismatches<float>(forest, c) : mismatches<double>(forest, c)) {
            ++failures, printf("mismatch: size %d, op %d, kind %d, variant %d\n", size, op, kind, variant);
          }
        }
      }
    }
  }
  printf("%d cases, %d mismatches\n", cases, failures);
  return failures > 0;
}
