// hrnfast._C. Tensors arrive as integer addresses: the Python callers allocate and check them.
#include <pybind11/pybind11.h>

namespace hrnfast {
void bind_passes(pybind11::module_&);
void bind_routing(pybind11::module_&);
void bind_search(pybind11::module_&);
void bind_traverse(pybind11::module_&);
}  // namespace hrnfast

PYBIND11_MODULE(_C, m) {
  hrnfast::bind_passes(m);
  hrnfast::bind_routing(m);
  hrnfast::bind_search(m);
  hrnfast::bind_traverse(m);
}
