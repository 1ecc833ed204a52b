// Binds what a step asks of its lists of tensors, where Python would spend longer on each tensor
// than the kernels do.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "python/callbacks.h"
#include "torch_internals/prefetch.h"
#include "torch_internals/python_tensors.h"

namespace gradbuf {

// Reads none of the items.
inline bool same_objects(const py::object& iterable, const py::list& right) {
  const py::list left(iterable);
  PyObject** const items = PySequence_Fast_ITEMS(left.ptr());
  return left.size() == right.size() &&
      std::equal(items, items + left.size(), PySequence_Fast_ITEMS(right.ptr()));
}

// `[mapping[key] for key in keys]`, without the call into Python that a tensor's hash is.
inline py::list values_at(const py::object& mapping, const py::list& keys) {
  ska::flat_hash_map<PyObject*, py::object> by_identity;
  if (PyDict_Check(mapping.ptr()) &&
      Py_TYPE(mapping.ptr())->tp_as_mapping->mp_subscript ==
          PyDict_Type.tp_as_mapping->mp_subscript) {
    by_identity.reserve(PyDict_Size(mapping.ptr()));
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(mapping.ptr(), &at, &key, &value);) {
      by_identity.emplace(key, py::reinterpret_borrow<py::object>(value));
    }
  }
  py::list values;
  for (const py::handle key : keys) {
    const auto found = by_identity.find(key.ptr());
    values.append(found == by_identity.end() ? py::object(mapping[key]) : found->second);
  }
  return values;
}

// `[found.get(key, default) for found, default in zip(dicts, defaults)]`, or with None for each.
inline py::list entries(
    const py::list& dicts, const py::str& key, const std::optional<py::list>& defaults) {
  const size_t size = dicts.size();
  TORCH_INTERNAL_ASSERT(!defaults || defaults->size() == size);
  PyObject** const items = PySequence_Fast_ITEMS(dicts.ptr());
  if (!std::all_of(items, items + size, [](PyObject* item) { return PyDict_CheckExact(item); })) {
    py::list values;
    for (size_t i = 0; i < size; ++i) {
      values.append(dicts[i].attr("get")(key, defaults ? py::object((*defaults)[i]) : py::none()));
    }
    return values;
  }
  std::vector<PyObject*> found(size);
  for (size_t i = 0; i < size; ++i) {
    prefetch_bytes(reinterpret_cast<PyDictObject*>(items[std::min(i + 8, size - 1)])->ma_keys, 128);
    found[i] = PyDict_GetItem(items[i], key.ptr());
    found[i] = found[i] ? found[i] : defaults ? PyList_GET_ITEM(defaults->ptr(), i) : Py_None;
  }
  py::list values(size);
  for (size_t i = 0; i < size; ++i) {
    __builtin_prefetch(found[std::min(i + 16, size - 1)]);
    PyList_SET_ITEM(values.ptr(), i, Py_NewRef(found[i]));
  }
  return values;
}

// Equal for as long as each tensor has the same address, dtype and strides.
inline py::bytes placements(py::handle sequence) {
  const std::vector<const at::Tensor*> tensors = borrow_tensors(sequence);
  std::vector<int64_t> cells;
  for (size_t i = 0; i < tensors.size(); ++i) {
    prefetch_after(i, tensors);
    const at::Tensor& tensor = *tensors[i];
    cells.push_back(reinterpret_cast<int64_t>(tensor.const_data_ptr()));
    cells.push_back(static_cast<int64_t>(tensor.scalar_type()));
    cells.push_back(tensor.dim());
    cells.insert(cells.end(), tensor.strides().begin(), tensor.strides().end());
  }
  return {reinterpret_cast<const char*>(cells.data()), cells.size() * sizeof(int64_t)};
}

// By parameter, whether a step updates it. Python's own `.grad` would make an object for each.
inline py::bytes have_grads(py::handle params, bool or_trainable) {
  std::string flags;
  for (const at::Tensor* param : borrow_tensors(params)) {
    flags.push_back(param->grad().defined() || (or_trainable && param->requires_grad()));
  }
  return flags;
}

inline void bind_lists(py::module_& module) {
  module.def("same_objects", &same_objects);
  module.def("values_at", &values_at);
  module.def("entries", &entries);
  module.def("placements", &placements);
  module.def("have_grads", &have_grads);
}

} // namespace gradbuf
