// Limits, candidates and the 16-bit formats, for host and device alike.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>

#include "tables.h"

namespace hrnfast {

template <class T>
constexpr T kInf = T(INFINITY);
template <class T>
constexpr T kLowest = sizeof(T) == 4 ? T(-FLT_MAX) : T(-DBL_MAX);
// kLowest marks "present, with no weight". Whatever lies below this counts as removed.
template <class T>
constexpr T kRemoved = kLowest<T> / 2;

template <class To, class From>
HRN_INLINE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A node and what it is ranked by. The lowest id wins a tie.
template <class T>
struct Candidate {
  T key;
  int32_t node;

  static HRN_INLINE Candidate none() { return {-kInf<T>, INT32_MAX}; }
  HRN_INLINE bool found() const { return node != INT32_MAX; }
  HRN_INLINE bool beats(const Candidate& other) const {
    return key > other.key || (key == other.key && node < other.node);
  }
};

// The 16-bit formats, rounding to nearest even. Branch-free, so that loops over them vectorise.
struct Bfloat16 {
  uint16_t bits;

  Bfloat16() = default;
  HRN_INLINE Bfloat16(float value) {
    const uint32_t u = bits_as<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;
  }
  HRN_INLINE operator float() const { return bits_as<float>(uint32_t(bits) << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  HRN_INLINE Float16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t u = bits_as<uint32_t>(value), size = u & 0x7fffffff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t tiny = bits_as<uint32_t>(bits_as<float>(size) + 0.5f) - (126u << 23);  // the sum rounds
    const uint32_t huge = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = (u >> 16 & 0x8000) | (size >= 143u << 23 ? huge : size < 113u << 23 ? tiny : normal);
#endif
  }
  HRN_INLINE operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t size = uint32_t(bits & 0x7fff) << 13;
    const uint32_t tiny = bits_as<uint32_t>(bits_as<float>(size + (113u << 23)) - 0x1p-14f);
    const uint32_t normal = size + (size >= 31u << 23 ? 224u << 23 : 112u << 23);
    return bits_as<float>(uint32_t(bits & 0x8000) << 16 | (size < 1u << 23 ? tiny : normal));
#endif
  }
};

}  // namespace hrnfast
