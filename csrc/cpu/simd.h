// Vectors of HRN_VECTOR_BYTES bytes, with the arithmetic that the steps need.
// Everything lives in namespace HRN_ISA, or the linker could give an AVX-512 body to a portable caller.
#pragma once

#include <utility>

#include "../tree/numbers.h"

#if HRN_VECTOR_BYTES > 16
#include <immintrin.h>
#endif

namespace hrnfast::HRN_ISA {

template <class T>
struct Simd {
  static constexpr int kLanes = HRN_VECTOR_BYTES / sizeof(T);
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissa = kSingle ? 23 : 52;
  using Integer = std::conditional_t<kSingle, int32_t, int64_t>;
  typedef T V __attribute__((vector_size(HRN_VECTOR_BYTES)));
  typedef Integer I __attribute__((vector_size(HRN_VECTOR_BYTES)));
  typedef std::make_unsigned_t<Integer> Bits __attribute__((vector_size(HRN_VECTOR_BYTES)));
  typedef int32_t Indices __attribute__((vector_size(4 * kLanes)));

  static HRN_INLINE V all(T value) { return value - V{}; }
  static HRN_INLINE V load(const T* from) { return read<V>(from); }
  static HRN_INLINE I load(const int32_t* from) { return __builtin_convertvector(read<Indices>(from), I); }
  static HRN_INLINE void store(T* to, V value) { memcpy(to, &value, sizeof value); }
  static HRN_INLINE V abs(V x) { return V(Bits(x) << 1 >> 1); }

  // b if either is NaN.
  static HRN_INLINE V larger(V a, V b) {
#if HRN_VECTOR_BYTES == 64
    if constexpr (kSingle) return _mm512_max_ps(a, b);
#elif HRN_VECTOR_BYTES == 32
    if constexpr (kSingle) return _mm256_max_ps(a, b);
#endif
    return a > b ? a : b;
  }

  static HRN_INLINE V smaller(V a, V b) {
#if HRN_VECTOR_BYTES == 64
    if constexpr (kSingle) return _mm512_min_ps(a, b);
#elif HRN_VECTOR_BYTES == 32
    if constexpr (kSingle) return _mm256_min_ps(a, b);
#endif
    return a < b ? a : b;
  }

  static HRN_INLINE T largest_lane(V x) {
    T peak = -kInf<T>;
    for (int lane = 0; lane < kLanes; ++lane) peak = x[lane] > peak ? x[lane] : peak;
    return peak;
  }

  static HRN_INLINE bool any(I mask) {
#if HRN_VECTOR_BYTES == 64
    return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif HRN_VECTOR_BYTES == 32
    return !_mm256_testz_si256(__m256i(mask), __m256i(mask));
#else
    Integer set = 0;
    for (int lane = 0; lane < kLanes; ++lane) set |= mask[lane];
    return set;
#endif
  }

  // For x <= 80. 2^r on [0, 1] has positive coefficients and exact ends, so that exp never decreases.
  static HRN_INLINE V exp(V x) {
    const V power = x * T(1.4426950408889634);
#if HRN_VECTOR_BYTES == 64
    if constexpr (kSingle) return _mm512_scalef_ps(exp2_unit(_mm512_reduce_ps(power, 0x09)), power);
#endif
    const V bounded = larger(all(-kBias), power), whole = floor(bounded);
    return exp2_unit(bounded - whole) * V(Bits(whole + kRounder) << kMantissa);
  }
  static HRN_INLINE T exp_one(T x) { return exp(all(x))[0]; }

  // For x >= 1: with x = 2^k m and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
  static HRN_INLINE V log(V x) {
    const I k = I(Bits(x) - Bits(all(T(0.7071067811865476)))) >> kMantissa;
    const V m = V(Bits(x) - (Bits(k) << kMantissa)), s = (m - 1) / (m + 1), square = s * s;
    constexpr int kTerms = kSingle ? 4 : 11;
    V series = all(T(2) / (2 * kTerms + 1));
#pragma GCC unroll 16
    for (int n = kTerms - 1; n >= 0; --n) series = series * square + T(2) / (2 * n + 1);
    return series * s +
           (__builtin_convertvector(k, V) * T(0.6931471805599453) + (x - x));  // x - x keeps a NaN
  }

