// Each op as a sequence of steps on one tile of one row (on the CPU, of up to a vector of rows).
//
// A tree of many tiles takes several launches, each of which runs the program again from its start. A
// launch stops where `reaches(phase)` fails, and does once-only work where `emits(phase)` holds. For a
// tree of one tile both always hold.
#pragma once

#include "loss_terms.h"
#include "steps.h"

namespace hrnfast {

enum Phase { kFirstUp, kFirstDown, kSecondUp, kThirdUp, kLastDown, kPhases };

// Whether the distribution comes from Program::weigh, not from Steps::normalise alone.
HRN_INLINE bool weighed(const Call& call) {
  return call.op >= Op::kDecode || (call.allow.data && call.kind != Kind::kFlat);
}

inline bool has_phase(const Call& call, Phase phase) {
  if (weighed(call)) {
    const bool third = call.op < Op::kDecode || call.threshold > 0;
    const bool used[] = {call.kind == Kind::kConditional, call.kind != Kind::kFlat, true, third,
                         call.op == Op::kDecode};
    return used[phase];
  }
  const bool up_only = call.op == Op::kSubtreeSum || call.op == Op::kSubtreeMax || !call.out.data;
  return phase == kFirstUp ? call.op != Op::kPathSum : phase == kFirstDown && !up_only;
}

// Ops of one group share a kernel.
enum Group { kForward, kDenseGradient, kPlainLoss, kChoice, kBare };

HRN_INLINE Group group_of(const Call& call) {
  if (weighed(call)) return kChoice;
  if (call.op == Op::kLoss) return call.paired() ? kDenseGradient : kPlainLoss;
  if (call.op <= Op::kLogMarginals) return kForward;
  return call.op == Op::kMarginalsBackward || call.op == Op::kLogMarginalsBackward ? kDenseGradient : kBare;
}

template <class Tile>
class Program : protected Steps<Tile> {
 protected:
  using S = Steps<Tile>;
  using T = typename S::T;
  using V = typename S::V;
  using Math = typename S::Math;
  using S::all;

 public:
  HRN_INLINE Program(Tile& tile, const Tables& tree, const Call& call)
      : Program(tile, tree, call, call.kind == Kind::kFlat) {}

  // A caller that knows `flat` when it is compiled gets code for that case alone.
  HRN_INLINE Program(Tile& tile, const Tables& tree, const Call& call, bool flat)
      : tile(tile),
        tree(tree),
        call(call),
        kind(flat                      ? Kind::kFlat
             : call.kind == Kind::kHrn ? Kind::kHrn
                                       : Kind::kConditional),
        values(tile.array(0)),
        sums(tile.array(1)) {}

  HRN_INLINE void run(Group group) {
    if (group == kForward) marginals();
    if (group == kDenseGradient) dense_gradient();
    if (group == kPlainLoss) loss();
    if (group == kChoice) choose();
    if (group == kBare) bare_pass();
  }

 protected:
  using Array = typename S::Array;

  HRN_INLINE bool flat() const { return kind == Kind::kFlat; }

  // A fill shows after the next load or sync.
  HRN_INLINE void fill_extras(Array array, T relay, T stop, T spare) {
    tile.fill(array, tile.shape().relays, relay);
    tile.fill(array, tile.shape().stops, stop);
    tile.fill(array, tile.shape().spares, spare);
  }

  HRN_INLINE void load_nodes(Array array, const Matrix& source, T extras) {
    fill_extras(array, extras, extras, extras);
    tile.load(array, source, false, [](V, V in) { return in; });
  }

  HRN_INLINE void ban(T floor) {
    tile.template load<bool>(values, call.allow, true, [=](V x, V allowed) {
      return allowed > all(0) ? Math::larger(all(floor), x) : x - kInf<T>;  // both keep a NaN
    });
  }

  HRN_INLINE void load_scores(V shift) {
    if (flat()) {
      tile.fill(values, tile.shape().orphans, -kInf<T>);
    } else {  // a conditional stop gets weight only when no child has any
      fill_extras(values, 0, kind == Kind::kHrn ? 0 : kLowest<T>, -kInf<T>);
    }
    const T scale = T(1 / call.temperature);
    tile.load(values, call.scores, flat(), [=](V, V x) { return x * scale - shift; });
    if (flat() && call.allow.data) ban(-kInf<T>);
  }

  // On log weights of ending. A leaf that is no class goes too, as it has no allowed class below it.
  HRN_INLINE void ban_ends() {
    tile.update(values, tile.shape().orphans, [](T x) { return x - kInf<T>; });
    ban(kLowest<T>);
  }

