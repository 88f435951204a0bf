// Builds the tables of tables.h.
#pragma once

#include <vector>

#include "tables.h"

namespace hrnfast {

// A checked forest; see Plan in hrnfast/taxonomy/plan.py.
struct Forest {
  std::vector<int32_t> parent, depth, enter, leave, rank, classes;
};

struct LayoutRules {
  int32_t fan;         // the largest family
  int32_t interleave;  // this many families alternate their children, for a vector to take one of each
  int32_t level;       // empty families fill each level to a multiple of this
  int32_t one_tile;    // a tree of up to this many slots is not cut
  int32_t tile;        // the slots in each tile of a tree that is
  int32_t section = INT32_MAX;  // about how many slots a section has
};

template <class T>
using Vector = std::vector<T>;

struct Layout : BasicTables<Vector> {
  Layout(const Forest& forest, const LayoutRules& rules);

  // `place` returns where the passes will find a vector's contents.
  template <class Place>
  Tables tables(Place&& place) const {
    return {{place(tiles),        place(level_start),  place(section_start), place(family_entry),
             place(family_first), place(family_shape), place(family_enter),  place(family_leave),
             place(family_owner), place(node_list),    place(node_slot),     place(column_list),
             place(column_slot),  place(marked),       place(marked_port),   place(slot_above),
             place(slot_node),    place(slot_tag),     place(home),          place(parent),
             place(depth),        place(enter),        place(leave),         place(classes_below),
             place(class_count)},
            int32_t(parent.size()),
            int32_t(column_list.size()),
            max_depth,
            int32_t(tiles.size()),
            tiles.back().first_port,
            int32_t(section_start.size()) - 1};
  }

  std::vector<Span> stages;  // in tiles
  int32_t max_depth;
};

}  // namespace hrnfast