  // On Zen 5 the gather instructions are slower than single loads.
  static HRN_INLINE V gather(const T* from, const int32_t* at) {
#if HRN_VECTOR_BYTES == 64
    if constexpr (kSingle) {  // a masked broadcast needs no shuffle
      V even{}, odd{};
#pragma GCC unroll 8
      for (int lane = 0; lane < kLanes; lane += 2) {
        const auto two = read<uint64_t>(at + lane);
        const __mmask16 both = 3 << lane;
        asm("vbroadcastss %1, %0%{%2%}" : "+v"(even) : "m"(from[uint32_t(two)]), "Yk"(both));
        asm("vbroadcastss %1, %0%{%2%}" : "+v"(odd) : "m"(from[two >> 32]), "Yk"(both));
      }
      return _mm512_mask_blend_ps(0xaaaa, even, odd);
    }
#endif
    return gather(from, at, Lanes{});
  }

  static HRN_INLINE void scatter(T* to, const int32_t* at, V value) {
    T lanes[kLanes];
    store(lanes, value);
    asm("" : "+m"(lanes));  // a trip through memory is cheaper than extracting each lane
#pragma GCC unroll 8
    for (int lane = 0; lane < kLanes; lane += 2) {
      const auto two = read<uint64_t>(at + lane);
      if constexpr (kSingle) {  // integer registers have more load ports, and take two lanes at once
        auto bits = read<uint64_t>(lanes + lane);
        asm("" : "+r"(bits));
        to[uint32_t(two)] = bits_as<T>(uint32_t(bits)), to[two >> 32] = bits_as<T>(uint32_t(bits >> 32));
      } else {
        to[at[lane]] = lanes[lane], to[at[lane + 1]] = lanes[lane + 1];
      }
    }
  }

  template <int kBlock = kLanes / 2>
  static HRN_INLINE void transpose(V (&square)[kLanes]) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i & kBlock) continue;
      const V a = square[i], b = square[i + kBlock];
      square[i] = blocks<kBlock, 0>(a, b, Lanes{});
      square[i + kBlock] = blocks<kBlock, kBlock>(a, b, Lanes{});
    }
    if constexpr (kBlock > 1) transpose<kBlock / 2>(square);
  }

 private:
  static constexpr T kBias = kSingle ? 127 : 1023;
  // Adding this leaves a whole number, plus the bias, in the low bits.
  static constexpr T kRounder = T(Integer(3) << (kMantissa - 1)) + kBias;

  static HRN_INLINE V floor(V x) {
#if HRN_VECTOR_BYTES == 32
    if constexpr (kSingle) return _mm256_floor_ps(x);
#endif
    const V nearest = (x + kRounder) - kRounder;
    return nearest > x ? nearest - 1 : nearest;
  }

  using Lanes = std::make_integer_sequence<int, kLanes>;

  template <class Vector>
  static HRN_INLINE Vector read(const void* from) {
    Vector value;
    memcpy(&value, from, sizeof value);
    return value;
  }

  template <int... lane>
  static HRN_INLINE V gather(const T* from, const int32_t* at, std::integer_sequence<int, lane...>) {
    return V{from[at[lane]]...};
  }

  // Alternate blocks of a and b: the even ones, or from kOffset on the odd ones.
  template <int kBlock, int kOffset, int... lane>
  static HRN_INLINE V blocks(V a, V b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (lane & kBlock ? kLanes + lane - kBlock : lane) + kOffset...);
#else
    return __builtin_shuffle(a, b, I{(lane & kBlock ? kLanes + lane - kBlock : lane) + kOffset...});
#endif
  }

  static constexpr double taylor(int n) { return n ? taylor(n - 1) * 0.6931471805599453 / n : 1; }

  template <int n = 0>
  static HRN_INLINE V exp2_unit(V r) {
    constexpr float kFit[] = {1, 0.693151712f, 0.240159273f, 0.0558186769f, 0.00899099465f, 0.00187931862f};
    constexpr T kTerm = kSingle ? kFit[n % 6] : taylor(n);  // the fit is within 1e-7
    if constexpr (n == (kSingle ? 5 : 17)) {
      return all(kTerm);
    } else {
      return exp2_unit<n + 1>(r) * r + kTerm;
    }
  }
};

}  // namespace hrnfast::HRN_ISA
