#include "layout.h"

#include "items.h"

namespace hrnfast {
namespace {

template <class Container>
int32_t count(const Container& container) {
  return int32_t(container.size());
}

class Builder {
 public:
  Builder(Layout& layout, const Forest& forest, const LayoutRules& rules)
      : out_(layout), forest_(forest), rules_(rules), tree_(forest, rules) {
    slot_.resize(tree_.items.size());
    tile_of_.resize(tree_.items.size());
    weight_.resize(tree_.items.size());
    for (const auto& stage : tree_.stages) {
      out_.stages.push_back({count(out_.tiles), count(out_.tiles) + count(stage)});
      for (const auto& roots : stage) add_tile(roots);
    }
    std::vector<int32_t> nodes(forest.parent.size());
    std::iota(nodes.begin(), nodes.end(), 0);
    for (int32_t v : nodes) out_.home.push_back(global(v));
    list_by_tile(nodes, &Tile::nodes, out_.node_list, out_.node_slot);
    list_by_tile(tree_.column_item, &Tile::columns, out_.column_list, out_.column_slot);
  }

 private:
  int32_t global(int32_t item) const { return out_.tiles[tile_of_[item]].first_slot + slot_[item]; }
  int32_t kid(int32_t item, int32_t j) const { return tree_.kids[tree_.items[item].first + j]; }

  void add_tile(const std::vector<int32_t>& roots) {
    const int32_t ports = out_.tiles.empty() ? 0 : out_.tiles.back().first_port + out_.tiles.back().roots;
    Tile& tile = out_.tiles.emplace_back();
    tile = {count(out_.slot_node), 0, ports, count(roots)};
    tile.depth_first = {INT32_MAX, -1};
    for (int32_t root : roots) {
      slot_[root] = tile.slots++;
      tile.depth_first = {std::min(tile.depth_first.begin, tree_.items[root].depth_first.begin),
                          std::max(tile.depth_first.end, tree_.items[root].depth_first.end)};
    }
    const auto order = tree_.preorder(roots);
    for (int32_t item : order) tile_of_[item] = count(out_.tiles) - 1;
    add_families(tile, levels_of(order));
    describe_slots(tile, order);
  }

  // The families by section and by height within the tile, the largest first, so that neighbours do equal
  // work.
  std::vector<std::vector<int32_t>> levels_of(const std::vector<int32_t>& order) {
    for (auto i = order.rbegin(); i != order.rend(); ++i) {
      Item& item = tree_.items[*i];
      item.height = 0, weight_[*i] = 1;
      for (int32_t j = 0; j < item.size; ++j) {
        item.height = std::max(item.height, tree_.items[kid(*i, j)].height + 1);
        weight_[*i] += weight_[kid(*i, j)];
      }
    }
    // A light subtree goes whole into the section in which it starts. What is heavier forms the crown.
    const int32_t crown = count(order) <= rules_.section ? 0 : count(order) / rules_.section + 1;
    std::vector<std::vector<std::vector<int32_t>>> sections(crown + 1);
    for (int32_t at = 0, piece = 0; at < count(order); ++at) {
      const int32_t item = order[at], height = tree_.items[item].height;
      const bool heavy = !crown || weight_[item] > rules_.section / 4;
      if (at >= piece + weight_[order[piece]] || weight_[order[piece]] > rules_.section / 4) piece = at;
      auto& section = sections[heavy ? crown : piece / rules_.section];
      if (height > count(section)) section.resize(height);
      if (height) section[height - 1].push_back(item);
    }
    std::vector<std::vector<int32_t>> levels;
    out_.section_start.clear();
    for (auto& section : sections) {
      out_.section_start.push_back(count(levels));
      for (auto& level : section) {
        if (!level.empty()) levels.push_back(std::move(level));
      }
    }
    for (auto& level : levels) {
      std::stable_sort(level.begin(), level.end(),
                       [&](int32_t a, int32_t b) { return tree_.items[a].size > tree_.items[b].size; });
    }
    return levels;
  }

  void add_families(Tile& tile, const std::vector<std::vector<int32_t>>& levels) {
    const int32_t lanes = rules_.interleave, first_family = count(out_.family_entry);
    const int32_t dump = tile.slots;  // the entry of the empty families that fill a level's last vector
    tile.slots = (dump / lanes + 1) * lanes;
    tile.levels = {count(out_.level_start), count(out_.level_start) + count(levels)};
    std::vector<int32_t> entries;
    for (const auto& level : levels) {
      out_.level_start.push_back(count(out_.family_first));
      for (int32_t group = 0; group < count(level) || group % rules_.level; group += lanes) {
        for (int32_t lane = 0; lane < lanes; ++lane) {
          const int32_t item = entries.emplace_back(group + lane < count(level) ? level[group + lane] : -1);
          add_family(item, tile.slots + lane);
        }
        const int32_t widest = group < count(level) ? tree_.items[level[group]].size : 0;
        tile.slots += lanes * tree_.pitch(widest);
      }
    }
    out_.level_start.push_back(count(out_.family_first));
    out_.family_entry.resize(out_.family_first.size(), dump);
    for (int32_t f = 0; f < count(entries); ++f) {
      if (entries[f] >= 0) out_.family_entry[first_family + f] = slot_[entries[f]];
    }
  }

