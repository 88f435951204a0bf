// What the two CPU tiles share: per-row access, conversion of dtypes, and the best k of a row.
#pragma once

#include <algorithm>

#include "../parallel.h"
#include "../tree/programs.h"
#include "backend.h"
#include "simd.h"

namespace hrnfast::HRN_ISA {

constexpr int kChunk = 256;  // columns converted at a time

// Calls body(begin, count) on runs of whole vectors, then on what is left.
template <int kLanes, class Body>
HRN_INLINE void in_chunks(int32_t begin, int32_t end, Body body) {
  for (int32_t count; begin < end; begin += count) {
    count = end - begin < kLanes ? end - begin : end - begin < kChunk ? (end - begin) & -kLanes : kChunk;
    body(begin, count);
  }
}

// Columns of a row as whole vectors of T: in place where they are that, else through a buffer.
template <class T>
struct Columns {
  static constexpr Dtype kDtype = sizeof(T) == 4 ? Dtype::kFloat32 : Dtype::kFloat64;

  static HRN_INLINE bool in_place(const Matrix& matrix, int count) {
    return matrix.dtype == kDtype && matrix.step == 1 && count >= Simd<T>::kLanes;
  }

  static HRN_INLINE const T* read(const Matrix& from, int64_t row, int32_t begin, int count, T* buffer) {
    if (in_place(from, count)) return from.row<T>(row) + begin;
    convert_in(from, row, begin, count, buffer);
    return buffer;
  }

  static HRN_INLINE T* destination(const Matrix& to, int64_t row, int32_t begin, int count, T* buffer) {
    return in_place(to, count) ? to.row<T>(row) + begin : buffer;
  }

  static __attribute__((noinline)) void flush(const Matrix& to, int64_t row, int32_t begin, int count,
                                              const T* buffer) {
    if (to.dtype == Dtype::kFloat16) return copy(buffer, to.row<Float16>(row) + begin, count);
    if (to.dtype == Dtype::kBfloat16) return copy(buffer, to.row<Bfloat16>(row) + begin, count);
    copy(buffer, to.row<T>(row) + begin, count);
  }

 private:
  template <class From, class To>
  static HRN_INLINE void copy(const From* __restrict from, To* __restrict to, int count) {
    for (int i = 0; i < count; ++i) to[i] = To(T(from[i]));
  }

  static __attribute__((noinline)) void convert_in(const Matrix& from, int64_t row, int32_t begin, int count,
                                                   T* buffer) {
    Simd<T>::store(buffer, Simd<T>::all(0));
    const auto take = [&](const auto* first) {
      if (from.step == 1) return copy(first + begin, buffer, count);
      for (int i = 0; i < count; ++i) buffer[i] = T(first[(begin + i) * from.step]);
    };
    if (from.dtype == Dtype::kFloat32) take(from.row<float>(row));
    if (from.dtype == Dtype::kFloat64) take(from.row<double>(row));
    if (from.dtype == Dtype::kFloat16) take(from.row<Float16>(row));
    if (from.dtype == Dtype::kBfloat16) take(from.row<Bfloat16>(row));
    if (from.dtype == Dtype::kBool) take(from.row<uint8_t>(row));
  }
};

// The best `room` candidates so far, in a heap with the worst of them on top.
template <class T>
struct Shortlist {
  Candidate<T>* heap;
  int32_t room, size;
  Candidate<T> bar;  // what a newcomer must beat

  void offer(Candidate<T> candidate) {
    if (!candidate.beats(bar)) return;
    if (size == room) std::pop_heap(heap, heap + size--, Better{});
    heap[size++] = candidate;
    std::push_heap(heap, heap + size, Better{});
    if (size == room) bar = heap[0];
  }

  template <class Emit>
  void report(int64_t row, int32_t k, Emit emit) {
    std::sort_heap(heap, heap + size, Better{});
    for (int32_t i = 0; i < k; ++i) emit(row, i, i < size ? heap[i] : Candidate<T>::none());
  }

  struct Better {
    bool operator()(const Candidate<T>& a, const Candidate<T>& b) const { return a.beats(b); }
  };
};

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
    for (int lane = 0; lane < task.rows; ++lane) body(lane, task.first_row + lane);
  }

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

  template <class Step>
  void up(Channel, Array, Step step) const {
    const auto run = [&](int32_t level, int32_t end) {
      for (; level < end; ++level) static_cast<const Self*>(this)->run_level(level, step);
    };
    each_section(run);
    run(tree.section_start[tree.section_count], shape().levels.end);
  }

  template <class Step>
  void down(Array, Step step) const {
    const auto run = [&](int32_t begin, int32_t level) {
      while (level-- > begin) static_cast<const Self*>(this)->run_level(level, step);
    };
    run(tree.section_start[tree.section_count], shape().levels.end);
    each_section(run);
  }

  void publish_root(Array array) { memcpy(roots_, array, sizeof roots_); }
  T root(int64_t row) const { return roots_[row - task.first_row]; }

 protected:
  Span families(int32_t level) const { return {tree.level_start[level], tree.level_start[level + 1]}; }

  Shortlist<T> shortlist(int lane, T floor) const {
    const int32_t room = call.k < tree.nodes ? call.k : tree.nodes;
    return {static_cast<Candidate<T>*>(task.best) + int64_t(lane) * room, room, 0, {floor, INT32_MAX}};
  }

  const Tables& tree;
  const Call& call;
  const Task& task;

 private:
  template <class Run>
  void each_section(const Run& run) const {
    parallel_for(tree.section_count, task.threaded ? 1 : tree.section_count,
                 [&](int64_t section, int64_t end) {
                   for (; section < end; ++section)
                     run(tree.section_start[section], tree.section_start[section + 1]);
                 });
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
