// Each op as a sequence of steps on one tile of one row (on the CPU, of up to a vector of rows).
#pragma once

#include "choice.h"
#include "loss_terms.h"

namespace hrnfast {

template <class Tile>
class Program : public Choice<Tile> {
  using L = Loader<Tile>;

 public:
  using Choice<Tile>::Choice;

  HRN_INLINE void run(Group group) {
    if (group == kForward) marginals();
    if (group == kDenseGradient) dense_gradient();
    if (group == kPlainLoss) loss();
    if (group == kChoice) this->choose();
    if (group == kBare) bare_pass();
  }

 protected:
  using L::all, L::call, L::flat, L::kind, L::sums, L::tile, L::tree, L::values;
  using typename L::Math, typename L::S, typename L::T, typename L::V;

  HRN_INLINE void store_gradient(V scale) {
    tile.store(values, call.out, flat(), [=](V g) { return scale == all(0) ? scale : g * scale; });
  }

  HRN_INLINE void bare_pass() {
    const bool max = call.op == Op::kSubtreeMax || call.op == Op::kSubtreeMaxBackward;
    L::load_nodes(values, call.scores, max ? -kInf<T> : 0);
    if (max) S::max_up(tile, values);
    if (call.op == Op::kSubtreeSum) S::sum_up(tile, values);
    if (call.op == Op::kPathSum) S::add_down(tile, values);
    if (call.paired()) {
      if (!tile.reaches(kFirstDown)) return;
      L::load_nodes(sums, call.upstream, 0);
      S::route_down(tile, values, sums);
    }
    L::store(call.paired() ? sums : values);
  }

  HRN_INLINE void marginals() {
    L::load_log_q();
    if (!tile.reaches(kFirstDown)) return;
    if (call.op == Op::kLogMarginals) {
      S::add_down(tile, values);
    } else {
      S::multiply_down(tile, values, [](const auto&, V mass) { return mass; });
    }
    L::store(values);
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
    L::load_log_q();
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
    L::fill_extras(sums, 0, 0, 0);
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
        if (label.known && L::holds(tree.home[label.node])) {
          tile.cell(sums, tree.home[label.node] - tile.shape().first_slot, lane) -= label.weight;
        }
      });
    }
    S::sum_up(tile, sums);
  }

  // The gradient of sum(g * log marginals).
  HRN_INLINE void dense_gradient() {
    const bool smoothed = call.op == Op::kLoss;
    L::load_log_q();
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
};

template <class Tile, class... Rest>
Program(Tile&, const Rest&...) -> Program<Tile>;

}  // namespace hrnfast