  void add_family(int32_t entry, int32_t first) {
    const Item item = entry < 0 ? Item{Role::kRelay} : tree_.items[entry];
    const bool real = item.role != Role::kRelay;
    const bool own = item.role == Role::kRoot || (real && !out_.class_count[entry]);
    out_.family_first.push_back(first);
    out_.family_shape.push_back(item.size | (real ? kReal : 0) | (own ? kOwn : 0));
    out_.family_enter.push_back(real ? item.depth_first.begin : -2);
    out_.family_leave.push_back(real ? item.depth_first.end : -2);
    out_.family_owner.push_back(item.owner);
    for (int32_t j = 0; j < item.size; ++j) slot_[kid(entry, j)] = first + j * rules_.interleave;
  }

  void describe_slots(Tile& tile, const std::vector<int32_t>& order) {
    out_.slot_above.resize(tile.first_slot + tile.slots, -1);
    out_.slot_node.resize(out_.slot_above.size(), -1);
    out_.slot_tag.resize(out_.slot_above.size(), 0);
    std::vector<int32_t> relays, stops, spares, orphans, ports;
    for (int32_t i : order) {
      const Item& item = tree_.items[i];
      const bool node = item.role == Role::kNode;
      out_.slot_node[global(i)] = node ? i : item.ends;
      out_.slot_tag[global(i)] =
          (node ? kNode | (forest_.rank[i] + 1) << kRankShift : 0) | (item.ends >= 0 ? kClassEnd : 0);
      for (int32_t j = 0; j < item.size; ++j) out_.slot_above[global(kid(i, j))] = global(i);
      if (item.portal >= 0) {
        out_.slot_above[global(item.portal)] = global(i);
        ports.push_back(i);
      }
      if (!node)
        (item.role == Role::kStop ? stops : item.role == Role::kSpare ? spares : relays).push_back(i);
      if (node && !item.size && item.ends < 0) orphans.push_back(i);
    }
    tile.relays = mark(relays), tile.stops = mark(stops), tile.spares = mark(spares);
    tile.orphans = mark(orphans), tile.ports = mark(ports);
  }

  Span mark(const std::vector<int32_t>& items) {
    for (int32_t item : items) {
      const int32_t root = tree_.items[item].portal;
      out_.marked.push_back(slot_[item]);
      out_.marked_port.push_back(root < 0 ? -1 : out_.tiles[tile_of_[root]].first_port + slot_[root]);
    }
    return {count(out_.marked) - count(items), count(out_.marked)};
  }

  void list_by_tile(const std::vector<int32_t>& item_of, Span Tile::* span, std::vector<int32_t>& ids,
                    std::vector<int32_t>& slots) {
    for (int32_t item : item_of) ++(out_.tiles[tile_of_[item]].*span).end;
    int32_t start = 0;
    for (Tile& tile : out_.tiles) {
      const int32_t size = (tile.*span).end;
      tile.*span = {start, start};
      start += size;
    }
    ids.resize(start), slots.resize(start);
    for (int32_t id = 0; id < start; ++id) {
      const int32_t at = (out_.tiles[tile_of_[item_of[id]]].*span).end++;
      ids[at] = id, slots[at] = slot_[item_of[id]];
    }
  }

  Layout& out_;
  const Forest& forest_;
  const LayoutRules rules_;
  Items tree_;
  std::vector<int32_t> slot_, tile_of_, weight_;  // by item
};

}  // namespace

Layout::Layout(const Forest& forest, const LayoutRules& rules) {
  parent = forest.parent, depth = forest.depth, enter = forest.enter, leave = forest.leave;
  max_depth = *std::max_element(depth.begin(), depth.end()) + 1;
  class_count.resize(parent.size());
  std::vector<int32_t> before(parent.size() + 1);  // columns, by depth-first position
  for (int32_t node : forest.classes) ++class_count[node], ++before[enter[node] + 1];
  std::partial_sum(before.begin(), before.end(), before.begin());
  for (size_t v = 0; v < parent.size(); ++v) classes_below.push_back(before[leave[v]] - before[enter[v]]);
  Builder(*this, forest, rules);
}

}  // namespace hrnfast
