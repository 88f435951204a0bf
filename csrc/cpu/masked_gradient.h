// The gradient of marginals under `allow`, where a score belongs to a node. It needs the tree in one tile.
#pragma once

#include "tile.h"

namespace hrnfast::HRN_ISA {

template <class Tile>
class MaskedGradient : Program<Tile> {
  using P = Program<Tile>;
  using P::all, P::call, P::kind, P::sums, P::tile, P::values;
  using typename P::S, typename P::T, typename P::V;

 public:
  using P::P;

  void run() {
    P::weigh();
    tile.up(kMassUp, values, [values = values](const auto& f) {  // log masses -> log q
      const V mass = f.entry(values);
      const auto x = S::logs(f, values);
      HRN_CHILDREN(j, f) f.set_child(values, j, x[j] < all(kRemoved<T>) ? all(-kInf<T>) : x[j] - mass);
    });
    P::settle_root();
    P::load_shares();
    S::gradient_down(tile, values, sums, Kind::kHrn);
    if (kind == Kind::kHrn) return P::store(values);

    // So far, the gradient by each log q. Those come from a softmax within each family.
    std::swap(values, sums);
    P::load_log_q();
    S::gradient_down(tile, values, sums, kind);
    P::store(values);
  }
};

}  // namespace hrnfast::HRN_ISA
