// The CUDA backend, and the same block program on host threads.
#pragma once

#include <memory>

#include "tiled.h"

namespace hrnfast {

// A tiled tree's tables in the memory of one GPU.
struct DeviceTables;

struct Queue {
  int device;
  uintptr_t stream, workspace;
  int64_t workspace_bytes;
};

// Safe during graph capture.
std::shared_ptr<DeviceTables> upload(const TiledLayout& layout, const Queue& queue);

// Launches the call and returns 0, or launches nothing and returns the bytes of workspace that it needs.
int64_t run_on_gpu(const TiledLayout& layout, const DeviceTables& tables, const Call& call,
                   const Queue& queue);

void rescale_on_gpu(const Matrix& values, int64_t count, const void* factor, const Queue& queue);

void run_on_host_team(const TiledLayout& layout, const Call& call);

}  // namespace hrnfast
