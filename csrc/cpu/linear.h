// The commonest ops in plain probabilities: one exp a slot and no logs, half the arithmetic of programs.h.
//
// The weight of ending in a slot is
//   flat         exp(score)
//   hrn          exp(path sum - the row's largest path sum)
//   conditional  the product down the path of exp(score) / the family's sum
// With m the subtree sums of those and Z the root's, the marginals are m / Z.
//
// All of a row shares one scale, so extreme rows would lose digits here. `run` leaves those, and rows with
// NaN or +inf, to programs.h. A GPU's tiles could not start again like that.
#pragma once

#include <limits>

#include "tile.h"

namespace hrnfast::HRN_ISA {

template <class Tile>
class Linear : Choice<Tile> {
  using P = Choice<Tile>;
  using P::all, P::call, P::flat, P::kind, P::tile, P::tree, P::values;
  using typename P::Math, typename P::S, typename P::T, typename P::V;

 public:
  using P::P;

  static bool serves(const Tables& tree, const Call& call) {
    if (call.threshold > 0 && call.threshold < kLeastTotal) return false;  // a mass that low may underflow
    const auto none = [](Span span) { return span.begin == span.end; };
    if (call.op == Op::kLoss) {
      return call.kind != Kind::kConditional &&
             (call.smoothing == 0 || (none(tree.tiles->stops) && (!call.weight || call.kind == Kind::kFlat)));
    }
    // The repeats of a conditional leaf are a family with no weight, so every row would be left.
    return (call.op == Op::kMarginals || call.op >= Op::kDecode) &&
           (call.kind != Kind::kConditional || none(tree.tiles->spares));
  }

  // Returns the rows that it has answered, a bit each.
  uint32_t run() {
    kind == Kind::kHrn ? weigh_paths() : weigh_scores();
    if (!sound_) return 0;
    if (kind != Kind::kConditional || call.allow.data) add_masses();
    tile.publish_root(values);
    total_ = tile.per_row([&](int64_t row) { return tile.root(row); });
    require(in_range(total_));
    if (!sound_) return 0;

    const V unit = reciprocal(total_);
    if (call.op == Op::kMarginals) {
      tile.store(values, call.out, false, [=](V mass) { return Math::smaller(mass * unit, all(1)); });
    } else if (call.op == Op::kLoss) {
      loss();
    } else {
      choose(unit);
    }
    return sound_;
  }

 private:
  // Within these, no term that matters underflows, and scores or path sums round off less than 1e-5.
  static constexpr T kLeastTotal = 1e-15, kLargestTotal = 1e28, kFaintest = 1e-22, kLargestShift = 128;

  static HRN_INLINE auto in_range(V total) { return (total > kLeastTotal) & (total < kLargestTotal); }

  // Rounded up, so that whatever holds all of a total gets 1 or more.
  static HRN_INLINE V reciprocal(V total) {
    const V inverse = 1 / total;
    return total * inverse < 1 ? inverse * (1 + std::numeric_limits<T>::epsilon()) : inverse;
  }

  void require(typename Math::I holds) {
    tile.each_row([&](int lane, int64_t) { sound_ &= ~(uint32_t(!holds[lane]) << lane); });
  }

  void weigh_paths() {
    P::load_scores(all(0));
    V peak = tile.down(values, [values = values](const auto& f) {
      const V above = f.entry(values);
      const auto x = S::logs(f, values);
      const V peak = S::largest(f, x) + above;
      HRN_CHILDREN(j, f) f.set_child(values, j, x[j] + above);
      return peak;
    });
    if (call.allow.data) {
      P::ban_ends();
      // A path may end above allowed classes only. A relay has no weight, but says whether there are any.
      peak = tile.up(kMassUp, values, [values = values](const auto& f) {
        const V own = f.has(kReal) ? Math::larger(all(kLowest<T>), f.entry(values)) : all(kLowest<T>);
        const V peak = S::largest(f, S::logs(f, values));
        f.set_entry(values, peak > all(-kInf<T>) ? own : all(-kInf<T>));
        return peak;
      });
      tile.update_root(values, [](T) { return 0; });  // "none of these" is never banned
    }
    shift_ = Math::larger(all(0), peak);
    require(shift_ < kLargestShift);
    if (sound_) tile.map(values, [shift = shift_](V sum) { return Math::exp(sum - shift); });
  }

  void weigh_scores() {
    const T scale = T(1 / call.temperature);
    tile.fill(values, flat() ? tile.shape().orphans : tile.shape().stops, 0);
    tile.load(values, call.scores, flat(),
              [=](V, V x) { return Math::exp(Math::smaller(all(80), x * scale)); });
    if (!flat()) multiply_out();
    if (!call.allow.data) return;
    tile.fill(values, tile.shape().orphans, 0);
    tile.load(values, call.allow, true, [](V weight, V allowed) {
      return weight < kLargestTotal ? (allowed > 0 ? weight : all(0))
                                    : all(T(NAN));  // a ban must not hide +inf
    });
  }

