// What every program starts from: a call's scores and mask, in the slots of one tile.
#pragma once

#include "phases.h"
#include "steps.h"

namespace hrnfast {

template <class Tile>
class Loader {
 public:
  HRN_INLINE Loader(Tile& tile, const Tables& tree, const Call& call)
      : Loader(tile, tree, call, call.kind == Kind::kFlat) {}

  // A caller that knows `flat` when it is compiled gets code for that case alone.
  HRN_INLINE Loader(Tile& tile, const Tables& tree, const Call& call, bool flat)
      : tile(tile),
        tree(tree),
        call(call),
        kind(flat                      ? Kind::kFlat
             : call.kind == Kind::kHrn ? Kind::kHrn
                                       : Kind::kConditional),
        values(tile.array(0)),
        sums(tile.array(1)) {}

 protected:
  using S = Steps<Tile>;
  using T = typename S::T;
  using V = typename S::V;
  using Math = typename S::Math;
  using Array = typename S::Array;

  static HRN_INLINE V all(T value) { return S::all(value); }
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

  HRN_INLINE bool holds(int32_t global_slot) const {
    return uint32_t(global_slot - tile.shape().first_slot) < uint32_t(tile.shape().slots);
  }

  Tile& tile;
  const Tables& tree;
  const Call& call;
  const Kind kind;
  Array values, sums;
};

}  // namespace hrnfast
