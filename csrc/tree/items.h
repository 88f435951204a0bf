// The tree as the passes see it: the nodes, plus the relays, stops and spares described in tables.h.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "layout.h"

namespace hrnfast {

enum class Role : uint8_t { kNode, kRoot, kRelay, kStop, kSpare };

struct Item {
  Role role;
  int32_t first = 0, size = 0;  // its children, in Items::kids
  int32_t height = 0;
  int32_t ends = -1;    // the class whose probability of ending here is this item's mass
  int32_t portal = -1;  // for a port, the root that it shows
  int32_t owner = -2;   // the depth-first position of the nearest node at or above it
  Span depth_first{};   // covers the nodes below it
};

// Item v < N is node v, and item N is the root.
class Items {
 public:
  std::vector<Item> items;
  std::vector<int32_t> kids, column_item;
  std::vector<std::vector<std::vector<int32_t>>> stages;  // stage, tile -> roots

  Items(const Forest& forest, const LayoutRules& rules) : rules_(rules), root_(forest.parent.size()) {
    items.assign(root_, {Role::kNode});
    items.push_back({Role::kRoot});
    const auto children = grouped(forest.parent, root_), columns = grouped(forest.classes, root_);
    column_item.resize(forest.classes.size());
    std::vector<int32_t> upwards(root_ + 1, root_), family;
    for (int32_t v = 0; v < root_; ++v) upwards[root_ - 1 - forest.enter[v]] = v;
    for (int32_t v : upwards) {
      family.assign(children.begin(v), children.begin(v + 1));
      const size_t first_extra = items.size();
      add_columns(v, columns.begin(v), columns.begin(v + 1), family);
      adopt(v, family);
      items[v].depth_first = v == root_ ? Span{-1, root_} : Span{forest.enter[v], forest.leave[v]};
      items[v].owner = items[v].depth_first.begin;
      for (size_t i = first_extra; i < items.size(); ++i) items[i].owner = items[v].owner;
    }
    while (cut_stage()) {
    }
    stages.push_back({{root_}});
  }

  // The items at and below `roots`, parents first. Ports are leaves.
  std::vector<int32_t> preorder(const std::vector<int32_t>& roots) const {
    std::vector<int32_t> order, stack(roots.rbegin(), roots.rend());
    while (!stack.empty()) {
      const Item& item = items[order.emplace_back(stack.back())];
      stack.pop_back();
      for (int32_t j = item.size; j--;) stack.push_back(kids[item.first + j]);
    }
    return order;
  }

  // In a tile that a warp reads, families take an odd number of slots, so that it meets no bank conflict.
  int32_t pitch(int32_t size) const { return size > 2 && rules_.tile < INT32_MAX ? size | 1 : size; }

 private:
  struct Grouped {
    std::vector<int32_t> start, members;
    const int32_t* begin(int32_t group) const { return members.data() + start[group]; }
  };

  // Counting sort into groups 0..last; a key of -1 means `last`.
  static Grouped grouped(const std::vector<int32_t>& keys, int32_t last) {
    Grouped result{std::vector<int32_t>(last + 3), std::vector<int32_t>(keys.size())};
    for (int32_t key : keys) ++result.start[(key < 0 ? last : key) + 2];
    std::partial_sum(result.start.begin(), result.start.end(), result.start.begin());
    for (size_t i = 0; i < keys.size(); ++i)
      result.members[result.start[(keys[i] < 0 ? last : keys[i]) + 1]++] = i;
    return result;
  }

  int32_t add(Role role) {
    items.push_back({role});
    items.back().depth_first = {root_, -1};
    return items.size() - 1;
  }

  // Gives each column of class v a leaf item, and the class one item whose mass is theirs alone.
  void add_columns(int32_t v, const int32_t* column, const int32_t* end, std::vector<int32_t>& family) {
    if (column == end) return;
    if (family.empty() && end - column == 1) {
      column_item[*column] = items[v].ends = v;
      return;
    }
    std::vector<int32_t> leaves;
    for (; column != end; ++column) {
      leaves.push_back(column_item[*column] = add(leaves.empty() ? Role::kStop : Role::kSpare));
    }
    if (family.empty()) {
      family = leaves;
      items[v].ends = v;
      return;
    }
    family.push_back(leaves.size() == 1 ? leaves[0] : add(Role::kRelay));
    if (leaves.size() > 1) adopt(family.back(), leaves);
    items[family.back()].ends = v;
  }

  // Makes `family` the children of `parent`. Relays take the lowest first, which adds the least height.
  void adopt(int32_t parent, std::vector<int32_t>& family) {
    const auto lower = [&](int32_t a, int32_t b) { return items[a].height < items[b].height; };
    if (int32_t(family.size()) > rules_.fan) std::stable_sort(family.begin(), family.end(), lower);
    size_t next = 0, next_relay = 0;
    std::vector<int32_t> relays;
    for (int32_t left = family.size(); left > 0;) {
      const bool last = left <= rules_.fan;
      const int32_t size = last ? left : (left - 2) % (rules_.fan - 1) + 2;
      Item& item = items[last ? parent : relays.emplace_back(add(Role::kRelay))];
      item.first = kids.size();
      item.size = size;
      for (int32_t j = 0; j < size; ++j) {
        const bool relay_waits = next_relay + !last < relays.size();
        const bool take_relay =
            relay_waits && (next == family.size() || lower(relays[next_relay], family[next]));
        const Item& kid = items[kids.emplace_back(take_relay ? relays[next_relay++] : family[next++])];
        item.height = std::max(item.height, kid.height + 1);
        item.depth_first = {std::min(item.depth_first.begin, kid.depth_first.begin),
                            std::max(item.depth_first.end, kid.depth_first.end)};
      }
      left -= last ? left : size - 1;
    }
  }

  // Moves the light subtrees under heavy items into a new stage of tiles, unless what is left fits one.
  bool cut_stage() {
    if (rules_.one_tile == INT32_MAX) return false;
    const auto order = preorder({root_});
    std::vector<int32_t> weight(items.size());
    for (auto i = order.rbegin(); i != order.rend(); ++i) {
      const Item& item = items[*i];
      weight[*i] = pitch(item.size);
      for (int32_t j = 0; j < item.size; ++j) weight[*i] += weight[kids[item.first + j]];
    }
    const int32_t light = std::max(rules_.tile / 4, pitch(rules_.fan));  // small pieces pack tightly
    if (weight[root_] <= std::max(rules_.one_tile, light)) return false;

    std::vector<int32_t> place(items.size(), -1);  // in kids, for the children of heavy items
    auto& tiles = stages.emplace_back();
    int32_t room = 0;
    for (int32_t piece : order) {
      if (weight[piece] > light) {
        for (int32_t j = 0; j < items[piece].size; ++j)
          place[kids[items[piece].first + j]] = items[piece].first + j;
      } else if (place[piece] >= 0 && weight[piece] > 0) {
        const int32_t root = add(Role::kRelay), port = add(Role::kRelay);
        std::vector<int32_t> family{piece};
        adopt(root, family);
        items[port].portal = root;
        kids[place[piece]] = port;
        if ((room -= weight[piece] + 2) < 0) {
          tiles.emplace_back();
          room = rules_.tile - weight[piece] - 2;
        }
        tiles.back().push_back(root);
      }
    }
    return true;
  }

  LayoutRules rules_;
  int32_t root_;
};

}  // namespace hrnfast
