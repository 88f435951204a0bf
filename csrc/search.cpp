// Exact best-first search down a "conditional" head, scoring only the sibling groups that it opens.
//
// A node's marginal bounds all those below it. So the open node of highest marginal is expanded next,
// and the search ends when none can beat the k-th best answer found.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <limits>
#include <new>
#include <vector>

#include "dots.h"
#include "parallel.h"

namespace hrnfast {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();
constexpr int8_t kAnswer = 1, kLeads = 2;  // a node may be returned; such a node lies below it

enum class Outcome { kDone, kUnsound, kTooLong };  // unsound: a score was NaN or +inf

struct Entry {
  double log_marginal;
  int32_t node;
  int64_t above;  // the parent's index among the expanded entries
};

// Ties go to the lowest id.
bool better(const Entry& a, const Entry& b) {
  return a.log_marginal != b.log_marginal ? a.log_marginal > b.log_marginal : a.node < b.node;
}
bool worse(const Entry& a, const Entry& b) { return better(b, a); }

template <class T>
struct Head {
  const T* weight;          // [nodes, width]
  const T* bias;            // [nodes], or null
  const int32_t* offsets;   // the children of v are children[offsets[v] .. offsets[v + 1]);
  const int32_t* children;  // v = nodes gives the top level
  const int8_t* answers;    // kAnswer and kLeads
  int64_t nodes, width;
  double temperature;
};

template <class T>
class Search {
 public:
  // With a threshold, an answer is a node that reaches it while none of its children does.
  Search(const Head<T>& head, size_t k, double threshold) : head_(head), k_(k), threshold_(threshold) {}

  // Stops rather than score more than `budget` nodes.
  Outcome run(const T* x, int64_t budget) {
    open_.assign(1, {0.0, static_cast<int32_t>(head_.nodes), -1});
    found_.clear();
    expanded_.clear();
    scored_ = 0;
    while (!open_.empty() && may_win(open_.front().log_marginal)) {
      std::pop_heap(open_.begin(), open_.end(), worse);
      expanded_.push_back(open_.back());
      open_.pop_back();
      const int32_t* family = head_.offsets + expanded_.back().node;
      const int64_t size = family[1] - family[0];
      if ((scored_ += size) > budget) return Outcome::kTooLong;
      if (!expand(x, head_.children + family[0], size)) return Outcome::kUnsound;
    }
    std::sort_heap(found_.begin(), found_.end(), better);
    return Outcome::kDone;
  }

  const std::vector<Entry>& found() const { return found_; }
  int64_t scored() const { return scored_; }

  // Writes the path to `end`, from the top, and the marginals along it.
  void trace(const Entry& end, int64_t* path, double* logs) const {
    int64_t length = 0;
    for (const Entry* at = &end; at->above >= 0; at = &expanded_[at->above], ++length) {
      path[length] = at->node;
      logs[length] = at->log_marginal;
    }
    std::reverse(path, path + length);
    std::reverse(logs, logs + length);
  }

 private:
  bool may_win(double log_marginal) const {
    return found_.size() < k_ || log_marginal >= found_.front().log_marginal;
  }

  void offer(const Entry& entry) {
    found_.push_back(entry);
    std::push_heap(found_.begin(), found_.end(), better);
    if (found_.size() <= k_) return;
    std::pop_heap(found_.begin(), found_.end(), better);
    found_.pop_back();
  }

