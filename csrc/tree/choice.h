// Decoding and the best k. Marginals under `allow` come from the same weights.
#pragma once

#include "loader.h"

namespace hrnfast {

template <class Tile>
class Choice : public Loader<Tile> {
  using L = Loader<Tile>;

 public:
  using L::L;

 protected:
  using L::all, L::call, L::flat, L::kind, L::tile, L::tree, L::values;
  using typename L::Math, typename L::S, typename L::T, typename L::V;

  // Scores -> the log weight of each subtree, and of the whole row at the root. False if the launch is over.
  HRN_INLINE bool weigh() {
    const bool conditional = kind == Kind::kConditional, masked = call.allow.data && !flat();
    L::load_and([&] {
      if (flat()) S::column_mass_up(tile, values);
    });
    if (conditional) S::template normalise<Kind::kConditional>(tile, values), L::settle_root();
    if (!tile.reaches(kFirstDown)) return false;
    if (!flat()) S::add_down(tile, values, conditional && masked);
    if (!tile.reaches(kSecondUp)) return false;
    if (masked) L::ban_ends();
    if (masked || kind == Kind::kHrn) S::mass_up(tile, values, masked);
    tile.publish_root(values);
    return true;
  }

  HRN_INLINE void choose() {
    if (!weigh()) return;
    const bool stops = call.threshold > 0, chooses = call.op >= Op::kDecode;
    if (stops || !chooses) {
      if (!tile.reaches(kThirdUp)) return;
      const V total = tile.per_row([&](int64_t row) { return tile.root(row); });
      const bool logs = call.op == Op::kLogMarginals;
      tile.map(values, [=](V mass) {
        const V log_marginal =
            (mass < all(kRemoved<T>) ? all(-kInf<T>) : mass) - Math::larger(all(kLowest<T>), total);
        return logs ? log_marginal : Math::exp(log_marginal);
      });
      if (!chooses) return L::store(values);
      stop([least = threshold()](V marginal) { return marginal >= all(least); });
    }
    if (tile.emits(stops ? kThirdUp : kSecondUp)) select();
    if (call.op == Op::kDecode && tile.reaches(kLastDown))
      trace([&](T value, int, int64_t row) { return probability(value, row); });
  }

  // Of the marginals that reach the threshold, only those at which a path may stop stay positive.
  template <class Reaches>
  HRN_INLINE void stop(Reaches reaches) {
    L::fill_extras(values, 0, 0, 0);
    tile.sync();
    S::veto_up(tile, values, reaches);
  }

  HRN_INLINE T threshold() const { return call.threshold < FLT_MIN ? T(FLT_MIN) : T(call.threshold); }

  HRN_INLINE T probability(T value, int64_t row) const {
    return call.threshold > 0 ? fabs(value) : Math::exp_one(value - tile.root(row));
  }

  HRN_INLINE void select() {
    select(call.threshold > 0 ? threshold() : kRemoved<T>, [&](int64_t row, int i, Candidate<T> best) {
      const T total = tile.root(row);
      const bool sound = total == total, found = sound && best.found();
      call.node[row * call.k + i] = found ? best.node : -1;
      static_cast<T*>(call.confidence)[row * call.k + i] = found   ? probability(best.key, row)
                                                           : sound ? 0
                                                                   : total;
    });
  }

  // Ranks the slots that the call asks for and that reach `floor`.
  template <class Emit>
  HRN_INLINE void select(T floor, Emit emit) {
    const int32_t wanted = call.threshold > 0 ? kNode
                           : call.rank < 0    ? kClassEnd
                                              : (call.rank + 1) << kRankShift;
    tile.select(values, wanted >> kRankShift ? ~(kNode | kClassEnd) : wanted, wanted, floor, emit);
  }

  template <class Marginal>
  HRN_INLINE void trace(Marginal marginal_of) {
    tile.each_row([&](int lane, int64_t row) {
      int64_t* path = call.path + row * tree.max_depth;
      T* prob = static_cast<T*>(call.prob) + row * tree.max_depth;
      const int32_t node = call.node[row], length = node < 0 ? 0 : tree.depth[node] + 1;
      for (int32_t d = length; tile.top() && d < tree.max_depth; ++d) path[d] = -1, prob[d] = 0;
      for (int32_t d = length, next = node; d--;) {
        const int32_t v = next, home = tree.home[v];
        next = tree.parent[v];
        if (!L::holds(home)) continue;
        const T marginal = marginal_of(tile.cell(values, home - tile.shape().first_slot, lane), lane, row);
        path[d] = v, prob[d] = marginal;
        if (v == node) static_cast<T*>(call.confidence)[row] = marginal;
      }
    });
  }
};

}  // namespace hrnfast
