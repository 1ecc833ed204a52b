// Makes the fp32 `.grad`s that point into a slot.
#pragma once

#include <ATen/ATen.h>

#include "torch_internals/tensors.h"

namespace gradbuf {

// In plain autograd, `saved = p.grad.view(-1); p.grad = None` keeps `saved` intact. So an fp32
// `.grad` has a storage of its own that points into the buffer, and whoever still uses that storage
// when the slot is needed again is moved to a copy. A storage that nobody uses is used again.
//
// So is the tensor, until Python has seen one: thousands of small allocations that outlive their
// step fragment the heap, which slows down all of autograd. One that Python has seen may carry
// attributes or weak references. Its Python object counts as a user for as long as we keep it.
class GradAlias {
 public:
  at::Tensor make(const at::Tensor& view) {
    if (kept_.defined() && !has_users() && is_as_made(kept_, view)) {
      return kept_;
    }
    kept_.reset();
    if (!storage_ || !storage_.unique() || !covers(*storage_.unsafeGetStorageImpl(), view)) {
      auto* const buffer = new c10::Storage(view.numel() > 0 ? view.storage() : c10::Storage());
      const auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
      storage_ = c10::Storage(
          c10::Storage::use_byte_size_t(), view.nbytes(),
          c10::DataPtr(view.mutable_data_ptr(), buffer, release, view.device()));
      keys_ = c10::DispatchKeySet(view.options().computeDispatchKey());
    }
    at::Tensor tensor =
        at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage_), keys_, view.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
    if (keeps_ && !tensor.is_inference()) {
      kept_ = tensor;
    }
    return tensor;
  }

  bool backs(const at::Tensor& tensor) const {
    return storage_ && tensor.storage().is_alias_of(storage_);
  }

  bool has_users() const {
    return kept_.use_count() > 1 || storage_.use_count() > 1u + (kept_.defined() && backs(kept_));
  }

  void detach_users(const at::Tensor& view) {
    if (!has_users()) {
      return;
    }
    // Dropping a Python object takes the GIL, which must not happen in every step.
    keeps_ = false;
    kept_.reset();
    // The other user may be a Python object that only our reference keeps alive.
    const auto weak = storage_.getWeakStorageImpl();
    storage_ = c10::Storage();
    if (const auto kept = weak.lock(); kept && kept->data() == view.const_data_ptr()) {
      const at::Tensor copy = view.clone();
      kept->set_data_ptr_noswap(std::move(copy.storage().mutable_data_ptr()));
    }
  }

 private:
  static bool covers(const c10::StorageImpl& storage, const at::Tensor& view) {
    return storage.data() == view.const_data_ptr() && storage.nbytes() == view.nbytes();
  }

  // TorchScript and C++ can change a tensor that Python never sees.
  bool is_as_made(const at::Tensor& tensor, const at::Tensor& view) const {
    return is_plain_memory(tensor) && backs(tensor) && tensor.storage_offset() == 0 &&
        covers(*storage_.unsafeGetStorageImpl(), view) && tensor.dtype() == view.dtype() &&
        tensor.sizes() == view.sizes() && tensor.strides() == view.strides() &&
        !tensor.unsafeGetTensorImpl()->autograd_meta();
  }

  // It keeps the buffer alive.
  c10::Storage storage_;
  c10::DispatchKeySet keys_;
  at::Tensor kept_;
  bool keeps_ = true;
};

} // namespace gradbuf
