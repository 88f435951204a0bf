#include "backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#include "../parallel.h"
#include "../tree/loss_terms.h"

namespace hrnfast {

namespace portable {
Kernel run;
}
#ifdef HRNFAST_X86
namespace avx2 {
Kernel run;
}
namespace avx512 {
Kernel run;
}
#endif

const std::vector<VectorWidth>& vector_widths() {
  static const auto widths = [] {
    std::vector<VectorWidth> found;
#ifdef HRNFAST_X86
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", 64, avx512::run});
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))  // these all have F16C
      found.push_back({"avx2", 32, avx2::run});
#endif
    found.push_back({"portable", 16, portable::run});
    return found;
  }();
  return widths;
}

namespace {

constexpr int64_t kThreadWork = 1 << 14;       // scores; waking a thread for fewer costs more than it saves
constexpr size_t kAcrossRowsNodes = 96 << 10;  // a vector of rows must keep its scratch in cache
constexpr int64_t kHugePage = 2 << 20;

// Fresh memory faults once a page, which costs more than our arithmetic unless the pages are huge.
void ask_for_huge_pages(void* data, int64_t bytes) {
  const uintptr_t begin = (uintptr_t(data) + kHugePage - 1) & -kHugePage,
                  end = (uintptr_t(data) + bytes) & -kHugePage;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

// This thread's scratch, kept between calls; null if memory runs out.
char* scratch(size_t bytes) {
  thread_local std::unique_ptr<char, decltype(&free)> memory(nullptr, free);
  thread_local size_t size = 0;
  if (bytes > size) {
    const size_t unit = bytes < kHugePage / 2 ? 64 : kHugePage, rounded = (bytes + unit - 1) / unit * unit;
    memory.reset();
    memory.reset(static_cast<char*>(aligned_alloc(unit, rounded)));
    size = memory ? rounded : 0;
    ask_for_huge_pages(memory.get(), size);
    if (memory) memset(memory.get(), 0, size);  // padding takes part in the arithmetic
  }
  return memory.get();
}

struct Alone {
  int rank() const { return 0; }
  int size() const { return 1; }
  template <class Value, class Combine>
  Value reduce(Value value, Combine) const {
    return value;
  }
};

// Both ways of filling a vector do the same arithmetic, so no result depends on the batch around it.
template <class T>
void run_rows(const VectorWidth& width, const CpuTree& layouts, const Call& call) {
  const Tables& tree = layouts.one_row;
  const int64_t lanes = width.bytes / sizeof(T);
  const int64_t fewest = std::max<int64_t>(2, lanes / 2);  // rows for which a vector of rows pays
  int64_t vector_rows = layouts.many_rows ? call.rows : 0;
  if (vector_rows % lanes < fewest) vector_rows -= vector_rows % lanes;
  const int64_t vectors = (vector_rows + lanes - 1) / lanes, tasks = vectors + call.rows - vector_rows;
  const int64_t threads = call.rows * tree.nodes < 2 * kThreadWork ? 1 : thread_count();
  const bool share_rows = !vectors && tasks < threads && tree.section_count > 1;

  const int64_t cells =
      std::max<int64_t>(tree.tiles->slots, vectors ? layouts.many_rows->tiles->slots * lanes : 0);
  const int64_t arrays = cells * (call.paired() ? 2 : 1) * sizeof(T);
  const int32_t blocks = 2 * std::min(call.k, tree.nodes) + int32_t(std::sqrt(tree.nodes)) / 2;
  const int64_t peaks = int64_t(blocks) * (vectors ? lanes : 1) * sizeof(T);

  std::atomic<int64_t> next = 0;
  const auto work = [&](int64_t, int64_t) {
    char* room = scratch(arrays + peaks + blocks * sizeof(Candidate<T>));
    for (int64_t task; room && (task = next++) < tasks;) {
      const bool across = task < vectors;
      const int64_t row = across ? task * lanes : vector_rows + task - vectors;
      const int32_t rows = across ? std::min(lanes, vector_rows - row) : 1;
      width.kernel(across ? *layouts.many_rows : tree, call,
                   {row, rows, across, share_rows, blocks, room, room + arrays, room + arrays + peaks});
    }
  };
  parallel_for(share_rows ? 1 : std::min(threads, tasks), 1, work);
  if (next < tasks) throw std::bad_alloc();
}

template <class T>
void run(const VectorWidth& width, const CpuTree& tree, Call& call) {
  if (call.op != Op::kLoss) return run_rows<T>(width, tree, call);
  Alone alone;
  double total_weight;
  std::vector<T> row_loss(call.row_loss ? 0 : call.rows);
  call.total_weight = &total_weight;
  if (!call.row_loss) call.row_loss = row_loss.data();
  begin_loss<T>(alone, tree.one_row, call);
  run_rows<T>(width, tree, call);
  if (call.loss) finish_loss<T>(alone, call);
}

}  // namespace

CpuTree::CpuTree(const Forest& forest, LayoutRules rules) {
  const auto in_place = [](const auto& table) { return table.data(); };
  one_row = interleaved_.emplace(forest, rules).tables(in_place);
  rules.interleave = rules.level = 1;
  if (forest.parent.size() <= kAcrossRowsNodes) many_rows = dense_.emplace(forest, rules).tables(in_place);
}

void run_on_cpu(const VectorWidth& width, const CpuTree& tree, Call call) {
  const auto prepare = [&](void* output, int64_t row_bytes) {
    if (output && call.rows * row_bytes >= 2 * kHugePage) ask_for_huge_pages(output, call.rows * row_bytes);
  };
  prepare(call.out.data, call.out.stride * (call.out.dtype < Dtype::kFloat16 ? 4 << call.wide() : 2));
  prepare(call.path, tree.one_row.max_depth * 8);
  prepare(call.prob, tree.one_row.max_depth * 4 << call.wide());
  call.wide() ? run<double>(width, tree, call) : run<float>(width, tree, call);
}

}  // namespace hrnfast
