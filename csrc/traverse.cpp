// Top-down classification in a learned hierarchy, a tree or a DAG, with linear classifiers.
//
// Inner node v scores s = weight[v] . x + bias[v] and sends x to children[v][s > 0]. The other child
// is followed too while the |s| overruled along the path sum to less than `slack`. A path ends at a
// leaf or after `depth` steps; the classes of the nodes where paths end compete one against the rest.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <queue>
#include <tuple>
#include <utility>
#include <vector>

#include "parallel.h"

namespace py = pybind11;

namespace hrnfast {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

#if defined(__x86_64__)
__attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#endif
float dot(const float* a, const float* b, int64_t n) {
  constexpr int kLanes = 64;  // independent sums, which the compiler keeps in vector registers
  float sums[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes)
    for (int j = 0; j < kLanes; ++j) sums[j] += a[i + j] * b[i + j];
  for (int j = 0; j < n - i; ++j) sums[j] += a[i + j] * b[i + j];
  for (int j = 0; j < 16; ++j) sums[j] = (sums[j] + sums[j + 16]) + (sums[j + 32] + sums[j + 48]);
  for (int j = 0; j < 4; ++j) sums[j] = (sums[j] + sums[j + 4]) + (sums[j + 8] + sums[j + 12]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The M inner nodes come first and precede their children. Node v holds the classes
// members[spans[v][0] : spans[v][1]]. Row M + c of weight scores class c. Python has checked all this.
struct Hierarchy {
  const int32_t *children, *spans, *members;
  const float *weight, *bias;
  int64_t inner, width;

  float score(int64_t row, const float* x) const { return dot(weight + row * width, x, width) + bias[row]; }
};

class Descent {
 public:
  Descent(const Hierarchy& hierarchy, int32_t depth, float slack)
      : h(hierarchy), depth(depth), slack(slack) {}

  // The class of x, and how many classifiers were evaluated to find it.
  std::pair<int64_t, int64_t> operator()(const float* x) {
    const int64_t evaluations = collect(x);
    if (candidates.size() == 1) return {candidates[0], evaluations};
    int32_t best = candidates[0];
    float highest = -INFINITY;
    for (int32_t c : candidates) {
      const float score = h.score(h.inner + c, x);
      if (score > highest) highest = score, best = c;
    }
    return {best, evaluations + static_cast<int64_t>(candidates.size())};
  }

 private:
  using Visit = std::tuple<int32_t, float, int32_t>;  // node, overruled so far, steps so far

  // Fills `candidates`. Taking nodes in order of id meets a shared node once, by its best path.
  int64_t collect(const float* x) {
    candidates.clear();
    int64_t evaluations = 0;
    int32_t previous = -1;
    for (waiting.emplace(0, 0.f, 0); !waiting.empty();) {
      const auto [node, overruled, steps] = waiting.top();
      waiting.pop();
      if (std::exchange(previous, node) == node) continue;
      if (node >= h.inner || steps >= depth) {
        candidates.insert(candidates.end(), h.members + h.spans[2 * node], h.members + h.spans[2 * node + 1]);
        continue;
      }
      const float score = h.score(node, x), detour = overruled + std::abs(score);
      ++evaluations;
      waiting.emplace(h.children[2 * node + (score > 0)], overruled, steps + 1);
      if (detour < slack) waiting.emplace(h.children[2 * node + !(score > 0)], detour, steps + 1);
    }
    std::sort(candidates.begin(), candidates.end());
    candidates.erase(std::unique(candidates.begin(), candidates.end()), candidates.end());
    return evaluations;
  }

  const Hierarchy& h;
  const int32_t depth;
  const float slack;
  std::priority_queue<Visit, std::vector<Visit>, std::greater<>> waiting;
  std::vector<int32_t> candidates;
};

py::tuple traverse(const Array<float>& features, const Array<int32_t>& children, const Array<int32_t>& spans,
                   const Array<int32_t>& members, const Array<float>& weight, const Array<float>& bias,
                   int32_t depth, float slack) {
  const Hierarchy h{children.data(), spans.data(),      members.data(), weight.data(),
                    bias.data(),     children.shape(0), weight.shape(1)};
  if (features.ndim() != 2 || features.shape(1) != h.width)
    throw py::value_error("features must be [rows, width]");
  const int64_t rows = features.shape(0);
  Array<int64_t> classes(rows), costs(rows);
  int64_t *found = classes.mutable_data(), *cost = costs.mutable_data();
  const float* x = features.data();
  std::atomic<bool> finite = true;
  {
    py::gil_scoped_release unlocked;
    parallel_for(rows, 16, [&](int64_t begin, int64_t end) {
      Descent descend(h, depth, slack);
      for (int64_t i = begin; i < end; ++i) {
        const float* row = x + i * h.width;
        if (!std::isfinite(dot(row, row, h.width))) finite = false;
        std::tie(found[i], cost[i]) = descend(row);
      }
    });
  }
  if (!finite) throw py::value_error("the features contain NaN, infinity or a value too large for float32");
  return py::make_tuple(classes, costs);
}

}  // namespace

void bind_traverse(py::module_& module) { module.def("traverse", &traverse); }

}  // namespace hrnfast
