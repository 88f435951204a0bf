// Capsule routing without its votes. Both sums of a round, and all their gradients, are derivatives of
//
//   F = sum over j, b, e, k, i of  c[j,b,i] v[j,b,e] w[j,e,k,i] u[b,k,i]
//
// for couplings c, class capsules v, transforms w and primary capsules u: dF/dv is the weighted sum of the
// votes, and dF/dc their agreement with v. A vector holds consecutive i, which come in multiples of 16.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>

#include "parallel.h"

namespace hrnfast {
namespace {

constexpr int E = 16, K = 8;
constexpr int kChunk = 128;  // rows whose capsules a thread keeps packed

// Derivatives that are null are not wanted. du and dw come together.
struct Routing {
  const float *c, *v, *u, *w;
  float *dc, *dv, *du, *dw;
  int64_t classes, rows, inputs;
};

// Everything is inlined into a caller that is compiled for the vector width.
template <int kBytes>
struct Kernels : Routing {
  typedef float V __attribute__((vector_size(kBytes)));
  typedef float Unaligned __attribute__((vector_size(kBytes), aligned(4), may_alias));
  static constexpr int kLanes = kBytes / 4;
  static constexpr bool kRoomy = kBytes == 64;  // 32 registers, not 16

  [[gnu::always_inline]] static Unaligned& at(const float* address) { return *(Unaligned*)address; }

  // dF/dv of class j for kRows rows from b.
  template <int kRows>
  [[gnu::always_inline]] void total(int64_t j, int64_t b) const {
    for (int first = 0; first < E; first += 8) {
      V sums[kRows][8] = {};
      for (int k = 0; k < K; ++k) {
        const float *weights = w + ((j * E + first) * K + k) * inputs, *capsules = u + (b * K + k) * inputs;
        for (int64_t i = 0; i < inputs; i += kLanes) {
          V coupled[kRows];
          for (int r = 0; r < kRows; ++r)
            coupled[r] = at(c + (j * rows + b + r) * inputs + i) * at(capsules + r * K * inputs + i);
          for (int e = 0; e < 8; ++e) {
            const V weight = at(weights + e * K * inputs + i);
            for (int r = 0; r < kRows; ++r) sums[r][e] += coupled[r] * weight;
          }
        }
      }
      for (int r = 0; r < kRows; ++r)
        for (int e = 0; e < 8; ++e) {
          dv[(j * rows + b + r) * E + first + e] = sum_of_lanes(sums[r][e]);
        }
    }
  }

  [[gnu::always_inline]] static float sum_of_lanes(const V& vector) {
    typedef float Four __attribute__((vector_size(16)));
    Four parts[kLanes / 4], sum = {};
    memcpy(parts, &vector, kBytes);
    for (const Four& part : parts) sum += part;
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
  }

  // One vector of inputs, packed: in place, its rows are a power of two apart and evict each other.
  struct Tile {
    V u[kChunk][K], du[kChunk][K], c[kChunk], w[E][K];
  };

  // dF/dc and this class's part of dF/du for kRows rows of the tile from b, both from w^T v.
  template <int kRows>
  [[gnu::always_inline]] void spread(Tile& tile, int b, const float* capsules, int64_t first_dc) const {
    V sums[kRows][K] = {};
    for (int e = 0; e < E; ++e) {
      for (int k = 0; k < K; ++k)
        for (int r = 0; r < kRows; ++r) {
          sums[r][k] += capsules[(b + r) * E + e] * tile.w[e][k];
        }
    }
    for (int r = 0; r < kRows; ++r) {
      V agreement = {};
      for (int k = 0; k < K; ++k) {
        agreement += sums[r][k] * tile.u[b + r][k];
        if (du) tile.du[b + r][k] += sums[r][k] * tile.c[b + r];
      }
      if (dc) at(dc + first_dc + (b + r) * inputs) = agreement;
    }
  }

  // The tile's `count` rows' part of dF/dw, which is stored at `out` or, if `add`, added there.
  [[gnu::always_inline]] void outer(const Tile& tile, int count, const float* capsules, float* out,
                                    bool add) const {
    constexpr int kTall = kRoomy ? 4 : 2, kWide = 4;
    for (int e0 = 0; e0 < E; e0 += kTall) {
      for (int k0 = 0; k0 < K; k0 += kWide) {
        V sums[kTall][kWide] = {};
        for (int b = 0; b < count; ++b) {
          for (int e = 0; e < kTall; ++e) {
            const V scale = tile.c[b] * capsules[b * E + e0 + e];
            for (int k = 0; k < kWide; ++k) sums[e][k] += scale * tile.u[b][k0 + k];
          }
        }
        for (int e = 0; e < kTall; ++e)
          for (int k = 0; k < kWide; ++k) {
            Unaligned& to = at(out + ((e0 + e) * K + k0 + k) * inputs);
            to = add ? to + sums[e][k] : sums[e][k];
          }
      }
    }
  }

