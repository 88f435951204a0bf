// A family as one GPU thread holds it: see the interface in tree/steps.h.
#pragma once

#include "tiled.h"

namespace hrnfast {

// The compiler drops the loads of whatever a step does not use.
struct Record {
  PackedFamily packed;
  int32_t enter, leave;

  HRN_INLINE int size() const { return packed.shape & kSizeBits; }
};

template <class T, int kWidth>
struct ThreadFamily : Record {
  using Array = T*;
  static constexpr int width = kWidth;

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

}  // namespace hrnfast
