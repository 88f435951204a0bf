// The CPU backend. A tree is one tile; kernels.cpp is compiled once for each vector width.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "../tree/call.h"
#include "../tree/layout.h"

namespace hrnfast {

constexpr LayoutRules kCpuRules{32, 16, 16, INT32_MAX, INT32_MAX, 1 << 16};

// A tree laid out for each way of filling a vector. Both have the same families in the same order.
class CpuTree {
 public:
  explicit CpuTree(const Forest& forest, LayoutRules rules = kCpuRules);
  CpuTree(const CpuTree&) = delete;

  Tables one_row;
  std::optional<Tables> many_rows;  // absent where a vector of rows would outgrow the cache

 private:
  std::optional<Layout> interleaved_, dense_;
};

// Some rows of a call, and room for the scratch arrays and for `select`.
struct Task {
  int64_t first_row;
  int32_t rows;
  bool across_rows;  // a vector holds one slot of many rows, else many slots of one row
  bool threaded;     // the threads share the one row
  int32_t blocks;    // `select` finds this many peaks in each row, and has room for as many candidates
  void *scratch, *peaks, *best;
  uint32_t answered = 0;  // a bit for each row that needs no more work
};

using Kernel = void(const Tables&, const Call&, const Task&);

struct VectorWidth {
  std::string name;
  int bytes;
  Kernel* kernel;
};

// Those that this processor runs, the widest first.
const std::vector<VectorWidth>& vector_widths();

void run_on_cpu(const VectorWidth& width, const CpuTree& tree, Call call);

}  // namespace hrnfast
