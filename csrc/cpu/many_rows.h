// A tile whose vectors hold one slot of many rows. It needs no gathers, whatever the order of the ids.
#pragma once

#include "tile.h"

namespace hrnfast::HRN_ISA {

template <class T>
class ManyRows : public CpuTile<ManyRows<T>, T, Simd<T>::kLanes> {
  using Base = CpuTile<ManyRows<T>, T, Simd<T>::kLanes>;
  friend Base;
  using Base::call, Base::task, Base::tree;

 public:
  using Base::Base, Base::kLanes;
  using typename Base::Array, typename Base::I, typename Base::Math, typename Base::V;

  template <class Stored = void, class Combine>
  void load(Array array, const Matrix& source, bool by_column, Combine combine) const {
    const int32_t* slots = by_column ? tree.column_slot : tree.node_slot;
    const int32_t width = by_column ? tree.columns : tree.nodes;
    if (source.stride == 1 && source.dtype == Columns<T>::kDtype &&
        task.rows == kLanes) {  // transposed already
      const T* column = source.row<T>(task.first_row);
      for (int32_t i = 0; i < width; ++i, column += source.step) {
        if (i + kAhead < width) __builtin_prefetch(column + kAhead * source.step);
        at(array, slots[i]) = combine(at(array, slots[i]), Math::load(column));
      }
      return;
    }
    alignas(64) T buffer[kLanes][kChunk];
    in_chunks<kLanes>(0, width, [&](int32_t begin, int count) {
      if (!source.stride) {  // one row serves all
        const T* row = Columns<T>::read(source, 0, begin, count, buffer[0]);
        for (int i = 0; i < count; ++i) {
          V& slot = at(array, slots[begin + i]);
          slot = combine(slot, Math::all(row[i]));
        }
        return;
      }
      const T* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        rows[lane] = lane < task.rows
                         ? Columns<T>::read(source, task.first_row + lane, begin, count, buffer[lane])
                         : rows[0];
      }
      for (int i = 0; i < count; i += kLanes) {
        V square[kLanes];
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane) square[lane] = Math::load(rows[lane] + i);
        Math::transpose(square);
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) {
          if (j >= count) break;
          V& slot = at(array, slots[begin + i + j]);
          slot = combine(slot, square[j]);
        }
      }
    });
  }

  template <class Change>
  void store(Array array, const Matrix& sink, bool by_column, Change change) const {
    const int32_t* slots = by_column ? tree.column_slot : tree.node_slot;
    alignas(64) T buffer[kLanes][kChunk];
    in_chunks<kLanes>(0, by_column ? tree.columns : tree.nodes, [&](int32_t begin, int count) {
      T* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        rows[lane] = lane < task.rows && !(task.answered >> lane & 1)
                         ? Columns<T>::destination(sink, task.first_row + lane, begin, count, buffer[lane])
                         : buffer[lane];
      }
      for (int i = 0; i < count; i += kLanes) {
        V square[kLanes];
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j)
          square[j] = change(at(array, slots[begin + i + (j < count ? j : 0)]));
        Math::transpose(square);
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane) Math::store(rows[lane] + i, square[lane]);
      }
      if (Columns<T>::in_place(sink, count)) return;
      this->each_row(
          [&](int lane, int64_t row) { Columns<T>::flush(sink, row, begin, count, buffer[lane]); });
    });
  }

  template <class Change>
  void map(Array array, Change change) const {
    for (int32_t slot = 0, end = this->shape().slots; slot < end; ++slot)
      at(array, slot) = change(at(array, slot));
  }

  template <class Term>
  typename Base::Sums sum(Term term) const {
    typename Base::Sums sums{};
    this->up({}, {}, [&](const auto& f) {
      const V part = term(f);
      for (int lane = 0; lane < kLanes; ++lane) sums.lane[lane] += part[lane];
    });
    return sums;
  }

 private:
  static HRN_INLINE V& at(Array array, int32_t slot) { return reinterpret_cast<V*>(array)[slot]; }

  void find_peak(Array array, Span span, int32_t bits, int32_t wanted, T* out) const {
    const V none = Math::all(-kInf<T>);
    const auto key = [&](int32_t slot) {
      return ((I{} + tree.slot_tag[slot]) & bits) == wanted ? at(array, slot) : none;
    };
    V even = none, odd = Math::larger(key(span.end - 1), none);  // two chains hide each other's latency
    for (int32_t slot = span.begin; slot + 1 < span.end; slot += 2)
      even = Math::larger(key(slot), even), odd = Math::larger(key(slot + 1), odd);
    Math::store(out, Math::larger(even, odd));
  }

  // A fixed width of 0 means any.
  template <int kWidth>
  struct Family {
    const Tables& tree;
    int32_t index, entry_slot, first, shape;
    const int width = kWidth ? kWidth : shape & kSizeBits;

    HRN_INLINE V entry(Array array) const { return at(array, entry_slot); }
    HRN_INLINE void set_entry(Array array, V value) const { at(array, entry_slot) = value; }
    HRN_INLINE auto children(Array array, V pad) const {
      return Children<Family, Array, V>{*this, array, pad};
    }
    HRN_INLINE V child(Array array, int j, V) const { return at(array, first + j); }
    HRN_INLINE void set_child(Array array, int j, V value) const { at(array, first + j) = value; }
    HRN_INLINE bool has(Shape flag) const { return shape & flag; }
    HRN_INLINE I is(I position) const { return position == tree.family_enter[index]; }
    HRN_INLINE I above(I position) const {
      return (position > tree.family_enter[index]) & (position < tree.family_leave[index]);
    }
    HRN_INLINE I within(I begin, I end) const {
      return (begin <= tree.family_owner[index]) & (end > tree.family_owner[index]);
    }
  };
  static constexpr int kAhead = 32;

  // Families come largest first, and most have one child or two.
  template <class Step>
  __attribute__((flatten)) V run_level(int32_t level, const Step step, V peak) const {
    const Span span = this->families(level);
    int32_t f = span.begin;
    const auto run = [&, tables = tree](auto width, int least) {
      for (; f < span.end && (tables.family_shape[f] & kSizeBits) >= least; ++f) {
        Base::visit(
            step,
            Family<width>{tables, f, tables.family_entry[f], tables.family_first[f], tables.family_shape[f]},
            peak);
      }
    };
    run(std::integral_constant<int, 0>{}, 3);
    run(std::integral_constant<int, 2>{}, 2);
    run(std::integral_constant<int, 1>{}, 1);
    return peak;
  }
};

}  // namespace hrnfast::HRN_ISA
