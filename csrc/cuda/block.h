// One tile of one row on a team of threads: a CUDA block, or host threads in tests.
//
// A team offers rank(), size(), sync() and reduce(value, combine). Every method here is called by the
// whole team, and ends with its writes visible to all of it.
#pragma once

#include <type_traits>

#include "tiled.h"

namespace hrnfast {

template <class T>
struct ScalarMath {
  static HRN_INLINE T all(T value) { return value; }
  static HRN_INLINE T abs(T x) { return fabs(x); }

  static HRN_INLINE T larger(T a, T b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(T) == 4) return asm_max(a, b);
#endif
    return a > b ? a : b;
  }

  static HRN_INLINE T exp(T x) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 4) {
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
      return x;
    }
#endif
    return ::exp(x);
  }

  static HRN_INLINE T exp_one(T x) { return exp(x); }

  static HRN_INLINE T log(T x) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 4) {
      asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
      return x * 0.693147181f;
    }
#endif
    return ::log(x);
  }

#if __CUDA_ARCH__ >= 800
  static __device__ float asm_max(float a, float b) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
  }
#endif
};

// Without `kUnrolled` it is slower, and much quicker to compile.
template <class Scalar, class Team, bool kUnrolled = true>
class Block {
 public:
  using T = Scalar;
  using V = T;
  using Array = T*;
  using Math = ScalarMath<T>;

  struct Sums {
    double lane[1];
  };

  HRN_INLINE Block(Team& team, const TiledTables& tree, const Call& call, const Exchange<T>& exchange,
                   const Launch& launch, int64_t job, T* scratch)
      : team(team), tree(tree), call(call), exchange(exchange), launch(launch), scratch(scratch) {
    const int32_t tiles = launch.tiles.end - launch.tiles.begin;
    row = tiles == 1 ? job : launch.rows_first ? job % call.rows : job / tiles;
    index = launch.tiles.begin + (tiles == 1 ? 0 : launch.rows_first ? job / call.rows : job % tiles);
  }

  HRN_INLINE const Tile& shape() const { return tree.tiles[index]; }
  HRN_INLINE Array array(int which) const { return scratch + which * shape().slots; }
  HRN_INLINE T& cell(Array array, int32_t slot, int) const { return array[slot]; }
  HRN_INLINE bool top() const { return index == tree.tile_count - 1; }
  HRN_INLINE bool reaches(Phase phase) const { return phase <= launch.last; }
  HRN_INLINE bool emits(Phase phase) const { return launch.first <= phase && phase <= launch.last; }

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
    each(marked, [&](int32_t i) { array[tree.marked[i]] = value; });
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

