// The caller's rows as vectors of the arithmetic's type, whatever their dtype and strides.
#pragma once

#include "../tree/call.h"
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

  // A row times the one row of `by`, in blocks that bound the rounding.
  static double dot(const Matrix& from, int64_t row, const Matrix& by, int32_t width) {
    constexpr int kLanes = Simd<T>::kLanes;
    alignas(64) T buffers[2][kChunk];
    double sums[kLanes] = {};
    in_chunks<kLanes>(0, width, [&](int32_t begin, int count) {
      const T *x = read(from, row, begin, count, buffers[0]), *y = read(by, 0, begin, count, buffers[1]);
      typename Simd<T>::V part{};
      for (int i = 0; i < count; i += kLanes) part += Simd<T>::load(x + i) * Simd<T>::load(y + i);
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += part[lane];
    });
    double sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    return sum;
  }

 private:
  // A step that the compiler knows becomes whole loads and shuffles.
  template <int kStep>
  using Step = std::integral_constant<int64_t, kStep>;

  template <class From, class To, class Stride = Step<1>>
  static HRN_INLINE void copy(const From* __restrict from, To* __restrict to, int count, Stride step = {}) {
    int i = 0;
#if HRN_VECTOR_BYTES > 16
    if constexpr (sizeof(T) == 4 && std::is_same_v<Stride, Step<1>>) {  // x86 converts float16 by itself
      for (; std::is_same_v<From, Float16> && i + 8 <= count; i += 8)
        _mm256_storeu_ps((float*)(to + i), _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(from + i))));
      for (; std::is_same_v<To, Float16> && i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i*)(to + i), _mm256_cvtps_ph(_mm256_loadu_ps((const float*)(from + i)), 0));
    }
#endif
    for (; i < count; ++i) to[i] = To(T(from[i * step]));
  }

  static __attribute__((noinline)) void convert_in(const Matrix& from, int64_t row, int32_t begin, int count,
                                                   T* buffer) {
    Simd<T>::store(buffer, Simd<T>::all(0));
    const auto take = [&](const auto* first) {
      const auto every = [&](auto step) { copy(first + begin * from.step, buffer, count, step); };
      if (from.step == 1) return every(Step<1>{});
      // Rows take turns, too briefly for the processor to fetch a row's next chunk by itself.
      for (int i = 0; from.step <= 8 && i < kChunk * from.step; i += 64 / sizeof(*first))
        __builtin_prefetch(first + (begin + kChunk) * from.step + i, 0, 2);
      if (from.step == 2) return every(Step<2>{});
      if (from.step == 3) return every(Step<3>{});
      from.step == 4 ? every(Step<4>{}) : every(from.step);
    };
    if (from.dtype == Dtype::kFloat32) take(from.row<float>(row));
    if (from.dtype == Dtype::kFloat64) take(from.row<double>(row));
    if (from.dtype == Dtype::kFloat16) take(from.row<Float16>(row));
    if (from.dtype == Dtype::kBfloat16) take(from.row<Bfloat16>(row));
    if (from.dtype == Dtype::kBool) take(from.row<uint8_t>(row));
  }
};

}  // namespace hrnfast::HRN_ISA
