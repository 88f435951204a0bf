// Products of a few vectors with a weight's rows, read in place. A BLAS would first repack the weight,
// which takes longer than the product itself.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "parallel.h"

namespace hrnfast {

constexpr int kDots = 4;                     // weight rows at a time
constexpr int64_t kSerialWeights = 1 << 16;  // fewer are not worth waking the pool for

// out[r] = x . rows[r] for kDots rows. It is inlined into a caller that is compiled for the vector width.
template <int kBytes, class T>
[[gnu::always_inline]] inline void dots_by(const T* x, const T* const* rows, int64_t width, T* out) {
  typedef T Vector __attribute__((vector_size(kBytes), aligned(sizeof(T)), may_alias));
  typedef T Part __attribute__((vector_size(16)));
  constexpr int kLanes = kBytes / sizeof(T);
  const int64_t whole = width / kLanes * kLanes;
  Vector sums[kDots];
#pragma GCC unroll 4
  for (Vector& sum : sums) sum = Vector{};
  for (int64_t i = 0; i < whole; i += kLanes)
    for (int r = 0; r < kDots; ++r) sums[r] += *(const Vector*)(x + i) * *(const Vector*)(rows[r] + i);
#pragma GCC unroll 4
  for (int r = 0; r < kDots; ++r) {
    Part parts[kBytes / 16];
    const Vector sum = sums[r];
    memcpy(parts, &sum, kBytes);
    for (int j = 1; j < kBytes / 16; ++j) parts[0] += parts[j];
    for (size_t j = 1; j < 16 / sizeof(T); ++j) parts[0][0] += parts[0][j];
    out[r] = parts[0][0];
  }
  for (int64_t i = whole; i < width; ++i)
    for (int r = 0; r < kDots; ++r) out[r] += x[i] * rows[r][i];
}

#ifdef __x86_64__
template <class T>
[[gnu::target("avx2,fma")]] void dots_32(const T* x, const T* const* rows, int64_t width, T* out) {
  dots_by<32>(x, rows, width, out);
}

template <class T>
[[gnu::target("avx512f,fma")]] void dots_64(const T* x, const T* const* rows, int64_t width, T* out) {
  dots_by<64>(x, rows, width, out);
}
#endif

template <class T>
void dots(const T* x, const T* const* rows, int64_t width, T* out) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return dots_64(x, rows, width, out);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return dots_32(x, rows, width, out);
#endif
  dots_by<16>(x, rows, width, out);
}

// out[b, i] = x[b] . weight[row(i)] + bias[row(i)], for x [batch, width] and i < count. bias may be null.
template <class T, class Row>
void score_rows(const T* x, int64_t batch, const T* weight, const T* bias, int64_t width, int64_t count,
                const Row& row, T* out) {
  const int64_t groups = (count + kDots - 1) / kDots, ahead = kDots + 1024 / width;
  parallel_for(groups, 1 + kSerialWeights / (kDots * width * batch), [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kDots; first < end * kDots; first += kDots) {
      const T* rows[kDots];
      for (int r = 0; r < kDots; ++r) {
        rows[r] = weight + row(std::min(first + r, count - 1)) * width;
        // The rows may lie anywhere, and the hardware cannot guess where.
        const T* next = weight + row(std::min(first + r + ahead, count - 1)) * width;
        for (int64_t j = 0; j < width; j += 64 / sizeof(T)) __builtin_prefetch(next + j);
      }
      for (int64_t b = 0; b < batch; ++b) {
        T sums[kDots];
        dots(x + b * width, rows, width, sums);
        for (int64_t i = first; i < std::min(first + kDots, count); ++i)
          out[b * count + i] = sums[i - first] + (bias ? bias[row(i)] : 0);
      }
    }
  });
}

}  // namespace hrnfast
