// The arithmetic that the steps need, for one GPU thread. cpu/simd.h has the same for vectors.
#pragma once

#include "../tree/numbers.h"

namespace hrnfast {

template <class T>
struct ScalarMath {
  static HRN_INLINE T all(T value) { return value; }
  static HRN_INLINE bool any(bool mask) { return mask; }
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

}  // namespace hrnfast
