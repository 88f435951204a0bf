// Moves a tile's part of one row between the caller's memory and the slots, in the chunks of tiled.h.
#pragma once

#include <type_traits>

#include "tiled.h"

namespace hrnfast {

// Reads a small struct in one load, not field by field.
template <class Small>
HRN_INLINE Small whole(const Small& value) {
#ifdef __CUDA_ARCH__
  using Words = std::conditional_t<sizeof(Small) == 8, uint2, uint4>;
  return bits_as<Small>(__ldg(reinterpret_cast<const Words*>(&value)));
#else
  return value;
#endif
}

template <class T, class Team>
class RowMover {
 public:
  HRN_INLINE RowMover(Team& team, const TiledTables& tree) : team(team), tree(tree) {}

  // `Stored` is the source's element type, where the caller knows it.
  template <class Stored = void, class Combine>
  HRN_INLINE void load(T* array, const Matrix& source, bool by_column, Combine combine) {
    with_row<Stored>(source, [&](const auto* from) {
      prefetch(from, by_column);
      each_batch(from, column_step(source), by_column, [&](const auto address, const Batch<uint16_t>& slots) {
        std::decay_t<decltype(*from)> in[kBatch];
        T old[kBatch];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) in[u] = *address(u);
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) old[u] = slots.at[u] == kNoSlot ? 0 : array[slots.at[u]];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
          const T value = combine(old[u], T(in[u]));
          if (slots.at[u] != kNoSlot) array[slots.at[u]] = value;
        }
      });
    });
  }

  template <class Change>
  HRN_INLINE void store(T* array, const Matrix& sink, bool by_column, Change change) {
    with_row<void>(sink, [&](auto* to) {
      each_batch(to, 1, by_column, [&](const auto address, const Batch<uint16_t>& slots) {
        T out[kBatch];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) out[u] = slots.at[u] == kNoSlot ? 0 : array[slots.at[u]];
        HRN_UNROLL for (int u = 0; u < kBatch; ++u) {
          if (slots.at[u] != kNoSlot) *address(u) = change(out[u]);
        }
      });
    });
  }

 protected:
  Team& team;
  const TiledTables& tree;
  int64_t row;
  int32_t index;  // of the tile

 private:
  // A GPU's rows arrive in one piece. The host's team gets CPU tensors as they are.
  static HRN_INLINE int64_t column_step([[maybe_unused]] const Matrix& matrix) {
#ifdef __CUDA_ARCH__
    return 1;
#else
    return matrix.step;
#endif
  }

  HRN_INLINE const Chunks<Pointer>& chunks(bool by_column) const {
    return by_column ? tree.column_chunks : tree.node_chunks;
  }

  // Asks for the whole tile at once, which is more than registers could keep in flight.
  template <class Stored>
  HRN_INLINE void prefetch([[maybe_unused]] const Stored* from, [[maybe_unused]] bool by_column) const {
#ifdef __CUDA_ARCH__
    constexpr int kLine = 128 / sizeof(Stored), kLines = kChunkSize / kLine;
    const Span span = chunks(by_column).of_tile[index];
    HRN_ROLLED for (uint32_t i = span.begin * kLines + team.rank(); i < span.end * kLines; i += team.size()) {
      const int32_t window = chunks(by_column).window[i / kLines];
      if (window >= 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + window + i % kLines * kLine));
    }
#endif
  }

  template <class Stored, class Body>
  HRN_INLINE void each_batch(Stored* row, int64_t step, bool by_column, Body body) {
#ifdef __CUDA_ARCH__
    asm("" : "+l"(row));  // or the compiler works out the row's address again for every element
    __builtin_assume(__isGlobal(row));
#endif
    const Chunks<Pointer> table = chunks(by_column);
    const Span span = table.of_tile[index];
    HRN_ROLLED for (uint32_t i = span.begin * kWarp + team.rank(); i < uint32_t(span.end * kWarp);
                    i += team.size()) {
      const Batch<uint16_t> slots = whole(table.slots[i]);
      if (const int32_t window = table.window[i / kWarp]; window >= 0) {
        Stored* const first = row + (window + i % kWarp) * step;
        body([=](int u) { return first + u * (kWarp * step); }, slots);
      } else {
        const Batch<int32_t> ids = table.lists[~window * kWarp + i % kWarp];
        body([&](int u) { return row + ids.at[u] * step; }, slots);
      }
    }
    team.sync();
  }

  template <class Stored, class Body>
  HRN_INLINE void with_row(const Matrix& matrix, Body body) const {
    if constexpr (!std::is_void_v<Stored>) {
      body(matrix.row<Stored>(row));
    } else if (matrix.dtype == Dtype::kFloat32) {
      body(matrix.row<float>(row));
    } else if constexpr (sizeof(T) == 8) {
      body(matrix.row<double>(row));
    } else if (matrix.dtype == Dtype::kFloat16) {
      body(matrix.row<Float16>(row));
    } else {
      body(matrix.row<Bfloat16>(row));
    }
  }
};

}  // namespace hrnfast
