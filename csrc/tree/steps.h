// The tree passes, written once for every backend as steps over one family.
//
// A backend's `Tile` runs a step on all families, children first (`up`) or parents first (`down`). Its
// value type V is a scalar on a GPU thread; on the CPU it is a vector of rows or of families. A family `f`
// offers `entry` and `set_entry`, and `children(array, pad)[j]` and `set_child` for j < f.width, where a
// child that is not there reads as `pad`.
#pragma once

#include "call.h"
#include "numbers.h"

#define HRN_CHILDREN(j, f) HRN_UNROLL for (int j = 0; j < f.width; ++j)

namespace hrnfast {

// What travels between tiles. Each step has its own, as a tile replays its earlier steps on every launch.
enum Channel { kTotalsUp, kSumsUp, kDown, kMassUp, kPeaksUp, kChannels };

template <class Tile>
struct Steps {
  using T = typename Tile::T;
  using V = typename Tile::V;
  using Array = typename Tile::Array;
  using Math = typename Tile::Math;

  struct Total {
    V peak, shift, log_sum;  // the total is peak + log_sum
  };

  static HRN_INLINE V all(T value) { return Math::all(value); }

  template <class Family>
  static HRN_INLINE auto logs(const Family& f, Array values) {
    return f.children(values, all(-kInf<T>));
  }

  template <class Family, class Children>
  static HRN_INLINE V largest(const Family& f, const Children& children) {
    V peak = children[0];
    HRN_UNROLL for (int j = 1; j < f.width; ++j) peak = Math::larger(peak, children[j]);
    return peak;
  }

  // The log-sum-exp of the children and, if `WithOwn`, of own(their peak). NaN and +inf give NaN.
  template <bool WithOwn, class Family, class Children, class Own>
  static HRN_INLINE Total log_total(const Family& f, const Children& children, Own own) {
    V peak = largest(f, children);
    const V extra = own(peak);
    if (WithOwn) peak = Math::larger(peak, extra);
    const V shift = Math::larger(all(kLowest<T>), peak);
    if (!WithOwn && f.width == 1) return {peak, shift, Math::larger(all(0), peak - shift)};  // an only child
    V sum = WithOwn ? Math::exp(extra - shift) : all(0);
    HRN_CHILDREN(j, f) sum += Math::exp(children[j] - shift);
    return {peak, shift, Math::log(Math::larger(all(1), sum))};
  }

  // Scores -> log q, where q is the probability of a child given its parent. No scale is shared between
  // families, so nothing underflows. With A = log(own + sum of exp U over the children):
  //   hrn          own = 1, U = x + A
  //   flat         own = 0, U = A; the leaves are the columns
  //   conditional  own = 0, U = x
  // The root ends as its U, or as NaN if the row holds NaN or +inf.
  template <Kind kind>
  static HRN_INLINE void normalise(Tile& tile, Array values) {
    tile.up(kTotalsUp, values, [=](const auto& f) {
      const V score = kind == Kind::kFlat ? all(0) : f.entry(values);
      const auto own = [&](V) { return f.has(kOwn) ? all(0) : all(-kInf<T>); };
      const auto u = logs(f, values);
      const Total a = log_total<kind == Kind::kHrn>(f, u, own);
      HRN_CHILDREN(j, f) f.set_child(values, j, (u[j] - a.shift) - a.log_sum);
      const V below = a.peak + a.log_sum;
      f.set_entry(values, kind == Kind::kConditional ? (f.has(kReal) ? score + a.log_sum * 0 : below)
                                                     : score + below);
    });
  }

  static HRN_INLINE void normalise(Tile& tile, Array values, Kind kind) {
    if (kind == Kind::kHrn) normalise<Kind::kHrn>(tile, values);
    if (kind == Kind::kFlat) normalise<Kind::kFlat>(tile, values);
    if (kind == Kind::kConditional) normalise<Kind::kConditional>(tile, values);
  }

  // Path sums. With `childless_only`, an entry that has a child above -inf then becomes -inf itself.
  static HRN_INLINE void add_down(Tile& tile, Array values, bool childless_only = false) {
    tile.down(values, [=](const auto& f) {
      const V above = f.entry(values);
      const auto x = logs(f, values);
      if (childless_only) f.set_entry(values, largest(f, x) > all(-kInf<T>) ? all(-kInf<T>) : above);
      HRN_CHILDREN(j, f) f.set_child(values, j, x[j] + above);
    });
  }