  [[gnu::always_inline]] void by_class(int64_t begin, int64_t end) const {
    constexpr int kRows = kRoomy ? 3 : 1;
    for (int64_t j = begin; j < end; ++j) {
      int64_t b = 0;
      for (; b + kRows <= rows; b += kRows) total<kRows>(j, b);
      for (; b < rows; ++b) total<1>(j, b);
    }
  }

  // Inputs from 16 * begin to 16 * end: whole cache lines, so that threads share none.
  [[gnu::always_inline]] void by_input(int64_t begin, int64_t end) const {
    constexpr int kRows = kRoomy ? 2 : 1;
    Tile tile;
    for (int64_t first = 0; first < rows; first += kChunk) {
      const int count = std::min<int64_t>(kChunk, rows - first);
      for (int64_t i = 16 * begin; i < 16 * end; i += kLanes) {
        for (int n = 0; n < count * K; ++n) {
          tile.u[n / K][n % K] = at(u + (first * K + n) * inputs + i);
          tile.du[n / K][n % K] = V{};
        }
        for (int64_t j = 0; j < classes; ++j) {
          const int64_t row = j * rows + first, weights = j * E * K * inputs + i;
          for (int n = 0; n < E * K; ++n) tile.w[n / K][n % K] = at(w + weights + n * inputs);
          for (int b = 0; du && b < count; ++b) tile.c[b] = at(c + (row + b) * inputs + i);
          int b = 0;
          for (; b + kRows <= count; b += kRows) spread<kRows>(tile, b, v + row * E, row * inputs + i);
          for (; b < count; ++b) spread<1>(tile, b, v + row * E, row * inputs + i);
          if (dw) outer(tile, count, v + row * E, dw + weights, first > 0);
        }
        for (int n = 0; du && n < count * K; ++n)
          at(du + (first * K + n) * inputs + i) = tile.du[n / K][n % K];
      }
    }
  }

  [[gnu::always_inline]] void run(bool by_classes, int64_t begin, int64_t end) const {
    by_classes ? by_class(begin, end) : by_input(begin, end);
  }
};

void run_16(const Routing& routing, bool by_classes, int64_t begin, int64_t end) {
  Kernels<16>{routing}.run(by_classes, begin, end);
}

#ifdef __x86_64__
[[gnu::target("avx2,fma")]] void run_32(const Routing& routing, bool by_classes, int64_t begin, int64_t end) {
  Kernels<32>{routing}.run(by_classes, begin, end);
}

[[gnu::target("avx512f,fma")]] void run_64(const Routing& routing, bool by_classes, int64_t begin,
                                           int64_t end) {
  Kernels<64>{routing}.run(by_classes, begin, end);
}
#endif

// The widest vectors that this processor has, up to `bytes`.
auto widest([[maybe_unused]] int bytes) {
#ifdef __x86_64__
  if (bytes >= 64 && __builtin_cpu_supports("avx512f")) return run_64;
  if (bytes >= 32 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_32;
#endif
  return run_16;
}

void routing_derivatives(uintptr_t c, uintptr_t v, uintptr_t u, uintptr_t w, uintptr_t dc, uintptr_t dv,
                         uintptr_t du, uintptr_t dw, int64_t classes, int64_t rows, int64_t inputs,
                         int bytes) {
  const auto floats = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
  const Routing routing{floats(c),  floats(v),  floats(u), floats(w), floats(dc), floats(dv),
                        floats(du), floats(dw), classes,   rows,      inputs};
  const auto run = widest(bytes);
  if (dv) parallel_for(classes, 1, [&](int64_t begin, int64_t end) { run(routing, true, begin, end); });
  if (dc || du)
    parallel_for(inputs / 16, 1, [&](int64_t begin, int64_t end) { run(routing, false, begin, end); });
}

}  // namespace

void bind_routing(pybind11::module_& m) {
  m.def("routing_derivatives", &routing_derivatives, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace hrnfast
