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
constexpr LayoutRules kGpuRules{8, 1, 24000, 8000};

// Narrow copies of the tables that every row reads in full.
struct alignas(8) PackedFamily {
  uint16_t entry, first, shape;
  uint16_t width;  // the largest size among the families of its warp
};

struct TiledTables : Tables {
  const PackedFamily* families;
  const uint16_t *node_slot16, *column_slot16;
};

class TiledLayout : public Layout {
 public:
  TiledLayout(const Forest& forest, const LayoutRules& rules)
      : Layout(forest, rules),
        node_slot16_(node_slot.begin(), node_slot.end()),
        column_slot16_(column_slot.begin(), column_slot.end()) {
    for (size_t level = 0; level + 1 < level_start.size(); ++level) {
      for (int32_t begin = level_start[level], f = begin; f < level_start[level + 1]; ++f) {
        const uint16_t width = family_shape[f - (f - begin) % 32] & kSizeBits;
        families_.push_back(
            {uint16_t(family_entry[f]), uint16_t(family_first[f]), uint16_t(family_shape[f]), width});
      }
    }
    size_t jumps = 0;
    for (size_t i = 1; i < node_list.size(); ++i) jumps += node_list[i] / 8 != node_list[i - 1] / 8;
    scattered = jumps > node_list.size() / 3;
  }

  template <class Place>
  TiledTables tables(Place&& place) const {
    return {Layout::tables(place), place(families_), place(node_slot16_), place(column_slot16_)};
  }

  int32_t most_slots(Span stage) const {
    const auto smaller = [](const Tile& a, const Tile& b) { return a.slots < b.slots; };
    return std::max_element(&tiles[stage.begin], tiles.data() + stage.end, smaller)->slots;
  }

  bool scattered;  // the tiles share most of the 32-byte sectors of a row

 private:
  std::vector<PackedFamily> families_;
  std::vector<uint16_t> node_slot16_, column_slot16_;
};

struct Launch {
  Span tiles;
  Phase first, last;  // the phases whose once-only work falls to this launch
  bool rows_first;    // neighbouring blocks share a tile and its tables, else a row and its sectors
};

// Upward phases visit the stages in order, downward ones in reverse. A stage that ends one phase and
// starts the next does both in one launch, so a tree of one tile takes one launch.
inline std::vector<Launch> launches(const TiledLayout& layout, const Call& call) {
  std::vector<Launch> result;
  const int stages = layout.stages.size();
  for (Phase phase : {kFirstUp, kFirstDown, kSecondUp, kThirdUp, kLastDown}) {
    for (int i = 0; i < stages && has_phase(call, phase); ++i) {
      const Span tiles = layout.stages[phase == kFirstDown || phase == kLastDown ? stages - 1 - i : i];
      if (result.empty() || result.back().tiles.begin != tiles.begin) {
        result.push_back({tiles, phase, phase, !layout.scattered});
      }
      result.back().last = phase;
    }
  }
  return result;
}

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
    kept = std::min(call.k, layout.most_slots({0, int32_t(tiles)}));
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