  // Loads the scores and runs `up`, which leaves a flat row's log total at the root. Far from 0, logs of sums
  // lose their last digits, so such a row starts again with that total taken off. Tiles cannot do that.
  template <class Up>
  HRN_INLINE void load_and(Up up) {
    load_scores(all(0));
    up();
    if (!flat() || tree.tile_count > 1) return;
    tile.publish_root(values);
    const V shift = tile.per_row([&](int64_t row) {
      const T total = tile.root(row);
      return fabs(total) > 64 && fabs(total) < kInf<T> ? total : 0;
    });
    if (!Math::any(shift != all(0))) return;
    load_scores(shift);
    up();
  }

  // The root's log q is 0, or NaN for a row that holds NaN or +inf.
  HRN_INLINE void settle_root() {
    tile.update_root(values, [](T total) { return total == total ? 0 : total; });
  }

  HRN_INLINE void load_log_q() {
    load_and([&] { S::normalise(tile, values, kind); });
    settle_root();
  }

  HRN_INLINE void store(Array array) {
    tile.store(array, call.out, false, [](V value) { return value; });
  }

  HRN_INLINE void store_gradient(V scale) {
    tile.store(values, call.out, flat(), [=](V g) { return scale == all(0) ? scale : g * scale; });
  }

  HRN_INLINE void bare_pass() {
    const bool max = call.op == Op::kSubtreeMax || call.op == Op::kSubtreeMaxBackward;
    load_nodes(values, call.scores, max ? -kInf<T> : 0);
    if (max) S::max_up(tile, values);
    if (call.op == Op::kSubtreeSum) S::sum_up(tile, values);
    if (call.op == Op::kPathSum) S::add_down(tile, values);
    if (call.paired()) {
      if (!tile.reaches(kFirstDown)) return;
      load_nodes(sums, call.upstream, 0);
      S::route_down(tile, values, sums);
    }
    store(call.paired() ? sums : values);
  }

  HRN_INLINE void marginals() {
    load_log_q();
    if (!tile.reaches(kFirstDown)) return;
    if (call.op == Op::kLogMarginals) {
      S::add_down(tile, values);
    } else {
      S::multiply_down(tile, values, [](const auto&, V mass) { return mass; });
    }
    store(values);
  }

  // Writes each row's loss, given this tile's part of it.
  template <class Part>
  HRN_INLINE void report_loss(Part part) {
    tile.each_row([&](int lane, int64_t row) {
      const Label<T> label(tree, call, row);
      const double loss = tile.add_up(part(lane, row, label)) + (tile.top() ? tile.cell(values, 0, lane) : 0);
      if (tile.top()) static_cast<T*>(call.row_loss)[row] = label.settle(loss);
    });
  }

  // The gradient is the marginals minus the marginals given the label. Below the label both follow the
  // same q, so one pass serves if the label hands down its mass less 1. On its path, 1 is taken after.
  HRN_INLINE void loss() {
    const auto at = tile.position([&](int64_t row) { return Label<T>(tree, call, row).position(tree); });
    const auto on_path = tile.trail([&](int64_t row, auto visit) { walk(Label<T>(tree, call, row), visit); });
    load_log_q();
    if (tile.emits(kFirstUp)) {
      report_loss([&](int lane, int64_t row, const Label<T>& label) {
        double surprise = 0;
        on_path(row, [&](int32_t slot) { surprise -= tile.cell(values, slot, lane); });
        return label.weight == 0 ? 0 : label.weight * surprise;
      });
    }
    if (!call.out.data || !tile.reaches(kFirstDown)) return;
    if (kind == Kind::kConditional) {
      S::multiply_down(tile, values, [=](const auto& f, V mass) {
        return f.has(kReal) ? mass * 0 + (f.above(at) ? all(1) : all(0)) : mass;
      });
    } else {
      S::multiply_down(tile, values, [=](const auto& f, V mass) { return f.is(at) ? mass - 1 : mass; });
    }
    tile.each_row([&](int lane, int64_t row) {
      on_path(row, [&](int32_t slot) { tile.cell(values, slot, lane) -= 1; });
    });
    store_gradient(tile.per_row([&](int64_t row) {
      const Label<T> label(tree, call, row);
      return label.scale(call, row) * label.weight;
    }));
  }

