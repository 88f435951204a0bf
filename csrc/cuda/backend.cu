#include <cuda_runtime.h>

#include <mutex>
#include <stdexcept>
#include <string>

#include "backend.h"
#include "block.h"

namespace hrnfast {
namespace {

constexpr int kMaxThreads = 1024;

void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device) check(cudaSetDevice(device));
  }
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

struct CudaTeam {
  __device__ int rank() const { return threadIdx.x; }
  __device__ int size() const { return blockDim.x; }
  __device__ void sync() const { __syncthreads(); }

  template <class Value, class Combine>
  __device__ Value reduce(Value value, Combine combine) const {
    __shared__ Value warps[kMaxThreads / kWarp];
    const int lane = rank() % kWarp, count = size() / kWarp;
    value = across_warp(value, combine, kWarp);
    if (lane == 0) warps[rank() / kWarp] = value;
    sync();
    value = across_warp(warps[lane < count ? lane : 0], combine, count);
    sync();
    return value;
  }

  // Combines the values of the first `count` lanes, for every lane.
  template <class Value, class Combine>
  __device__ Value across_warp(Value value, Combine combine, int count) const {
    const int lane = rank() % kWarp;
    for (int distance = kWarp / 2; distance; distance /= 2) {
      const Value other = of_lane(value, lane + distance);
      if (lane + distance < count) value = combine(value, other);
    }
    return of_lane(value, 0);
  }

  static __device__ double of_lane(double value, int lane) { return __shfl_sync(~0u, value, lane); }

  template <class T>
  static __device__ Candidate<T> of_lane(Candidate<T> value, int lane) {
    return {__shfl_sync(~0u, value.key, lane), __shfl_sync(~0u, value.node, lane)};
  }
};

template <class T>
struct Work {
  TiledTables tree;
  Call call;
  Exchange<T> exchange;
  Launch launch;
  int64_t jobs;
  T* spill;  // scratch in global memory, `room` values a block
  int32_t room;
};

// Two blocks of the commonest kernels must fit a multiprocessor, which holds them to 32 registers a thread,
// or to 40 where 32 would spill.
constexpr bool common(Group group) { return group == kForward || group == kPlainLoss; }
constexpr int most_threads(Group group, bool flat) { return common(group) && flat ? 768 : kMaxThreads; }
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
constexpr int fewest_blocks(Group group) { return common(group) ? 2 : 1; }
#else
constexpr int fewest_blocks(Group) { return 1; }
#endif

template <Group group, bool kFlat>
__global__ __launch_bounds__(most_threads(group, kFlat), fewest_blocks(group)) void shared_kernel(
    const __grid_constant__ Work<float> work) {
  extern __shared__ float scratch[];
  CudaTeam team;
  Block<float, CudaTeam> block(team, work.tree, work.call, work.exchange, work.launch, blockIdx.x, scratch);
  Program(block, work.tree, work.call, kFlat).run(group);
}

// For float64, and for tiles beyond this GPU's shared memory.
template <class T>
__global__ __launch_bounds__(256) void spilled_kernel(const __grid_constant__ Work<T> work) {
  CudaTeam team;
  T* scratch = work.spill + int64_t(blockIdx.x) * work.room;
  for (int64_t job = blockIdx.x; job < work.jobs; job += gridDim.x, team.sync()) {
    Block<T, CudaTeam, false> block(team, work.tree, work.call, work.exchange, work.launch, job, scratch);
    Program(block, work.tree, work.call).run(group_of(work.call));
  }
}

template <class T, bool kFinish>
__global__ __launch_bounds__(kMaxThreads) void loss_kernel(const __grid_constant__ Work<T> work) {
  CudaTeam team;
  kFinish ? finish_loss<T>(team, work.call) : begin_loss<T>(team, work.tree, work.call);
}

template <class Stored, class T>
__global__ void rescale_kernel(Stored* values, int64_t count, const T* factor) {
  const T by = *factor;
  if (by == 1) return;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    if (const T value = values[i]; value != 0)
      values[i] = value * by;  // an ignored row stays 0, come what may
  }
}

using SharedKernel = void (*)(Work<float>);
// By group, and by whether the scores are flat.
const SharedKernel kSharedKernels[][2] = {
    {shared_kernel<kForward, false>, shared_kernel<kForward, true>},
    {shared_kernel<kDenseGradient, false>, shared_kernel<kDenseGradient, true>},
    {shared_kernel<kPlainLoss, false>, shared_kernel<kPlainLoss, true>},
    {shared_kernel<kChoice, false>, shared_kernel<kChoice, true>},
    {shared_kernel<kBare, false>, shared_kernel<kBare, false>},
};

// cudaFree waits for the device and would break a capture, and a tree may die at any time.
// So dead tables wait here for the next upload.
std::mutex retired_mutex;
std::vector<void*> retired;

}  // namespace

struct DeviceTables {
  TiledTables tree;
  void* memory = nullptr;
  int processors, block_shared, processor_shared;
  int processor_threads[std::size(kSharedKernels)][2];

  ~DeviceTables() {
    std::lock_guard lock(retired_mutex);
    retired.push_back(memory);
  }

  // Enough for the blocks that fit a multiprocessor's shared memory to fill its registers.
  int threads(Group group, bool flat, int64_t jobs, int32_t slots) const {
    const int64_t fit = processor_shared / (4 * slots + 2048), offered = (jobs + processors - 1) / processors;
    const int share = processor_threads[group][flat] / std::clamp<int64_t>(std::min(fit, offered), 1, 32);
    return std::clamp(std::min(share, slots / 4), kWarp, most_threads(group, flat)) / kWarp * kWarp;
  }
};

