// How a tree is laid out for the passes.
//
// A pass works on one scratch value per *slot*. Each node has a slot, and the children of one parent, a
// *family*, have evenly spaced slots, so that a step over a family needs no index but the slot of its
// parent, the family's *entry*. Families are sorted into levels by height: those of one level are
// independent. Some slots belong to no node:
//   relay   joins part of a wide family, the repeated columns of a class, or two tiles; or is the root
//   stop    "the path ends here", for a class that is an inner node or has several columns
//   spare   a further column of such a class
// A *tile* is a set of subtrees that fits fast memory. Each of its roots shows as a leaf, a *port*, in a
// tile of a later *stage*. The last stage is one tile, whose root is that of the whole forest.
// On the CPU a big tree is one tile, but its levels come in *sections* of whole subtrees, so that a thread
// keeps to its own part of the scratch.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define HRN_INLINE __host__ __device__ __forceinline__
#define HRN_UNROLL _Pragma("unroll")
#define HRN_ROLLED _Pragma("unroll 1")
#else
#ifndef HRN_INLINE
#define HRN_INLINE inline __attribute__((always_inline))
#endif
#define HRN_UNROLL
#define HRN_ROLLED
#endif

namespace hrnfast {

struct Span {
  int32_t begin, end;
};

// A family's shape is its size under kSizeBits, with these flags.
enum Shape : int32_t {
  kSizeBits = 0xff,
  kReal = 1 << 8,  // the entry is a node or the root, not a relay
  kOwn = 1 << 9,   // a path may end at the entry, and no stop stands for that
};

// A slot's tag. The rank, counted from 1, lies above kRankShift.
enum Tag : int32_t { kNode = 1, kClassEnd = 2, kRankShift = 2 };

struct Tile {
  int32_t first_slot, slots;  // a tile's tables count slots from 0; "global" ones count through all tiles
  int32_t first_port, roots;  // root r has slot r, and shows as port first_port + r
  Span levels;                // in level_start
  Span nodes, columns;        // in node_list and column_list
  Span relays, stops, spares, orphans, ports;  // in marked; orphans are the leaves that are no class
  Span depth_first;                            // covers the positions of all nodes in or below the tile
};

template <template <class> class Array>
struct BasicTables {
  Array<Tile> tiles;
  Array<int32_t> level_start;    // first family of each level
  Array<int32_t> section_start;  // first level of each section, then of the crown above them all
  Array<int32_t> family_entry, family_first, family_shape;
  Array<int32_t> family_enter, family_leave;  // the entry's subtree in depth-first order; empty for a relay
  Array<int32_t> family_owner;  // the depth-first position of the entry or, for a relay, of the node above it
  Array<int32_t> node_list, node_slot;  // ascending ids within a tile, and their slots
  Array<int32_t> column_list, column_slot;
  Array<int32_t> marked, marked_port;              // slots; for ports, also their numbers
  Array<int32_t> slot_above, slot_node, slot_tag;  // by global slot
  Array<int32_t> home;                             // each node's global slot
  Array<int32_t> parent, depth, enter, leave;      // by node
  Array<float> classes_below;                      // by node: the columns in its subtree
  Array<float> class_count;                        // by node: its number of columns
};

template <class T>
using Pointer = const T*;

struct Tables : BasicTables<Pointer> {
  int32_t nodes, columns, max_depth, tile_count, port_count, section_count;
};

}  // namespace hrnfast
