// What the two CPU tiles share: per-row access, the sweeps, and the best k of a row.
#pragma once

#include <algorithm>
#include <mutex>

#include "../parallel.h"
#include "../tree/programs.h"
#include "backend.h"
#include "columns.h"
#include "shortlist.h"

namespace hrnfast::HRN_ISA {

// A family's children stay in the cache, and are read again at each use.
template <class Family, class Array, class V>
struct Children {
  const Family& family;
  Array array;
  V pad;

  HRN_INLINE V operator[](int j) const { return family.child(array, j, pad); }
};

// Slot s of lane l lies at array[s * kRows + l].
template <class Self, class Scalar, int kRows>
class CpuTile {
 public:
  using T = Scalar;
  using Math = Simd<T>;
  using V = typename Math::V;
  using I = typename Math::I;
  using Array = T*;
  static constexpr int kLanes = Math::kLanes;

  struct Sums {
    double lane[kLanes];
  };

  CpuTile(const Tables& tree, const Call& call, const Task& task) : tree(tree), call(call), task(task) {}

  const Tile& shape() const { return *tree.tiles; }
  Array array(int which) const {
    return static_cast<T*>(task.scratch) + int64_t(which) * shape().slots * kRows;
  }
  T& cell(Array array, int32_t slot, int lane) const { return array[int64_t(slot) * kRows + lane]; }

  // There is one tile, and one launch.
  static bool top() { return true; }
  static void sync() {}
  static bool reaches(Phase) { return true; }
  static bool emits(Phase) { return true; }
  static double add_up(double part) { return part; }

  template <class Body>
  void each_row(Body body) const {
    for (int lane = 0; lane < task.rows; ++lane) {
      if (!(task.answered >> lane & 1)) body(lane, task.first_row + lane);
    }
  }
  uint32_t all_rows() const { return (1u << task.rows) - 1; }
  int lane_of(int64_t row) const { return row - task.first_row; }

  template <class Value>
  V per_row(Value value) const {
    return spread<V>(value);
  }

  template <class Value>
  I position(Value value) const {
    return spread<I>(value);
  }

  template <class Walk>
  static Walk trail(Walk walk) {
    return walk;
  }

  template <class Change>
  void update(Array array, Span marked, Change change) const {
    for (int32_t i = marked.begin; i < marked.end; ++i) {
      T* cells = &cell(array, tree.marked[i], 0);
      for (int lane = 0; lane < kRows; ++lane) cells[lane] = change(cells[lane]);
    }
  }

  void fill(Array array, Span marked, T value) const {
    update(array, marked, [=](T) { return value; });
  }

  template <class Change>
  void update_root(Array array, Change change) const {
    for (int lane = 0; lane < kRows; ++lane) array[lane] = change(array[lane]);
  }

  // A step may return a value. A sweep then returns each row's largest, NaN aside.
  template <class Step>
  V up(Channel, Array, Step step) const {
    const auto run = [&](int32_t level, int32_t end, V peak) {
      for (; level < end; ++level) peak = self().run_level(level, step, peak);
      return peak;
    };
    return by_row(
        run(tree.section_start[tree.section_count], shape().levels.end, each_section(run, lowest())));
  }

  template <class Step>
  V down(Array, Step step) const {
    const auto run = [&](int32_t begin, int32_t level, V peak) {
      while (level-- > begin) peak = self().run_level(level, step, peak);
      return peak;
    };
    return by_row(
        each_section(run, run(tree.section_start[tree.section_count], shape().levels.end, lowest())));
  }

  void publish_root(Array array) { memcpy(roots_, array, sizeof roots_); }
  T root(int64_t row) const { return roots_[lane_of(row)]; }

  // The k-th largest of the blocks' peaks is a bar that k slots reach, so few blocks need a closer look.
  template <class Emit>
  void select(Array array, int32_t bits, int32_t wanted, T floor, Emit emit) const {
    T* const peaks = static_cast<T*>(task.peaks);
    const Blocks blocks = find_peaks(array, bits, wanted, task.blocks, peaks);
    const int32_t k = std::min(call.k, tree.nodes);
    each_row([&](int lane, int64_t row) {
      T* const keys = static_cast<T*>(task.best);
      for (int32_t block = 0; block < blocks.count; ++block) keys[block] = cell(peaks, block, lane);
      Shortlist<T> list(static_cast<Candidate<T>*>(task.best), k,
                        std::max(floor, kth_largest(keys, blocks.count, k)));
      for (int32_t block = 0; block < blocks.count; ++block) {
        if (cell(peaks, block, lane) < list.bar()) continue;
        for (int32_t slot = block * blocks.size, end = std::min(slot + blocks.size, shape().slots);
             slot < end; ++slot) {
          const T key = cell(array, slot, lane);
          if ((key >= list.bar()) & ((tree.slot_tag[slot] & bits) == wanted))
            list.offer({key, tree.slot_node[slot]});
        }
      }
      list.sort();
      for (int32_t i = 0; i < call.k; ++i) emit(row, i, list[i]);
    });
  }

 protected:
  Span families(int32_t level) const { return {tree.level_start[level], tree.level_start[level + 1]}; }

  template <class Step, class Family>
  static HRN_INLINE void visit(const Step& step, const Family& f, V& peak) {
    if constexpr (std::is_void_v<decltype(step(f))>) {
      step(f);
    } else {
      peak = Math::larger(step(f), peak);
    }
  }

  const Tables& tree;
  const Call& call;
  const Task& task;

 private:
  const Self& self() const { return static_cast<const Self&>(*this); }
  static V lowest() { return Math::all(-kInf<T>); }
  static V by_row(V peak) { return kRows == 1 ? Math::all(Math::largest_lane(peak)) : peak; }

  struct Blocks {
    int32_t size, count;
  };

  // Cuts the slots into at most `most` blocks of whole vectors. A NaN is no peak.
  Blocks find_peaks(Array array, int32_t bits, int32_t wanted, int32_t most, T* peaks) const {
    constexpr int32_t kUnit = kLanes / kRows;
    const int32_t slots = shape().slots, size = (slots / kUnit + most - 1) / most * kUnit;
    const int32_t count = (slots + size - 1) / size;
    parallel_for(count, task.threaded ? 1 : count, [&](int64_t block, int64_t end) {
      for (; block < end; ++block) {
        const Span span{int32_t(block * size), std::min<int32_t>((block + 1) * size, slots)};
        self().find_peak(array, span, bits, wanted, peaks + block * kRows);
      }
    });
    return {size, count};
  }

  template <class Run>
  V each_section(const Run& run, V peak) const {
    std::mutex joining;
    parallel_for(tree.section_count, task.threaded ? 1 : tree.section_count,
                 [&](int64_t section, int64_t end) {
                   V own = lowest();
                   for (; section < end; ++section)
                     own = run(tree.section_start[section], tree.section_start[section + 1], own);
                   const std::lock_guard lock(joining);
                   peak = Math::larger(own, peak);
                 });
    return peak;
  }

  template <class Vector, class Value>
  Vector spread(Value value) const {
    Vector result{};
    each_row([&](int lane, int64_t row) { result[lane] = value(row); });
    return kRows == 1 ? result[0] - Vector{} : result;
  }

  T roots_[kRows];
};

}  // namespace hrnfast::HRN_ISA