  // `Stored` is the source's element type, where the caller knows it.
  template <class Stored = void, class Combine>
  HRN_INLINE void load(Array array, const Matrix& source, bool by_column, Combine combine) {
    with_row<Stored>(source, [&](const auto* from) {
      each_batch(by_column, [&](const auto& ids, const auto& slots, int count) {
        std::decay_t<decltype(*from)> in[kBatch];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
          if (u < count) in[u] = from[ids[u]];
        }
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
          if (u < count) array[slots[u]] = combine(array[slots[u]], T(in[u]));
        }
      });
    });
  }

  template <class Change>
  HRN_INLINE void store(Array array, const Matrix& sink, bool by_column, Change change) {
    with_row<void>(sink, [&](auto* to) {
      each_batch(by_column, [&](const auto& ids, const auto& slots, int count) {
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
          if (u < count) to[ids[u]] = change(array[slots[u]]);
        }
      });
    });
  }

  template <class Step>
  HRN_INLINE void up(Channel channel, Array array, Step step) {
    T* ports = ports_of(channel);
    const Span levels = shape().levels;
    each(shape().ports, [&](int32_t i) { array[tree.marked[i]] = ports[tree.marked_port[i]]; });
    for (int32_t level = levels.begin; level < levels.end; ++level) run_level(level, step);
    if (!top())
      each({0, shape().roots}, [&](int32_t root) { ports[shape().first_port + root] = array[root]; });
  }

  template <class Step>
  HRN_INLINE void down(Array array, Step step) {
    T* ports = ports_of(kDown);
    const Span levels = shape().levels;
    if (!top())
      each({0, shape().roots}, [&](int32_t root) { array[root] = ports[shape().first_port + root]; });
    for (int32_t level = levels.end - 1; level >= levels.begin; --level) run_level(level, step);
    each(shape().ports, [&](int32_t i) { ports[tree.marked_port[i]] = array[tree.marked[i]]; });
  }

  template <class Term>
  HRN_INLINE Sums sum(Term term) {
    double sum = 0;
    each({tree.level_start[shape().levels.begin], tree.level_start[shape().levels.end]},
         [&](int32_t f) { sum += term(Family<kGpuRules.fan>{tree, f, tree.families[f]}); });
    return {{team.reduce(sum, [](double a, double b) { return a + b; })}};
  }

  // Each tile leaves its best in the exchange; the top tile ranks those with its own.
  template <class Emit>
  HRN_INLINE void select(Array array, int32_t bits, int32_t wanted, T floor, Emit emit) {
    Candidate<T>* kept = exchange.best + row * tree.tile_count * exchange.kept;
    const int32_t slots = shape().slots, others = top() ? index * exchange.kept : 0;
    const int32_t *tags = tree.slot_tag + shape().first_slot, *nodes = tree.slot_node + shape().first_slot;
    const auto own_best = [&](Candidate<T> after) {
      Candidate<T> best{floor, INT32_MAX};
      const auto consider = [&](Candidate<T> candidate) {
        if (after.beats(candidate) && candidate.beats(best)) best = candidate;
      };
      for (int32_t base = team.rank(); base < slots; base += kBatch * team.size()) {
        Candidate<T> batch[kBatch];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
          const int32_t s = base + u * team.size() < slots ? base + u * team.size() : base;
          const Candidate<T> candidate{array[s], nodes[s]};
          batch[u] = (tags[s] & bits) == wanted ? candidate : Candidate<T>::none();
        }
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) consider(batch[u]);
      }
      for (int32_t i = team.rank(); i < others; i += team.size()) consider(kept[i]);
      return best.found() ? best : Candidate<T>::none();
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
  static constexpr int kBatch = kUnrolled ? 8 : 1;  // loads in flight per thread

  template <int kWidth>
  struct Family {
    static constexpr int width = kWidth;
    const TiledTables& tree;
    int32_t index;
    PackedFamily packed;

    HRN_INLINE bool exists(int j) const { return j == 0 || j < (packed.shape & kSizeBits); }
    HRN_INLINE T entry(Array array) const { return array[packed.entry]; }
    HRN_INLINE void set_entry(Array array, T value) const { array[packed.entry] = value; }
    HRN_INLINE T child(Array array, int j, T pad) const { return exists(j) ? array[packed.first + j] : pad; }
    HRN_INLINE void set_child(Array array, int j, T value) const {
      if (exists(j)) array[packed.first + j] = value;
    }
    HRN_INLINE bool has(Shape flag) const { return packed.shape & flag; }
    HRN_INLINE bool is(int32_t position) const { return position == tree.family_enter[index]; }
    HRN_INLINE bool above(int32_t position) const {
      return (position > tree.family_enter[index]) & (position < tree.family_leave[index]);
    }
  };

  template <class Body>
  HRN_INLINE void each(Span span, Body body) {
    if (span.begin == span.end) return;
    for (int32_t i = span.begin + team.rank(); i < span.end; i += team.size()) body(i);
    team.sync();
  }

  // A fixed width keeps a family in registers, and a warp agrees on it.
  template <class Step>
  HRN_INLINE void run_level(int32_t level, Step step) {
    each({tree.level_start[level], tree.level_start[level + 1]}, [&](int32_t f) {
      const PackedFamily packed = tree.families[f];
      if constexpr (kUnrolled) {
        if (packed.width == 1) return step(Family<1>{tree, f, packed});
        if (packed.width == 2) return step(Family<2>{tree, f, packed});
        if (packed.width <= 4) return step(Family<4>{tree, f, packed});
      }
      step(Family<kGpuRules.fan>{tree, f, packed});
    });
  }

  template <class Body>
  HRN_INLINE void each_batch(bool by_column, Body body) {
    const Span span = by_column ? shape().columns : shape().nodes;
    const int32_t* list = by_column ? tree.column_list : tree.node_list;
    const uint16_t* slot_of = by_column ? tree.column_slot16 : tree.node_slot16;
    for (int32_t base = span.begin + team.rank(); base < span.end; base += kBatch * team.size()) {
      int32_t ids[kBatch], slots[kBatch], count = 0;
      HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
        const int32_t i = base + u * team.size();
        if (i < span.end) ids[u] = tree.tile_count == 1 ? i : list[i], slots[u] = slot_of[i], count = u + 1;
      }
      body(ids, slots, count);
    }
    team.sync();
  }

  template <class Stored, class Body>
  HRN_INLINE void with_row(const Matrix& matrix, Body body) const {
    if constexpr (!std::is_void_v<Stored>) {
      body(matrix.row<Stored>(row));
    } else if (matrix.dtype == Dtype::kFloat32) {
      body(matrix.row<float>(row));
    } else if constexpr (sizeof(T) == 8) {
      body(matrix.row<double>(row));
    } else if (matrix.dtype == Dtype::kFloat16) {
      body(matrix.row<Float16>(row));
    } else {
      body(matrix.row<Bfloat16>(row));
    }
  }

  HRN_INLINE T* ports_of(Channel channel) const {
    return exchange.ports + (row * kChannels + channel) * tree.port_count;
  }

  Team& team;
  const TiledTables& tree;
  const Call& call;
  const Exchange<T>& exchange;
  const Launch& launch;
  T* const scratch;
  int64_t row;
  int32_t index;
  T top_root = 0;
};

}  // namespace hrnfast
