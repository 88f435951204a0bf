// Runs the GPU's block program on host threads, so that tests and ThreadSanitizer need no GPU.
#include <pthread.h>
#include <sched.h>

#include <thread>

#include "backend.h"
#include "block.h"

namespace hrnfast {
namespace {

constexpr int kThreads = 3;

struct Meeting {
  Meeting() { pthread_barrier_init(&barrier, nullptr, kThreads); }
  ~Meeting() { pthread_barrier_destroy(&barrier); }

  pthread_barrier_t barrier;
  alignas(16) char values[kThreads][16];
};

struct HostTeam {
  Meeting& meeting;
  int own_rank;

  int rank() const { return own_rank; }
  int size() const { return kThreads; }
  void sync() const { pthread_barrier_wait(&meeting.barrier); }

  template <class Value, class Combine>
  Value reduce(Value value, Combine combine) const {
    memcpy(meeting.values[own_rank], &value, sizeof value);
    sync();
    Value result, other;
    for (int rank = 0; rank < kThreads; ++rank) {
      memcpy(&other, meeting.values[rank], sizeof other);
      result = rank ? combine(result, other) : other;
    }
    sync();
    return result;
  }
};

template <class T>
void run(const TiledLayout& layout, const Call& request) {
  const TiledTables tree = layout.tables([](const auto& table) { return table.data(); });
  Call call = request;
  Arena sizes{0};
  Exchange<T>(sizes, layout, call);
  std::vector<T> workspace(sizes.used / sizeof(T), T(NAN));  // a read of what nobody wrote shows
  Arena arena{reinterpret_cast<uintptr_t>(workspace.data())};
  const Exchange<T> exchange(arena, layout, call = request);
  std::vector<T> scratch(layout.room({0, tree.tile_count}, call));

  Meeting meeting;
  cpu_set_t core{};  // barriers are many, and waking another core for each is slow
  CPU_SET(sched_getcpu(), &core);
  const auto member = [&](int rank) {
    sched_setaffinity(0, sizeof core, &core);
    HostTeam team{meeting, rank};
    if (call.op == Op::kLoss) begin_loss<T>(team, tree, call);
    for (const Launch& launch : launches(layout, call)) {
      for (int64_t job = 0; job < call.rows * (launch.tiles.end - launch.tiles.begin); ++job) {
        if (rank == 0) std::fill(scratch.begin(), scratch.end(), T(NAN));
        team.sync();
        Block<T, HostTeam> block(team, tree, call, exchange, launch, job, scratch.data());
        Program(block, tree, call).run(group_of(call));
        team.sync();
      }
    }
    if (call.loss) finish_loss<T>(team, call);
  };
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kThreads; ++rank) threads.emplace_back(member, rank);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

void run_on_host_team(const TiledLayout& layout, const Call& call) {
  call.wide() ? run<double>(layout, call) : run<float>(layout, call);
}

}  // namespace hrnfast
