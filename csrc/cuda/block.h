// One tile of one row on a team of threads: a CUDA block, or host threads in tests.
//
// A team offers rank(), size(), sync() and reduce(value, combine). Every method here is called by the
// whole team, and (but for `fill` and `trail`) ends with its writes visible to all of it.
#pragma once

#include "family.h"
#include "rows.h"
#include "scalar_math.h"

namespace hrnfast {

// Without `kUnrolled` it is slower, and much quicker to compile.
template <class Scalar, class Team, bool kUnrolled = true>
class Block : public RowMover<Scalar, Team> {
  using Base = RowMover<Scalar, Team>;
  using Base::index, Base::row, Base::team, Base::tree;

 public:
  using T = Scalar;
  using V = T;
  using Array = T*;
  using Math = ScalarMath<T>;

  struct Sums {
    double lane[1];
  };

  HRN_INLINE Block(Team& team, const TiledTables& tree, const Call& call, const Exchange<T>& exchange,
                   const Launch& launch, uint32_t job, T* scratch)
      : Base(team, tree), call(call), exchange(exchange), launch(launch), scratch(scratch) {
    const uint32_t inner = launch.rows_first ? call.rows : launch.tiles.end - launch.tiles.begin;
    row = launch.rows_first ? job % inner : job / inner;
    index = launch.tiles.begin + (launch.rows_first ? job / inner : job % inner);
  }

  HRN_INLINE const Tile& shape() const { return tree.tiles[index]; }
  HRN_INLINE Array array(int which) const { return scratch + which * shape().slots; }
  HRN_INLINE T& cell(Array array, int32_t slot, int) const { return array[slot]; }
  HRN_INLINE bool top() const { return index == tree.tile_count - 1; }
  HRN_INLINE bool reaches(Phase phase) const { return phase <= launch.last; }
  HRN_INLINE bool emits(Phase phase) const { return launch.first <= phase && phase <= launch.last; }

  HRN_INLINE void sync() { team.sync(); }

  // A walk is a chain of slow loads. One thread makes it once, while the others fetch the scores.
  template <class Walk>
  HRN_INLINE auto trail(Walk walk) {
    T* const slots = array(1);
    if (team.rank() == team.size() - 1) {
      T* next = slots;
      walk(row, [&](int32_t slot) { *next++ = T(slot); });
      *next = -1;
    }
    return [slots](int64_t, auto visit) {
      for (const T* slot = slots; *slot >= 0; ++slot) visit(int32_t(*slot));
    };
  }

  template <class Body>
  HRN_INLINE void each_row(Body body) {
    if (team.rank() == 0) body(0, row);
    team.sync();
  }

  template <class Value>
  HRN_INLINE T per_row(Value value) const {
    return value(row);
  }

  template <class Value>
  HRN_INLINE int32_t position(Value value) const {
    return value(row);
  }

  // For one thread. The top tile, which runs last, gets the sum of all tiles' parts.
  HRN_INLINE double add_up(double part) const {
    double* parts = exchange.parts + row * tree.tile_count;
    if (!top()) return parts[index] = part;
    for (int32_t tile = 0; tile < index; ++tile) part += parts[tile];
    return part;
  }

  template <class Change>
  HRN_INLINE void update(Array array, Span marked, Change change) {
    each(marked, [&](int32_t i) { array[tree.marked[i]] = change(array[tree.marked[i]]); });
  }

  HRN_INLINE void fill(Array array, Span marked, T value) {
    HRN_ROLLED for (int32_t i = marked.begin + team.rank(); i < marked.end; i += team.size()) {
      array[tree.marked[i]] = value;
    }
  }

  template <class Change>
  HRN_INLINE void update_root(Array array, Change change) {
    each({0, top()}, [&](int32_t) { array[0] = change(array[0]); });
  }

  template <class Change>
  HRN_INLINE void map(Array array, Change change) {
    each({0, shape().slots}, [&](int32_t slot) { array[slot] = change(array[slot]); });
  }

  HRN_INLINE void publish_root(Array array) {
    if (!top()) return;
    top_root = array[0];
    if (index > 0 && team.rank() == 0) exchange.root[row] = top_root;
    team.sync();
  }

  HRN_INLINE T root(int64_t) const { return top() ? top_root : exchange.root[row]; }

  template <class Step>
  HRN_INLINE void up(Channel channel, Array array, Step step) {
    T* ports = ports_of(channel);
    each(shape().ports, [&](int32_t i) { array[tree.marked[i]] = ports[tree.marked_port[i]]; });
    sweep<1>(step);
    if (!top())
      each({0, shape().roots}, [&](int32_t root) { ports[shape().first_port + root] = array[root]; });
  }

  template <class Step>
  HRN_INLINE void down(Array array, Step step) {
    T* ports = ports_of(kDown);
    if (!top())
      each({0, shape().roots}, [&](int32_t root) { array[root] = ports[shape().first_port + root]; });
    sweep<-1>(step);
    each(shape().ports, [&](int32_t i) { ports[tree.marked_port[i]] = array[tree.marked[i]]; });
  }

