// The best k of a stream of candidates.
#pragma once

#include <algorithm>

#include "../tree/numbers.h"

namespace hrnfast::HRN_ISA {

// Reorders the keys.
template <class T>
T kth_largest(T* keys, int32_t count, int32_t k) {
  if (count < k) return -kInf<T>;
  const auto larger = [](T a, T b) { return a > b; };
  if (k == 1) return *std::min_element(keys, keys + count, larger);
  std::nth_element(keys, keys + k - 1, keys + count, larger);
  return keys[k - 1];
}

// Holds up to 2k candidates, and then drops the worse half.
template <class T>
class Shortlist {
 public:
  Shortlist(Candidate<T>* room, int32_t k, T floor) : list_(room), k_(k), bar_{floor, INT32_MAX} {}

  T bar() const { return bar_.key; }

  void offer(Candidate<T> candidate) {
    if (!candidate.beats(bar_)) return;
    list_[size_++] = candidate;
    if (size_ < 2 * k_) return;
    std::nth_element(list_, list_ + k_ - 1, list_ + size_, Better{});
    size_ = k_, bar_ = list_[k_ - 1];
  }

  void sort() { std::sort(list_, list_ + size_, Better{}); }
  Candidate<T> operator[](int32_t i) const { return i < size_ ? list_[i] : Candidate<T>::none(); }

 private:
  struct Better {
    bool operator()(const Candidate<T>& a, const Candidate<T>& b) const { return a.beats(b); }
  };

  Candidate<T>* list_;
  int32_t k_, size_ = 0;
  Candidate<T> bar_;  // what a newcomer must beat
};

}  // namespace hrnfast::HRN_ISA