std::shared_ptr<DeviceTables> upload(const TiledLayout& layout, const Queue& queue) {
  OnDevice guard(queue.device);
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(cudaStream_t(queue.stream), &capture));
  if (capture == cudaStreamCaptureStatusNone) {
    std::lock_guard lock(retired_mutex);
    for (; !retired.empty(); retired.pop_back()) check(cudaFree(retired.back()));
  }
  // A capture tolerates allocation and waiting by a thread in relaxed mode, on a stream outside it.
  struct Aside {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaStream_t stream = nullptr;
    Aside() { cudaThreadExchangeStreamCaptureMode(&mode); }
    ~Aside() {
      if (stream) cudaStreamDestroy(stream);
      cudaThreadExchangeStreamCaptureMode(&mode);
    }
  } aside;
  check(cudaStreamCreateWithFlags(&aside.stream, cudaStreamNonBlocking));

  auto result = std::make_shared<DeviceTables>();
  Arena arena{0};
  const auto place = [&](const auto& table) {
    auto* to = arena.take<typename std::decay_t<decltype(table)>::value_type>(table.size());
    if (arena.base)
      check(
          cudaMemcpyAsync(to, table.data(), table.size() * sizeof *to, cudaMemcpyHostToDevice, aside.stream));
    return to;
  };
  layout.tables(place);
  check(cudaMalloc(&result->memory, arena.used));
  arena = {reinterpret_cast<uintptr_t>(result->memory)};
  result->tree = layout.tables(place);
  check(cudaStreamSynchronize(aside.stream));

  check(cudaDeviceGetAttribute(&result->processors, cudaDevAttrMultiProcessorCount, queue.device));
  check(cudaDeviceGetAttribute(&result->processor_shared, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                               queue.device));
  check(cudaDeviceGetAttribute(&result->block_shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, queue.device));
  result->block_shared -= 1024;  // for reductions
  for (size_t group = 0; group < std::size(kSharedKernels); ++group) {
    for (bool flat : {false, true}) {
      const SharedKernel kernel = kSharedKernels[group][flat];
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, result->block_shared));
      int blocks;
      check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, 4 * kWarp, 0));
      result->processor_threads[group][flat] = blocks * 4 * kWarp;
    }
  }
  return result;
}

template <class T>
static int64_t run(const TiledLayout& layout, const DeviceTables& gpu, Call call, const Queue& queue) {
  Arena arena{queue.workspace};
  const Exchange<T> exchange(arena, layout, call);
  const auto fits = [&](int32_t room) { return sizeof(T) == 4 && room * 4 <= gpu.block_shared; };
  const int32_t room = layout.room({0, gpu.tree.tile_count}, call);
  const int64_t spill_blocks = std::min<int64_t>(call.rows * gpu.tree.tile_count, 2 * gpu.processors);
  Work<T> work{gpu.tree, call, exchange, {}, 0, arena.take<T>(fits(room) ? 0 : spill_blocks * room), room};
  if (int64_t(arena.used) > queue.workspace_bytes) return arena.used;
  if (call.rows * gpu.tree.tile_count > INT32_MAX) throw std::invalid_argument("the batch has too many rows");

  OnDevice guard(queue.device);
  const auto stream = cudaStream_t(queue.stream);
  if (call.reduction == Reduction::kMean) loss_kernel<T, false><<<1, kMaxThreads, 0, stream>>>(work);
  for (const Launch& launch : launches(layout, call)) {
    work.launch = launch;
    work.jobs = call.rows * (launch.tiles.end - launch.tiles.begin);
    const int32_t slots = layout.room(launch.tiles, call), bytes = slots * sizeof(T);
    if (!work.jobs) break;
    if (!fits(slots)) {
      spilled_kernel<T><<<std::min(work.jobs, spill_blocks), 256, 0, stream>>>(work);
    } else if constexpr (sizeof(T) == 4) {
      const Group group = group_of(call);
      const bool flat = call.kind == Kind::kFlat;
      kSharedKernels[group][flat]<<<work.jobs, gpu.threads(group, flat, work.jobs, slots), bytes, stream>>>(
          work);
    }
  }
  if (call.loss) loss_kernel<T, true><<<1, kMaxThreads, 0, stream>>>(work);
  check(cudaGetLastError());
  return 0;
}

int64_t run_on_gpu(const TiledLayout& layout, const DeviceTables& tables, const Call& call,
                   const Queue& queue) {
  return call.wide() ? run<double>(layout, tables, call, queue) : run<float>(layout, tables, call, queue);
}

void rescale_on_gpu(const Matrix& values, int64_t count, const void* factor, const Queue& queue) {
  OnDevice guard(queue.device);
  const auto launch = [&](auto* stored, const auto* by) {
    rescale_kernel<<<std::min<int64_t>(count / 1024 + 1, 512), 1024, 0, cudaStream_t(queue.stream)>>>(
        stored, count, by);
  };
  if (values.dtype == Dtype::kFloat32) launch(values.row<float>(0), static_cast<const float*>(factor));
  if (values.dtype == Dtype::kFloat64) launch(values.row<double>(0), static_cast<const double*>(factor));
  if (values.dtype == Dtype::kBfloat16) launch(values.row<Bfloat16>(0), static_cast<const float*>(factor));
  check(cudaGetLastError());
}

}  // namespace hrnfast
