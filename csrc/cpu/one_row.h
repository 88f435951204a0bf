// A tile whose vectors hold many families of one row: for small batches, and for trees that outgrow the
// cache.
#pragma once

#include "tile.h"

namespace hrnfast::HRN_ISA {

template <class T>
class OneRow : public CpuTile<OneRow<T>, T, 1> {
  using Base = CpuTile<OneRow<T>, T, 1>;
  friend Base;
  using Base::call, Base::task, Base::tree;

 public:
  using Base::Base, Base::kLanes;
  using typename Base::Array, typename Base::I, typename Base::Math, typename Base::V;

  template <class Stored = void, class Combine>
  void load(Array array, const Matrix& source, bool by_column, Combine combine) const {
    each_chunk(by_column, [&](int32_t begin, int count, const int32_t* slots, T* buffer) {
      const T* row = Columns<T>::read(source, task.first_row, begin, count, buffer);
      for (int i = 0; i < count; i += kLanes) {
        // Stores that miss the cache keep the processor from reading ahead by itself.
        __builtin_prefetch(row + i + kAhead), __builtin_prefetch(slots + i + kAhead);
        Math::scatter(array, slots + i, combine(Math::gather(array, slots + i), Math::load(row + i)));
      }
    });
  }

  template <class Change>
  void store(Array array, const Matrix& sink, bool by_column, Change change) const {
    each_chunk(by_column, [&](int32_t begin, int count, const int32_t* slots, T* buffer) {
      T* row = Columns<T>::destination(sink, task.first_row, begin, count, buffer);
      for (int i = 0; i < count; i += kLanes) Math::store(row + i, change(Math::gather(array, slots + i)));
      if (row == buffer) Columns<T>::flush(sink, task.first_row, begin, count, buffer);
    });
  }

  template <class Change>
  void map(Array array, Change change) const {
    share({0, this->shape().slots}, [&](int32_t begin, int32_t end) {
      for (; begin < end; begin += kLanes) Math::store(array + begin, change(Math::load(array + begin)));
    });
  }

  template <class Term>
  typename Base::Sums sum(Term term) const {
    typename Base::Sums sums{};
    const auto add = [&](const Family& f) {
      const V part = term(f);
      for (int lane = 0; lane < kLanes; ++lane) sums.lane[0] += part[lane];
    };
    for (int32_t level = 0; level < this->shape().levels.end; ++level) run_level(level, add, V{});
    return sums;
  }

 private:
  static constexpr int kGroup = kCpuRules.interleave;
  static constexpr int32_t kGrain = 1 << 14, kAhead = 512;
  static constexpr int32_t kDump = 1;  // a slot that nothing reads

  void find_peak(Array array, Span span, int32_t bits, int32_t wanted, T* out) const {
    V peak = Math::all(-kInf<T>);
    for (int32_t slot = span.begin; slot < span.end; slot += kLanes) {
      const I counts = (Math::load(tree.slot_tag + slot) & bits) == wanted;
      peak = Math::larger(counts ? Math::load(array + slot) : Math::all(-kInf<T>), peak);
    }
    *out = Math::largest_lane(peak);
  }

  struct Family {
    const Tables& tree;
    int32_t index;
    int32_t first = tree.family_first[index];
    int width = tree.family_shape[index] & kSizeBits;
    I shape = Math::load(tree.family_shape + index);

    HRN_INLINE V entry(Array array) const { return Math::gather(array, tree.family_entry + index); }
    HRN_INLINE void set_entry(Array array, V value) const {
      Math::scatter(array, tree.family_entry + index, value);
    }
    HRN_INLINE auto children(Array array, V pad) const {
      return Children<Family, Array, V>{*this, array, pad};
    }
    HRN_INLINE V child(Array array, int j, V pad) const {
      return (shape & +kSizeBits) > j ? Math::load(array + first + j * kGroup) : pad;
    }
    HRN_INLINE void set_child(Array array, int j, V value) const {
      Math::store(array + first + j * kGroup, value);
    }
    HRN_INLINE I has(Shape flag) const { return (shape & +flag) != 0; }
    HRN_INLINE I is(I position) const { return position == Math::load(tree.family_enter + index); }
    HRN_INLINE I above(I position) const {
      return (position > Math::load(tree.family_enter + index)) &
             (position < Math::load(tree.family_leave + index));
    }
    HRN_INLINE I within(I begin, I end) const {
      const I owner = Math::load(tree.family_owner + index);
      return (begin <= owner) & (end > owner);
    }
  };

  // Calls body(begin, end) on parts of the span that start at whole groups.
  template <class Body>
  void share(Span span, Body body) const {
    const int64_t groups = (span.end - span.begin + kGroup - 1) / kGroup;
    parallel_for(groups, task.threaded ? kGrain / kGroup : groups, [&](int64_t begin, int64_t end) {
      body(span.begin + begin * kGroup, end == groups ? span.end : span.begin + end * kGroup);
    });
  }

  template <class Body>
  void each_chunk(bool by_column, Body body) const {
    const int32_t* slots = by_column ? tree.column_slot : tree.node_slot;
    share({0, by_column ? tree.columns : tree.nodes}, [&](int32_t first, int32_t last) {
      alignas(64) T buffer[kChunk];
      int32_t tail[kLanes];
      in_chunks<kLanes>(first, last, [&](int32_t begin, int count) {
        for (int i = 0; count < kLanes && i < kLanes; ++i) tail[i] = i < count ? slots[begin + i] : kDump;
        body(begin, count, count < kLanes ? tail : slots + begin, buffer);
      });
    });
  }

  template <class Step>
  __attribute__((flatten)) V run_level(int32_t level, const Step step, V peak) const {
    const Tables tables = tree;
    for (auto [f, end] = this->families(level); f < end; f += kLanes) {
      if (tables.family_shape[f]) Base::visit(step, Family{tables, f}, peak);
    }
    return peak;
  }
};

}  // namespace hrnfast::HRN_ISA