  // The subtree sums of g, the gradient by the log marginals. It comes from upstream or from label smoothing.
  HRN_INLINE void load_shares() {
    const bool smoothed = call.op == Op::kLoss;
    fill_extras(sums, 0, 0, 0);
    const T unit = smoothed ? T(-call.smoothing / tree.columns) : 1;
    const Matrix counts{const_cast<float*>(tree.class_count), 0, Dtype::kFloat32};
    tile.load(sums, smoothed ? counts : call.upstream, false, [=](V, V g) { return g * unit; });
    const Matrix factor =
        smoothed ? Matrix{call.weight, 0, call.wide() ? Dtype::kFloat64 : Dtype::kFloat32} : call.saved;
    const bool logs = call.op == Op::kLogMarginalsBackward;
    if (factor.data) {
      tile.template load<T>(sums, factor, false, [=](V g, V by) {
        return logs ? (by == all(-kInf<T>) ? all(0) : g) : (by == all(0) ? by : g * by);
      });
    }
    if (smoothed) {
      tile.each_row([&](int lane, int64_t row) {
        const Label<T> label(tree, call, row);
        if (label.known && holds(tree.home[label.node])) {
          tile.cell(sums, tree.home[label.node] - tile.shape().first_slot, lane) -= label.weight;
        }
      });
    }
    S::sum_up(tile, sums);
  }

  // The gradient of sum(g * log marginals).
  HRN_INLINE void dense_gradient() {
    const bool smoothed = call.op == Op::kLoss;
    load_log_q();
    load_shares();
    if (smoothed && tile.emits(kFirstUp)) {
      const auto parts = tile.sum([values = values, sums = sums](const auto& f) {
        V part = all(0);
        const auto share = f.children(sums, all(0)), log_q = f.children(values, all(0));
        HRN_CHILDREN(j, f) part += share[j] == all(0) ? all(0) : share[j] * log_q[j];
        return part;
      });
      report_loss([&](int lane, int64_t, const Label<T>&) { return parts.lane[lane]; });
    }
    if (!call.out.data || !tile.reaches(kFirstDown)) return;
    S::gradient_down(tile, values, sums, kind);
    store_gradient(
        tile.per_row([&](int64_t row) { return smoothed ? Label<T>(tree, call, row).scale(call, row) : 1; }));
  }

  // Scores -> the log weight of each subtree, and of the whole row at the root. False if the launch is over.
  HRN_INLINE bool weigh() {
    const bool conditional = kind == Kind::kConditional, masked = call.allow.data && !flat();
    load_and([&] {
      if (flat()) S::column_mass_up(tile, values);
    });
    if (conditional) S::template normalise<Kind::kConditional>(tile, values), settle_root();
    if (!tile.reaches(kFirstDown)) return false;
    if (!flat()) S::add_down(tile, values, conditional && masked);
    if (!tile.reaches(kSecondUp)) return false;
    if (masked) ban_ends();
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
      if (!chooses) return store(values);
      stop([least = threshold()](V marginal) { return marginal >= all(least); });
    }
    if (tile.emits(stops ? kThirdUp : kSecondUp)) select();
    if (call.op == Op::kDecode && tile.reaches(kLastDown))
      trace([&](T value, int, int64_t row) { return probability(value, row); });
  }

  // Of the marginals that reach the threshold, only those at which a path may stop stay positive.
  template <class Reaches>
  HRN_INLINE void stop(Reaches reaches) {
    fill_extras(values, 0, 0, 0);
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
        if (!holds(home)) continue;
        const T marginal = marginal_of(tile.cell(values, home - tile.shape().first_slot, lane), lane, row);
        path[d] = v, prob[d] = marginal;
        if (v == node) static_cast<T*>(call.confidence)[row] = marginal;
      }
    });
  }

  HRN_INLINE bool holds(int32_t global_slot) const {
    return uint32_t(global_slot - tile.shape().first_slot) < uint32_t(tile.shape().slots);
  }

  // Visits this tile's slots on the label's path, but for its roots.
  template <class Visit>
  HRN_INLINE void walk(const Label<T>& label, Visit visit) const {
    const auto& shape = tile.shape();
    if (!label.known) return;
    if (!tile.top()) {
      const int32_t at = tree.enter[label.node];
      if (at < shape.depth_first.begin || at >= shape.depth_first.end) return;
    }
    // A path only ever moves on to later tiles.
    const int32_t end = shape.first_slot + shape.slots;
    for (int32_t slot = tree.home[label.node]; slot >= 0 && slot < end; slot = tree.slot_above[slot]) {
      if (slot >= shape.first_slot + shape.roots) visit(slot - shape.first_slot);
    }
  }

  Tile& tile;
  const Tables& tree;
  const Call& call;
  const Kind kind;
  Array values, sums;
};

}  // namespace hrnfast
