// One tile of one row on a team of threads: a CUDA block, or host threads in tests.
//
// A team offers rank(), size(), sync() and reduce(value, combine). Every method here is called by the
// whole team, and (but for `fill` and `trail`) ends with its writes visible to all of it.
#pragma once

#include <type_traits>

#include "scalar_math.h"
#include "tiled.h"

namespace hrnfast {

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
                   const Launch& launch, uint32_t job, T* scratch)
      : team(team), tree(tree), call(call), exchange(exchange), launch(launch), scratch(scratch) {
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

  // `Stored` is the source's element type, where the caller knows it.
  template <class Stored = void, class Combine>
  HRN_INLINE void load(Array array, const Matrix& source, bool by_column, Combine combine) {
    with_row<Stored>(source, [&](const auto* from) {
      prefetch(from, by_column);
      each_batch(from, column_step(source), by_column, [&](const auto address, const Batch<uint16_t>& slots) {
        std::decay_t<decltype(*from)> in[kBatch];
        T old[kBatch];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) in[u] = *address(u);
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) old[u] = slots.at[u] == kNoSlot ? 0 : array[slots.at[u]];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
          const T value = combine(old[u], T(in[u]));
          if (slots.at[u] != kNoSlot) array[slots.at[u]] = value;
        }
      });
    });
  }

  template <class Change>
  HRN_INLINE void store(Array array, const Matrix& sink, bool by_column, Change change) {
    with_row<void>(sink, [&](auto* to) {
      each_batch(to, 1, by_column, [&](const auto address, const Batch<uint16_t>& slots) {
        T out[kBatch];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) out[u] = slots.at[u] == kNoSlot ? 0 : array[slots.at[u]];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
          if (slots.at[u] != kNoSlot) *address(u) = change(out[u]);
        }
      });
    });
  }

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
  // The compiler drops the loads of whatever a step does not use.
  struct Record {
    PackedFamily packed;
    int32_t enter, leave;

    HRN_INLINE int size() const { return packed.shape & kSizeBits; }
  };

  template <int kWidth>
  struct Family : Record {
    static constexpr int width = kWidth;
    using Record::packed;

    struct Children {
      T at[kWidth];
      HRN_INLINE T operator[](int j) const { return at[j]; }
    };

    HRN_INLINE bool exists(int j) const { return j == 0 || j < this->size(); }
    HRN_INLINE T entry(Array array) const { return array[packed.entry]; }
    HRN_INLINE void set_entry(Array array, T value) const { array[packed.entry] = value; }
    HRN_INLINE Children children(Array array, T pad) const {
      Children result;
      HRN_UNROLL for (int j = 0; j < kWidth; ++j) result.at[j] = exists(j) ? (array + packed.first)[j] : pad;
      return result;
    }
    HRN_INLINE void set_child(Array array, int j, T value) const {
      if (exists(j)) (array + packed.first)[j] = value;
    }
    HRN_INLINE bool has(Shape flag) const { return packed.shape & flag; }
    HRN_INLINE bool is(int32_t position) const { return position == this->enter; }
    HRN_INLINE bool above(int32_t position) const { return position > this->enter && position < this->leave; }
  };

  HRN_INLINE Span families() const {
    return {tree.level_start[shape().levels.begin], tree.level_start[shape().levels.end]};
  }

  HRN_INLINE Record fetch(int32_t f) const {
    return {whole(tree.families[f]), tree.family_enter[f], tree.family_leave[f]};
  }

  // Reads a small struct in one load, not field by field.
  template <class Small>
  static HRN_INLINE Small whole(const Small& value) {
#ifdef __CUDA_ARCH__
    using Words = std::conditional_t<sizeof(Small) == 8, uint2, uint4>;
    return bits_as<Small>(__ldg(reinterpret_cast<const Words*>(&value)));
#else
    return value;
#endif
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

  // A GPU's rows arrive in one piece. The host's team gets CPU tensors as they are.
  static HRN_INLINE int64_t column_step([[maybe_unused]] const Matrix& matrix) {
#ifdef __CUDA_ARCH__
    return 1;
#else
    return matrix.step;
#endif
  }

  HRN_INLINE const Chunks<Pointer>& chunks(bool by_column) const {
    return by_column ? tree.column_chunks : tree.node_chunks;
  }

  // Asks for the whole tile at once, which is more than registers could keep in flight.
  template <class Stored>
  HRN_INLINE void prefetch([[maybe_unused]] const Stored* from, [[maybe_unused]] bool by_column) const {
#ifdef __CUDA_ARCH__
    constexpr int kLine = 128 / sizeof(Stored), kLines = kChunkSize / kLine;
    const Span span = chunks(by_column).of_tile[index];
    HRN_ROLLED for (uint32_t i = span.begin * kLines + team.rank(); i < span.end * kLines; i += team.size()) {
      const int32_t window = chunks(by_column).window[i / kLines];
      if (window >= 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + window + i % kLines * kLine));
    }
#endif
  }

  template <class Stored, class Body>
  HRN_INLINE void each_batch(Stored* row, int64_t step, bool by_column, Body body) {
#ifdef __CUDA_ARCH__
    asm("" : "+l"(row));  // or the compiler works out the row's address again for every element
    __builtin_assume(__isGlobal(row));
#endif
    const Chunks<Pointer> table = chunks(by_column);
    const Span span = table.of_tile[index];
    HRN_ROLLED for (uint32_t i = span.begin * kWarp + team.rank(); i < uint32_t(span.end * kWarp);
                    i += team.size()) {
      const Batch<uint16_t> slots = whole(table.slots[i]);
      if (const int32_t window = table.window[i / kWarp]; window >= 0) {
        Stored* const first = row + (window + i % kWarp) * step;
        body([=](int u) { return first + u * (kWarp * step); }, slots);
      } else {
        const Batch<int32_t> ids = table.lists[~window * kWarp + i % kWarp];
        body([&](int u) { return row + ids.at[u] * step; }, slots);
      }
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
