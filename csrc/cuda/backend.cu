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
    check(cudaSetDevice(device));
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
    __shared__ Value warps[kMaxThreads / 32];
    for (int distance = 16; distance; distance /= 2) value = combine(value, shuffled(value, distance));
    if (rank() % 32 == 0) warps[rank() / 32] = value;
    sync();
    value = warps[0];
    for (int warp = 1; warp < size() / 32; ++warp) value = combine(value, warps[warp]);
    sync();
    return value;
  }

  static __device__ double shuffled(double value, int distance) {
    return __shfl_xor_sync(~0u, value, distance);
  }

  template <class T>
  static __device__ Candidate<T> shuffled(Candidate<T> value, int distance) {
    return {__shfl_xor_sync(~0u, value.key, distance), __shfl_xor_sync(~0u, value.node, distance)};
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

template <Group group>
__global__ __launch_bounds__(kMaxThreads) void shared_kernel(const __grid_constant__ Work<float> work) {
  extern __shared__ float scratch[];
  CudaTeam team;
  Block<float, CudaTeam> block(team, work.tree, work.call, work.exchange, work.launch, blockIdx.x, scratch);
  Program(block, work.tree, work.call).run(group);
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
    values[i] = T(values[i]) * by;
  }
}

using SharedKernel = void (*)(Work<float>);
const SharedKernel kSharedKernels[] = {shared_kernel<kForward>, shared_kernel<kDenseGradient>,
                                       shared_kernel<kPlainLoss>, shared_kernel<kChoice>,
                                       shared_kernel<kBare>};

// cudaFree waits for the device and would break a capture, and a tree may die at any time.
// So dead tables wait here for the next upload.
std::mutex retired_mutex;
std::vector<void*> retired;

int tuning(const char* name, int fallback) {
  const char* text = getenv(name);
  return text ? atoi(text) : fallback;
}

}  // namespace

struct DeviceTables {
  TiledTables tree;
  void* memory = nullptr;
  int processors, block_shared, processor_shared;

  ~DeviceTables() {
    std::lock_guard lock(retired_mutex);
    retired.push_back(memory);
  }

  // Enough for the blocks that fit a multiprocessor's shared memory to fill its registers.
  int threads(int64_t jobs, int32_t slots, int bytes) const {
    const int64_t resident =
        std::min<int64_t>(processor_shared / (bytes + 2048), (jobs + processors - 1) / processors);
    const int wanted = std::min<int64_t>(kMaxThreads / std::clamp<int64_t>(resident, 1, 32), slots / 4 + 31);
    return tuning("HRN_THREADS", std::max(32, wanted / 32 * 32));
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
  for (SharedKernel kernel : kSharedKernels) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, result->block_shared));
  }
  return result;
}

template <class T>
static int64_t run(const TiledLayout& layout, const DeviceTables& gpu, Call call, const Queue& queue) {
  Arena arena{queue.workspace};
  const Exchange<T> exchange(arena, layout, call);
  const int arrays = call.paired() ? 2 : 1;
  const auto fits = [&](int32_t room) { return sizeof(T) == 4 && room * 4 <= gpu.block_shared; };
  const int32_t room = layout.most_slots({0, gpu.tree.tile_count}) * arrays;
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
    const int32_t slots = layout.most_slots(launch.tiles), bytes = slots * arrays * sizeof(T);
    if (!work.jobs) break;
    if (!fits(slots * arrays)) {
      spilled_kernel<T><<<std::min(work.jobs, spill_blocks), 256, 0, stream>>>(work);
    } else if constexpr (sizeof(T) == 4) {
      kSharedKernels[group_of(call)]<<<work.jobs, gpu.threads(work.jobs, slots, bytes), bytes, stream>>>(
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