  // log q -> q times the mass that `share(f, entry)` hands to the family. As q <= 1, no child passes it.
  template <class Share>
  static HRN_INLINE void multiply_down(Tile& tile, Array values, Share share) {
    tile.update_root(values, [](T root) { return root + 1; });
    tile.down(values, [=](const auto& f) {
      const V mass = share(f, f.entry(values));
      const auto log_q = logs(f, values);
      HRN_CHILDREN(j, f) f.set_child(values, j, mass * Math::exp(log_q[j]));
    });
  }

  template <class Family, class Children>
  static HRN_INLINE V child_sum(const Family& f, const Children& children) {
    V sum = all(0);
    HRN_CHILDREN(j, f) sum += children[j];
    return sum;
  }

  static HRN_INLINE void sum_up(Tile& tile, Array values) {
    tile.up(kSumsUp, values, [=](const auto& f) {
      f.set_entry(values, f.entry(values) + child_sum(f, f.children(values, all(0))));
    });
  }

  static HRN_INLINE void max_up(Tile& tile, Array values) {
    tile.up(kSumsUp, values, [=](const auto& f) {
      V peak = f.entry(values), sum = all(0);
      const auto x = logs(f, values);
      HRN_CHILDREN(j, f) {
        const V child = x[j];
        peak = Math::larger(child, peak);
        sum = child == child ? sum : child;
      }
      f.set_entry(values, peak + sum);  // the sum carries a NaN
    });
  }

  // After max_up: an entry passes all of its flow to the first child that holds its maximum, if any does.
  static HRN_INLINE void route_down(Tile& tile, Array peaks, Array flow) {
    tile.down(flow, [=](const auto& f) {
      const V peak = f.entry(peaks);
      V left = f.entry(flow);
      const auto x = f.children(peaks, all(T(NAN))), g = f.children(flow, all(0));
      HRN_CHILDREN(j, f) {
        const auto wins = x[j] == peak;
        f.set_child(flow, j, g[j] + (wins ? left : all(0)));
        left = wins ? all(0) : left;
      }
      f.set_entry(flow, left);
    });
  }

  // log q -> the gradient G of sum(g * log marginals), given the subtree sums S of g:
  //   G_child = S_child + q_child * (G_parent - sum of S over the family), with G_root = 0.
  // A conditional score does not reach below its node, so there G_parent counts for relays only.
  static HRN_INLINE void gradient_down(Tile& tile, Array values, Array sums, Kind kind) {
    const bool local = kind == Kind::kConditional;
    tile.down(values, [=](const auto& f) {
      const V entry = f.entry(values);
      const auto log_q = logs(f, values), s = f.children(sums, all(0));
      const V rest = (local ? (f.has(kReal) ? entry * 0 : entry) : entry) - child_sum(f, s);
      HRN_CHILDREN(j, f) f.set_child(values, j, s[j] + rest * Math::exp(log_q[j]));
    });
  }

  // Log weights of ending -> log weights of whole subtrees. Leaves keep their values, so ties stay exact.
  // With `masked`, -inf means banned, and a path may not end above banned leaves alone.
  static HRN_INLINE void mass_up(Tile& tile, Array values, bool masked) {
    tile.up(kMassUp, values, [=](const auto& f) {
      const V own = f.has(kOwn) ? f.entry(values) : all(-kInf<T>);
      const Total a = log_total<true>(
          f, logs(f, values), [&](V peak) { return masked ? (peak > all(-kInf<T>) ? own : peak) : own; });
      f.set_entry(values, a.peak + a.log_sum);
    });
  }

  // The same where paths end at the leaves alone.
  static HRN_INLINE void column_mass_up(Tile& tile, Array values) {
    tile.up(kMassUp, values, [=](const auto& f) {
      const Total a = log_total<false>(f, logs(f, values), [](V peak) { return peak; });
      f.set_entry(values, a.peak + a.log_sum);
    });
  }

  // Negates the mass of each node that has a child whose mass `reaches` the threshold.
  template <class Reaches>
  static HRN_INLINE void veto_up(Tile& tile, Array values, Reaches reaches) {
    tile.up(kPeaksUp, values, [=](const auto& f) {
      const V entry = f.entry(values);
      V peak = all(0);
      const auto p = f.children(values, all(0));
      HRN_CHILDREN(j, f) peak = Math::larger(peak, Math::abs(p[j]));
      f.set_entry(values, f.has(kReal) ? (reaches(peak) ? -entry : entry) : peak);
    });
  }
};

}  // namespace hrnfast
