// Reads torch tensors through their Python methods, so that the extension needs no libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include "tree/call.h"

namespace hrnfast {

class Tensors {
 public:
  // Null for None.
  template <class T = void>
  static T* address(pybind11::handle tensor) {
    if (tensor.is_none()) return nullptr;
    return static_cast<T*>(PyLong_AsVoidPtr(call(tensor, known().data_ptr).ptr()));
  }

  static int64_t rows(pybind11::handle tensor) {
    return PyLong_AsLongLong(PyTuple_GET_ITEM(pybind11::getattr(tensor, known().shape).ptr(), 0));
  }

  // A vector stands for the same row again and again, and a scalar for the same number.
  static Matrix matrix(pybind11::handle tensor) {
    if (tensor.is_none()) return {};
    const pybind11::tuple strides = call(tensor, known().stride);
    const size_t dims = strides.size();
    const auto stride = [&](size_t dim) { return PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), dim)); };
    return {address(tensor), dims == 2 ? stride(0) : 0, dtype(tensor), dims ? stride(dims - 1) : 0};
  }

 private:
  // Looked up once, and never freed: a call of a small tree would notice either.
  struct Known {
    pybind11::module_ torch = pybind11::module_::import("torch");
    pybind11::handle data_ptr = PyUnicode_InternFromString("data_ptr"),
                     stride = PyUnicode_InternFromString("stride"),
                     dtype = PyUnicode_InternFromString("dtype"), shape = PyUnicode_InternFromString("shape");
    pybind11::object dtypes[5] = {torch.attr("float32"), torch.attr("float64"), torch.attr("float16"),
                                  torch.attr("bfloat16"), torch.attr("bool")};  // as in Dtype
  };

  static const Known& known() {
    static const Known* names = nullptr;  // the GIL guards it
    return *(names ? names : names = new Known);
  }

  static pybind11::object call(pybind11::handle tensor, pybind11::handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr());
    if (!result) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  }

  static Dtype dtype(pybind11::handle tensor) {
    const pybind11::object found = pybind11::getattr(tensor, known().dtype);
    for (const auto& dtype : known().dtypes) {
      if (found.is(dtype)) return Dtype(&dtype - known().dtypes);
    }
    throw pybind11::type_error("the tree kernels cannot read " + std::string(pybind11::str(found)));
  }
};

}  // namespace hrnfast
