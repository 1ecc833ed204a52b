// Reads a Python sequence of tensors without counting references to them.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

namespace gradbuf {

// Valid while the GIL is held and the list or tuple is unchanged. What is no tensor is undefined.
inline std::vector<const at::Tensor*> borrow_tensors(const pybind11::handle& sequence) {
  static const at::Tensor undefined;
  constexpr Py_ssize_t kAhead = 16;
  TORCH_CHECK_TYPE(PyList_Check(sequence.ptr()) || PyTuple_Check(sequence.ptr()), "not a list");
  PyObject** const items = PySequence_Fast_ITEMS(sequence.ptr());
  const Py_ssize_t size = PySequence_Fast_GET_SIZE(sequence.ptr());
  std::vector<const at::Tensor*> tensors(size);
  for (Py_ssize_t i = 0; i < size; ++i) {
    __builtin_prefetch(items[std::min(i + kAhead, size - 1)]);
    tensors[i] = THPVariable_Check(items[i]) ? &THPVariable_Unpack(items[i]) : &undefined;
  }
  return tensors;
}

} // namespace gradbuf
