// hrnfast._C. Tensors arrive as integer addresses: the Python callers allocate and check them.
#include <pybind11/pybind11.h>

namespace hrnfast {
__attribute__((weak)) void bind_passes(pybind11::module_&);
__attribute__((weak)) void bind_routing(pybind11::module_&);
__attribute__((weak)) void bind_search(pybind11::module_&);
__attribute__((weak)) void bind_traverse(pybind11::module_&);
}  // namespace hrnfast

PYBIND11_MODULE(_C, m) {
  if (hrnfast::bind_passes) hrnfast::bind_passes(m);
  if (hrnfast::bind_routing) hrnfast::bind_routing(m);
  if (hrnfast::bind_search) hrnfast::bind_search(m);
  if (hrnfast::bind_traverse) hrnfast::bind_traverse(m);
}
