#include "tiled.h"

namespace hrnfast {

TiledLayout::TiledLayout(const Forest& forest, const LayoutRules& rules)
    : Layout(forest, rules),
      node_chunks_(chunks(&Tile::nodes, node_list, node_slot)),
      column_chunks_(chunks(&Tile::columns, column_list, column_slot)) {
  for (const Tile& tile : tiles) {
    for (int32_t level = tile.levels.begin; level < tile.levels.end; ++level) {
      for (int32_t f = level_start[level]; f < level_start[level + 1]; ++f) {
        const int32_t width = family_shape[f - f % kWarp] & kSizeBits;
        families_.push_back({uint16_t(family_entry[f]), uint16_t(family_first[f]),
                             uint16_t(family_shape[f] | width << kWidthShift),
                             uint16_t(level - tile.levels.begin)});
      }
    }
  }
  size_t jumps = 0;
  for (size_t i = 1; i < node_list.size(); ++i) jumps += node_list[i] / 8 != node_list[i - 1] / 8;
  scattered = jumps > node_list.size() / 3;
}

Chunks<Vector> TiledLayout::chunks(Span Tile::* span, const Vector<int32_t>& ids,
                                   const Vector<int32_t>& slots) const {
  Batch<uint16_t> empty;
  std::fill_n(empty.at, kBatch, kNoSlot);
  Chunks<Vector> result;
  for (const Tile& tile : tiles) {
    const int32_t first_chunk = result.window.size();
    for (int32_t i = (tile.*span).begin, end = (tile.*span).end; i < end;) {
      const int32_t window = std::min<int32_t>(ids[i], int32_t(ids.size()) - kChunkSize);  // within the row
      const int32_t inside = std::lower_bound(&ids[i], ids.data() + end, window + kChunkSize) - &ids[i];
      const bool dense = window >= 0 && inside >= std::min(kChunkSize / 2, end - i);
      result.window.push_back(dense ? window : ~int32_t(result.lists.size() / kWarp));
      result.slots.resize(result.slots.size() + kWarp, empty);
      if (!dense) result.lists.resize(result.lists.size() + kWarp);
      for (int32_t n = 0, count = dense ? inside : std::min(kChunkSize, end - i); n < count; ++n, ++i) {
        const int32_t place = dense ? ids[i] - window : n;
        result.slots.end()[place % kWarp - kWarp].at[place / kWarp] = slots[i];
        if (!dense) result.lists.end()[place % kWarp - kWarp].at[place / kWarp] = ids[i];
      }
    }
    result.of_tile.push_back({first_chunk, int32_t(result.window.size())});
  }
  return result;
}

int32_t TiledLayout::room(Span span, const Call& call) const {
  int32_t most = 0;
  for (int32_t i = span.begin; i < span.end; ++i) {
    const Tile& tile = tiles[i];
    most =
        std::max(most, tile.slots + (call.paired() ? tile.slots : tile.levels.end - tile.levels.begin + 1));
  }
  return most;
}

std::vector<Launch> launches(const TiledLayout& layout, const Call& call) {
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

}  // namespace hrnfast
