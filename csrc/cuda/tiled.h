// A tree cut into tiles, and the order in which a call visits them. Shared by the GPU and its host stand-in.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "../tree/layout.h"
#include "../tree/programs.h"

namespace hrnfast {

// One tile may fill an H100's shared memory with two arrays. Cut trees get smaller tiles, as several
// blocks on a multiprocessor then hide each other's barriers.
constexpr LayoutRules kGpuRules{8, 1, 32, 24000, 8000};

constexpr int kWarp = 32, kBatch = 8, kChunkSize = kWarp * kBatch;
constexpr int kWidthShift = 12;
constexpr uint16_t kNoSlot = 0;  // a root's, so never a node's

struct alignas(8) PackedFamily {
  uint16_t entry, first;
  uint16_t shape;  // with the largest size in its warp above kWidthShift
  uint16_t level;
};

template <class Element>
struct alignas(16) Batch {
  Element at[kBatch];
};

// How a warp moves a chunk of a row in or out: each thread takes every 32nd id, and gets all its slots
// in one load. A chunk is a window of consecutive ids where the tile holds enough of those, else a list.
template <template <class> class Array>
struct Chunks {
  Array<Span> of_tile;
  Array<int32_t> window;         // its first id, or ~(the number of its list)
  Array<Batch<uint16_t>> slots;  // [chunk, thread]
  Array<Batch<int32_t>> lists;   // [list, thread]
};

struct TiledTables : Tables {
  const PackedFamily* families;
  Chunks<Pointer> node_chunks, column_chunks;
};

class TiledLayout : public Layout {
 public:
  TiledLayout(const Forest& forest, const LayoutRules& rules);

  template <class Place>
  TiledTables tables(Place&& place) const {
    const auto placed = [&](const Chunks<Vector>& chunks) {
      return Chunks<Pointer>{place(chunks.of_tile), place(chunks.window), place(chunks.slots),
                             place(chunks.lists)};
    };
    return {Layout::tables(place), place(families_), placed(node_chunks_), placed(column_chunks_)};
  }

  // The scratch values that a block needs for any of these tiles: its arrays, and a label's path.
  int32_t room(Span tiles, const Call& call) const;

  bool scattered;  // the tiles share most of the 32-byte sectors of a row

 private:
  Chunks<Vector> chunks(Span Tile::* span, const Vector<int32_t>& ids, const Vector<int32_t>& slots) const;

  std::vector<PackedFamily> families_;
  Chunks<Vector> node_chunks_, column_chunks_;
};

struct Launch {
  Span tiles;
  Phase first, last;  // the phases whose once-only work falls to this launch
  bool rows_first;    // neighbouring blocks share a tile and its tables, else a row and its sectors
};

// Upward phases visit the stages in order, downward ones in reverse. A stage that ends one phase and
// starts the next does both in one launch, so a tree of one tile takes one launch.
std::vector<Launch> launches(const TiledLayout& layout, const Call& call);

// Hands out parts of one block of memory. With a null base it only measures.
struct Arena {
  uintptr_t base, used = 0;

  template <class Element>
  Element* take(int64_t count) {
    return reinterpret_cast<Element*>(
        base + std::exchange(used, used + (count * sizeof(Element) + 255) / 256 * 256));
  }
};

// What the tiles of each row tell each other.
template <class T>
struct Exchange {
  T* ports;            // [row, channel, port]
  T* root;             // [row]
  double* parts;       // [row, tile]
  Candidate<T>* best;  // [row, tile, kept]
  int32_t kept;

  // Also finds room for a loss's rows and total weight.
  Exchange(Arena& arena, const TiledLayout& layout, Call& call) {
    const int64_t tiles = layout.tiles.size(), rows = tiles > 1 ? call.rows : 0;
    kept = std::min(call.k, layout.room({0, int32_t(tiles)}, call));
    ports = arena.take<T>(rows * kChannels * layout.tiles.back().first_port);
    root = arena.take<T>(rows);
    parts = arena.take<double>(rows * tiles);
    best = arena.take<Candidate<T>>(rows * tiles * kept);
    if (call.op != Op::kLoss) return;
    call.total_weight = arena.take<double>(1);
    if (!call.row_loss) call.row_loss = arena.take<T>(call.rows);
  }
};

}  // namespace hrnfast