  void multiply_out() {
    tile.update_root(values, [](T) { return 1; });
    tile.up(kMassUp, values, [values = values](const auto& f) {
      const V sum = S::child_sum(f, f.children(values, all(0)));
      f.set_entry(values, f.has(kReal) ? (in_range(sum) ? f.entry(values) : all(T(NAN))) : sum);
    });
    tile.down(values, [values = values](const auto& f) {
      const auto x = f.children(values, all(0));
      const V mass = f.entry(values);
      const V unit = reciprocal(Math::larger(all(std::numeric_limits<T>::min()), S::child_sum(f, x)));
      HRN_CHILDREN(j, f) f.set_child(values, j, mass * Math::smaller(all(1), x[j] * unit));
    });
  }

  void add_masses() {
    const auto sweep = [&](auto own) {
      tile.up(kMassUp, values, [=, values = values](const auto& f) {
        f.set_entry(values, own(f, values) + S::child_sum(f, f.children(values, all(0))));
      });
    };
    if (kind != Kind::kHrn) return sweep([](const auto&, auto) { return all(0); });
    sweep([](const auto& f, auto values) { return f.has(kOwn) ? f.entry(values) : all(0); });
  }

  // The gradient is m / Z minus the marginals given the label: 1 above it, and m / its mass from there down.
  // Smoothing takes its share, `spread`, from every class instead. As classes are leaves, its part of the
  // loss is log Z less a weighted sum of the scores.
  void loss() {
    const auto label = [&](int64_t row) { return Label<T>(tree, call, row); };
    const auto at_label = [&](int64_t row) -> T& {
      return tile.cell(values, tree.home[label(row).node], tile.lane_of(row));
    };
    const Matrix counts{const_cast<float*>(flat() ? tree.class_count : tree.classes_below), 0,
                        Dtype::kFloat32};
    const Matrix classes = call.weight ? Matrix{call.weight, 0, Columns<T>::kDtype} : counts;
    const double each = call.smoothing / tree.columns;
    const double spread =
        each > 0 && call.weight ? each * Columns<T>::dot(classes, 0, counts, tree.columns) : call.smoothing;

    const V mass =
        tile.per_row([&](int64_t row) { return label(row).known ? at_label(row) : tile.root(row); });
    const V surprise = Math::log(total_ / mass), loss = tile.per_row([&](int64_t row) {
      const int lane = tile.lane_of(row);
      double sum = label(row).weight * surprise[lane];
      if (each > 0) {
        sum += spread * (log(double(total_[lane])) + shift_[lane]) -
               each * Columns<T>::dot(call.scores, row, classes, flat() ? tree.columns : tree.nodes);
      }
      return static_cast<T*>(call.row_loss)[row] = label(row).settle(sum);
    });
    require((mass > kFaintest) & (mass > total_ * kFaintest) & (Math::abs(loss) < kInf<T>));
    if (!call.out.data || !sound_) return;

    // A weight of 0 makes NaN here, which its scale of 0 then hides.
    const V own = tile.per_row([&](int64_t row) { return label(row).weight; }), weight = own + T(spread);
    const V whole = total_ * (own / weight), below = 1 - whole / mass;
    const auto at = tile.position([&](int64_t row) { return label(row).position(tree); });
    const auto end =
        tile.position([&](int64_t row) { return label(row).known ? tree.leave[label(row).node] : -3; });
    tile.down(values, [=, values = values](const auto& f) {
      const auto within = f.within(at, end), above = f.above(at);
      if (!Math::any(within | above)) return;
      f.set_entry(values, above ? f.entry(values) - whole : f.entry(values));
      if (!Math::any(within)) return;
      const auto m = f.children(values, all(0));
      HRN_CHILDREN(j, f) f.set_child(values, j, within ? m[j] * below : m[j]);
    });
    tile.each_row([&](int lane, int64_t row) { at_label(row) -= whole[lane]; });
    if (each > 0) {
      tile.load(values, classes, flat(),
                [share = total_ * (T(each) / weight)](V m, V count) { return m - share * count; });
    }
    const V scale = weight * tile.per_row([&](int64_t row) { return label(row).scale(call, row); });
    tile.store(values, call.out, flat(),
               [=, unit = 1 / total_](V g) { return scale == all(0) ? scale : g * unit * scale; });
  }

  void choose(V unit) {
    const T threshold = call.threshold > 0 ? P::threshold() : 0;
    if (threshold > 0) P::stop([=](V mass) { return mass * unit >= threshold; });
    const auto marginal = [&](T mass, int lane, int64_t) {
      return std::min(std::abs(mass) * unit[lane], T(1));
    };
    P::select(0, [&](int64_t row, int i, Candidate<T> best) {
      const int lane = tile.lane_of(row);
      const bool found = best.found() && marginal(best.key, lane, row) >= threshold;
      if (found && best.key < kFaintest) sound_ &= ~(1u << lane);  // or removed: only logs can tell
      call.node[row * call.k + i] = found ? best.node : -1;
      static_cast<T*>(call.confidence)[row * call.k + i] = found ? marginal(best.key, lane, row) : 0;
    });
    if (call.op == Op::kDecode) P::trace(marginal);
  }

  uint32_t sound_ = tile.all_rows();
  V shift_ = all(0), total_;
};

}  // namespace hrnfast::HRN_ISA
