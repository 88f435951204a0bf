// The CPU backend. A tree is one tile; kernels.cpp is compiled once for each vector width.
#pragma once

#include <string>
#include <vector>

#include "../tree/call.h"
#include "../tree/layout.h"

namespace hrnfast {

constexpr LayoutRules kCpuRules{32, 16, 16, INT32_MAX, INT32_MAX, 1 << 16};

// Some rows of a call, and room for the scratch arrays and for `best` candidates of each row.
struct Task {
  int64_t first_row;
  int32_t rows;
  bool across_rows;  // a vector holds one slot of many rows, else many slots of one row
  bool threaded;     // the threads share the one row
  void *scratch, *best;
};

using Kernel = void(const Tables&, const Call&, const Task&);

struct VectorWidth {
  std::string name;
  int bytes;
  Kernel* kernel;
};

// Those that this processor runs, the widest first.
const std::vector<VectorWidth>& vector_widths();

void run_on_cpu(const VectorWidth& width, const Tables& tree, Call call);

}  // namespace hrnfast
