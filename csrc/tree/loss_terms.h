// The parts of a loss that need no tree: each row's label, and the reduction over rows.
#pragma once

#include "call.h"
#include "numbers.h"

namespace hrnfast {

template <class T>
struct Label {
  bool ignored, known;  // a label that is neither is out of range, and never used as an index
  int32_t node;
  T full_weight, weight;  // before and after smoothing takes its share

  HRN_INLINE Label(const Tables& tree, const Call& call, int64_t row) {
    const int64_t target = call.target[row];
    ignored = target == call.ignore_index;
    known = !ignored && target >= 0 && target < tree.nodes;
    node = known ? int32_t(target) : 0;
    full_weight = ignored ? 0 : call.weight ? static_cast<const T*>(call.weight)[node] : 1;
    weight = full_weight * T(1 - call.smoothing);
  }

  HRN_INLINE int32_t position(const Tables& tree) const { return known ? tree.enter[node] : -3; }

  HRN_INLINE T settle(double loss) const { return ignored ? 0 : known ? T(loss) : T(NAN); }

  // The derivative of the result by this row's loss, which has been written; 0 for no gradient.
  HRN_INLINE T scale(const Call& call, int64_t row) const {
    if (ignored || fabs(static_cast<const T*>(call.row_loss)[row]) == kInf<T>) return 0;
    const T upstream = !known ? T(NAN) : call.upstream.data ? *call.upstream.row<T>(row) : 1;
    if (call.reduction != Reduction::kMean) return upstream;
    return *call.total_weight == 0 ? 0 : upstream / T(*call.total_weight);
  }
};

// A team is a set of threads with rank(), size(), sync() and reduce(value, combine).
template <class Team, class Term>
HRN_INLINE double team_sum(Team& team, int64_t count, Term term) {
  double sum = 0;
  for (int64_t i = team.rank(); i < count; i += team.size()) sum += term(i);
  return team.reduce(sum, [](double a, double b) { return a + b; });
}

template <class T, class Team>
HRN_INLINE void begin_loss(Team& team, const Tables& tree, const Call& call) {
  const double total =
      team_sum(team, call.rows, [&](int64_t row) { return Label<T>(tree, call, row).full_weight; });
  if (team.rank() == 0) *call.total_weight = total;
}

template <class T, class Team>
HRN_INLINE void finish_loss(Team& team, const Call& call) {
  double sum =
      team_sum(team, call.rows, [&](int64_t row) { return static_cast<const T*>(call.row_loss)[row]; });
  if (call.reduction == Reduction::kMean) sum = *call.total_weight == 0 ? 0 : sum / *call.total_weight;
  if (team.rank() == 0) *static_cast<T*>(call.loss) = T(sum);
}

}  // namespace hrnfast
