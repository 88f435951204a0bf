// Loops on torch's own thread pool, so that torch.set_num_threads governs us and no threads compete.
#pragma once

#include <dlfcn.h>

#include <cstdint>

namespace hrnfast {

// A function of torch's stable C interface, or null where torch is not loaded.
template <class Function>
inline __attribute__((always_inline)) Function* torch_symbol(const char* name) {
  void* torch = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  return torch ? reinterpret_cast<Function*>(dlsym(torch, name)) : nullptr;
}

inline int64_t thread_count() {
  static const auto get = torch_symbol<int32_t(uint32_t*)>("torch_get_num_threads");
  uint32_t count = 1;
  if (get) get(&count);
  return count;
}

// Calls body(begin, end) on disjoint ranges that cover [0, n); serially when n <= grain.
// The body must not throw.
template <class Body>
void parallel_for(int64_t n, int64_t grain, const Body& body) {
  using Callback = void(int64_t, int64_t, void*);
  static const auto pool =
      torch_symbol<int32_t(int64_t, int64_t, int64_t, Callback*, void*)>("torch_parallel_for");
  if (n <= grain || !pool) return body(int64_t{0}, n);
  Callback* call = [](int64_t begin, int64_t end, void* f) { (*static_cast<const Body*>(f))(begin, end); };
  pool(0, n, grain, call, const_cast<Body*>(&body));
}

}  // namespace hrnfast