  bool expand(const T* x, const int32_t* group, int64_t size) {
    const Entry parent = expanded_.back();
    scores_.resize(size);
    const auto row = [=](int64_t i) { return group[i]; };
    score_rows(x, 1, head_.weight, head_.bias, head_.width, size, row, scores_.data());

    double peak = kNever, total = 0;
    for (double s : scores_) {
      if (!(s < -kNever)) return false;
      peak = std::max(peak, s);
    }
    const auto below_peak = [&](double s) { return (s - peak) / head_.temperature; };
    for (double s : scores_) total += s == kNever ? 0 : std::exp(static_cast<T>(below_peak(s)));
    const double log_total = std::log(total);

    bool continues = false;
    for (int64_t i = 0; i < size; ++i) {
      if (scores_[i] == kNever) continue;
      const double log_marginal = parent.log_marginal + (below_peak(scores_[i]) - log_total);
      // The threshold is held against the marginal as it will be reported.
      if (threshold_ > 0 && static_cast<T>(std::exp(log_marginal)) < static_cast<T>(threshold_)) continue;
      continues = true;
      if (!may_win(log_marginal)) continue;
      const Entry child{log_marginal, group[i], static_cast<int64_t>(expanded_.size()) - 1};
      if (head_.answers[child.node] & kAnswer) offer(child);
      if (head_.answers[child.node] & kLeads) {
        open_.push_back(child);
        std::push_heap(open_.begin(), open_.end(), worse);
      }
    }
    if (threshold_ > 0 && !continues && parent.above >= 0) offer(parent);
    return true;
  }

  const Head<T>& head_;
  const size_t k_;
  const double threshold_;
  std::vector<Entry> open_, found_, expanded_;  // heaps with the best and the worst on top, and a log
  std::vector<T> scores_;
  int64_t scored_ = 0;
};

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// nodes and logs are [rows, k], path and path_logs [rows, depth] (to the best answer), scored [rows].
// The caller fills them with padding first. A row with a NaN or +inf score gets NaN in logs.
// Each thread may score `grant` nodes and `per_row` more for each row; false if that was too few.
template <class T>
bool search(uintptr_t features, uintptr_t weight, uintptr_t bias, uintptr_t offsets, uintptr_t children,
            uintptr_t answers, uintptr_t nodes, uintptr_t logs, uintptr_t path, uintptr_t path_logs,
            uintptr_t scored, int64_t rows, int64_t count, int64_t width, int64_t depth, int64_t k,
            double threshold, double temperature, int64_t grant, int64_t per_row) {
  const Head<T> head{
      at<T>(weight), at<T>(bias), at<int32_t>(offsets), at<int32_t>(children), at<int8_t>(answers),
      count,         width,       temperature};
  std::atomic<bool> exhausted = false, too_long = false;
  parallel_for(rows, 1, [&](int64_t begin, int64_t end) {
    try {
      Search<T> search(head, k, threshold);
      for (int64_t row = begin, budget = grant; row < end && !too_long; ++row) {
        const Outcome outcome = search.run(at<T>(features) + row * width, budget += per_row);
        budget -= at<int64_t>(scored)[row] = search.scored();
        if (outcome == Outcome::kTooLong) too_long = true;
        if (outcome == Outcome::kUnsound) std::fill_n(at<double>(logs) + row * k, k, std::nan(""));
        if (outcome != Outcome::kDone || search.found().empty()) continue;
        int64_t slot = row * k;
        for (const Entry& entry : search.found()) {
          at<int64_t>(nodes)[slot] = entry.node;
          at<double>(logs)[slot++] = entry.log_marginal;
        }
        search.trace(search.found()[0], at<int64_t>(path) + row * depth, at<double>(path_logs) + row * depth);
      }
    } catch (const std::bad_alloc&) {
      exhausted = true;
    }
  });
  if (exhausted) throw std::bad_alloc();
  return !too_long;
}

// out [rows, count] = F.linear(x, weight, bias), for searches that advance a few rows at a time.
void linear(uintptr_t x, uintptr_t weight, uintptr_t bias, uintptr_t out, int64_t rows, int64_t count,
            int64_t width) {
  const auto row = [](int64_t i) { return i; };
  score_rows(at<float>(x), rows, at<float>(weight), at<float>(bias), width, count, row, at<float>(out));
}

}  // namespace

void bind_search(pybind11::module_& m) {
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  m.def("search_float32", &search<float>, Unlocked());
  m.def("search_float64", &search<double>, Unlocked());
  m.def("linear_float32", &linear, Unlocked());
}

}  // namespace hrnfast