  template <class Term>
  HRN_INLINE Sums sum(Term term) {
    double sum = 0;
    each(families(), [&](int32_t f) {
      if (const Record record = fetch(f); record.size()) sum += term(Family<kGpuRules.fan>{record});
    });
    return {{team.reduce(sum, [](double a, double b) { return a + b; })}};
  }

  // Each tile leaves its best in the exchange; the top tile ranks those with its own.
  template <class Emit>
  HRN_INLINE void select(Array array, int32_t bits, int32_t wanted, T floor, Emit emit) {
    Candidate<T>* kept = exchange.best + row * tree.tile_count * exchange.kept;
    const int32_t slots = shape().slots, others = top() ? index * exchange.kept : 0;
    const int32_t *tags = tree.slot_tag + shape().first_slot, *nodes = tree.slot_node + shape().first_slot;
    const auto own_best = [&](Candidate<T> after) {
      T key = floor;
      int32_t slot = -1;  // ids are read only to settle ties
      HRN_ROLLED for (int32_t base = team.rank(); base < slots; base += kBatch * team.size()) {
        T keys[kBatch];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
          const int32_t s = base + u * team.size() < slots ? base + u * team.size() : base;
          const T value = array[s];
          keys[u] = ((tags[s] & bits) == wanted) & (value <= after.key) ? value : -kInf<T>;
        }
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
          const int32_t s = base + u * team.size();
          bool better = (keys[u] >= key) & (s < slots);
          if (better & ((keys[u] == key) | (keys[u] == after.key))) {
            better =
                after.beats({keys[u], nodes[s]}) && (keys[u] > key || slot < 0 || nodes[s] < nodes[slot]);
          }
          key = better ? keys[u] : key, slot = better ? s : slot;
        }
      }
      Candidate<T> best = slot < 0 ? Candidate<T>::none() : Candidate<T>{key, nodes[slot]};
      for (int32_t i = team.rank(); i < others; i += team.size()) {
        if (after.beats(kept[i]) && kept[i].beats(best)) best = kept[i];
      }
      return best;
    };
    // Only a round's winner has to look again.
    Candidate<T> mine, winner{kInf<T>, -1};
    for (int32_t i = 0, rounds = top() ? call.k : exchange.kept; i < rounds; ++i) {
      if (i == 0 || (winner.found() && mine.node == winner.node)) mine = own_best(winner);
      if (winner.found()) winner = team.reduce(mine, [](auto a, auto b) { return a.beats(b) ? a : b; });
      if (team.rank() == 0 && top()) emit(row, i, winner);
      if (team.rank() == 0 && !top()) kept[index * exchange.kept + i] = winner;
    }
    team.sync();
  }

 private:
  template <int kWidth>
  using Family = ThreadFamily<T, kWidth>;

  HRN_INLINE Span families() const {
    return {tree.level_start[shape().levels.begin], tree.level_start[shape().levels.end]};
  }

  HRN_INLINE Record fetch(int32_t f) const {
    return {whole(tree.families[f]), tree.family_enter[f], tree.family_leave[f]};
  }

  template <class Body>
  HRN_INLINE void each(Span span, Body body) {
    if (span.begin == span.end) return;
    HRN_ROLLED for (int32_t i = span.begin + team.rank(); i < span.end; i += team.size()) body(i);
    team.sync();
  }

  // The threads take the families in turn, across levels, and each waits at the barriers that lie before
  // its next. So it can fetch that family early, and the many small levels near the root see no latency.
  template <int kDirection, class Step>
  HRN_INLINE void sweep(Step step) {
    const Span span = families();
    const int32_t levels = shape().levels.end - shape().levels.begin, stride = kDirection * team.size();
    const auto within = [&](int32_t f) { return kDirection > 0 ? f < span.end : f >= span.begin; };
    int32_t f = kDirection > 0 ? span.begin + team.rank() : span.end - 1 - team.rank();
    Record next = fetch(within(f) ? f : span.begin);
    for (int32_t passed = 0;;) {
      const Record record = next;
      const int32_t due = !within(f)       ? levels
                          : kDirection > 0 ? record.packed.level
                                           : levels - 1 - record.packed.level;
      f += stride;
      next = fetch(within(f) ? f : span.begin);
      HRN_ROLLED for (; passed < due; ++passed) team.sync();
      if (due == levels) return;
      if (record.size()) run(record, step);
    }
  }

  // A fixed width keeps a family in registers, and a warp agrees on it.
  template <class Step>
  static HRN_INLINE void run(const Record& record, Step step) {
    if constexpr (kUnrolled) {
      const uint32_t shape = record.packed.shape;
      if (shape < 2 << kWidthShift) return step(Family<1>{record});
      if (shape < 3 << kWidthShift) return step(Family<2>{record});
      if (shape < 5 << kWidthShift) return step(Family<4>{record});
    }
    step(Family<kGpuRules.fan>{record});
  }

  HRN_INLINE T* ports_of(Channel channel) const {
    return exchange.ports + (row * kChannels + channel) * tree.port_count;
  }

  const Call& call;
  const Exchange<T>& exchange;
  const Launch& launch;
  T* const scratch;
  T top_root = 0;
};

}  // namespace hrnfast
