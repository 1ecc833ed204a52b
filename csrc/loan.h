// Lends a slot's memory to `.grad`.
#pragma once

#include <ATen/ATen.h>

#include <optional>

namespace gradbuf {

// In plain autograd, `saved = p.grad.view(-1); p.grad = None` keeps `saved` intact. So an fp32
// `.grad` has a storage of its own that points into the buffer, and whoever still uses that storage
// when the slot is needed again is moved to a copy.
class Loan {
 public:
  at::Tensor lend(const at::Tensor& view) {
    auto* const buffer = new c10::Storage(view.numel() > 0 ? view.storage() : c10::Storage());
    const auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
    c10::Storage storage(
        c10::Storage::use_byte_size_t(), view.nbytes(),
        c10::DataPtr(view.mutable_data_ptr(), buffer, release, view.device()));
    storage_.emplace(storage.getWeakStorageImpl());
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(view.options().computeDispatchKey()), view.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
    return tensor;
  }

  bool backs(const at::Tensor& tensor) const {
    return storage_ && tensor.storage().unsafeGetStorageImpl() == storage_->_unsafe_get_target();
  }

  void recall(const at::Tensor& view) {
    const auto kept = storage_ ? storage_->lock() : nullptr;
    storage_.reset();
    if (kept && kept->data() == view.const_data_ptr()) {
      const at::Tensor copy = view.clone();
      kept->set_data_ptr_noswap(std::move(copy.storage().mutable_data_ptr()));
    }
  }

 private:
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;
};

} // namespace gradbuf
