// Runs every operator on the CPU's kernel, and tells the tracker what it touched.
#include <ATen/ATen.h>
#include <ATen/NativeFunctions.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "runtime.h"

namespace sim {
namespace {

template <typename Convert>
c10::IValue map_tensors(const c10::IValue& value, Convert convert) {
  if (value.isTensor()) {
    return convert(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    if (list.get(i).isTensor()) {
      list.set(i, convert(list.get(i).toTensor()));
    }
  }
  return list;
}

// One call of an operator, with a CPU twin for each of its tensors.
class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), stack_(stack), first_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    for (size_t i = first_; i < stack_.size(); ++i) {
      convert_argument(stack_[i], op_.schema().arguments()[i - first_]);
    }
    {
      const c10::impl::ExcludeDispatchKeyGuard below_autograd(
          c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
      const auto host = sparse_ ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU;
      op_.redispatchBoxed(c10::DispatchKeySet(host), &stack_);
    }
    follow_resizes();
    for (size_t i = first_; i < stack_.size(); ++i) {
      stack_[i] = map_tensors(stack_[i], [this](const at::Tensor& host) { return result(host); });
    }
    if (launches()) {
      declare_launch();
    }
  }

 private:
  struct Twins {
    at::Tensor device, host;
    Touch how;
  };
  struct StorageTwins {
    c10::Storage device, host;
  };

  const std::string& name() const {
    return op_.schema().name();
  }
  bool only_allocates() const {
    return name() == "aten::empty" || name() == "aten::empty_strided";
  }
  bool launches() const {
    return !makes_view_ && !only_allocates() && name() != "aten::resize_" &&
        name() != "aten::is_set_to";
  }

  void convert_argument(c10::IValue& value, const c10::Argument& declared) {
    const c10::AliasInfo* const alias = declared.alias_info();
    makes_view_ |= alias && !alias->isWrite();
    if (value.isDevice() && value.toDevice().type() == kType) {
      value = c10::Device(at::kCPU);
    }
    const bool indices = value.isList() && !value.isTensorList();
    value = map_tensors(value, [&](const at::Tensor& tensor) {
      has_mask_ |= indices && tensor.defined() && tensor.scalar_type() == at::kBool;
      if (on_device(tensor)) {
        return argument(tensor, alias && alias->isWrite() ? Touch::kWrite : Touch::kRead);
      }
      TORCH_CHECK(
          !tensor.defined() || tensor.dim() == 0 || indices, "sim: ", name(), " got a tensor on ",
          tensor.device());
      return tensor;
    });
  }

  at::Tensor argument(const at::Tensor& tensor, Touch how) {
    for (Twins& known : tensors_) {
      if (known.device.is_same(tensor)) {
        known.how = std::max(known.how, how);
        return known.host;
      }
    }
    if (tensor.is_sparse()) {
      sparse_ = true;
      const at::Tensor host =
          sparse_like(tensor, argument(tensor._indices(), how), argument(tensor._values(), how));
      return tensors_.emplace_back(tensor, host, how).host;
    }
    // One twin for each storage, or views and the kernels' overlap checks would not see it.
    auto storage = std::find_if(storages_.begin(), storages_.end(), [&](const StorageTwins& known) {
      return known.device.is_alias_of(tensor.storage());
    });
    if (storage == storages_.end()) {
      storage = storages_.insert(storage, {tensor.storage(), host_alias(tensor.storage())});
    }
    const at::Tensor host = tensor_over(storage->host, c10::DispatchKey::CPU, tensor);
    return tensors_.emplace_back(tensor, host, how).host;
  }

  static at::Tensor sparse_like(
      const at::Tensor& like, const at::Tensor& indices, const at::Tensor& values) {
    return at::_sparse_coo_tensor_with_dims_and_tensors(
        like.sparse_dim(), like.dense_dim(), like.sizes(), indices, values,
        values.options().layout(at::kSparse), like.is_coalesced());
  }

  void follow_resizes() {
    for (auto& [device, host] : storages_) {
      if (host.data() != device.data()) {
        device.set_data_ptr_noswap(adopt(host));
        device.set_nbytes(host.nbytes());
      }
    }
    for (size_t i = 0, given = tensors_.size(); i < given; ++i) {
      const auto [device, host, how] = tensors_[i];
      if (how == Touch::kWrite && device.is_sparse()) {
        device.unsafeGetTensorImpl()->shallow_copy_from(
            sparse_like(host, result(host._indices()), result(host._values())).getIntrusivePtr());
      } else if (how == Touch::kWrite) {
        device.unsafeGetTensorImpl()->set_sizes_and_strides(
            host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

  at::Tensor result(const at::Tensor& host) {
    if (!host.defined()) {
      return host;
    }
    for (const Twins& known : tensors_) {
      if (known.host.is_same(host)) {
        return known.device;
      }
    }
    if (host.is_sparse()) {
      return sparse_like(host, result(host._indices()), result(host._values()));
    }
    auto storage = std::find_if(storages_.begin(), storages_.end(), [&](const StorageTwins& known) {
      return known.host.is_alias_of(host.storage());
    });
    const bool fresh = storage == storages_.end();
    if (fresh) {
      const size_t bytes = host.storage().nbytes();
      std::fill_n(
          static_cast<char*>(host.storage().mutable_data()), only_allocates() ? bytes : 0, '\xff');
      const c10::Storage device(
          {}, bytes, adopt(host.storage()), c10::GetAllocator(kType), /*resizable=*/true);
      storage = storages_.insert(storage, {device, host.storage()});
    }
    // A view is an inference tensor if its base is, whatever the mode.
    const c10::InferenceMode mode(
        makes_view_ && !tensors_.empty() ? tensors_[0].device.is_inference()
                                         : c10::InferenceMode::is_enabled());
    const at::Tensor device = tensor_over(storage->device, c10::DispatchKey::PrivateUse1, host);
    return tensors_.emplace_back(device, host, fresh ? Touch::kWrite : Touch::kRead).device;
  }

  void declare_launch() const {
    Tracker& tracker = Tracker::get();
    tracker.launch(name());
    for (const Twins& twins : tensors_) {
      if (!twins.device.is_sparse()) {
        tracker.touch(span_of(twins.device), twins.how);
      }
    }
    const bool host_needs_result = name().starts_with("aten::index")
        ? has_mask_
        : op_.hasTag(at::Tag::data_dependent_output) || op_.hasTag(at::Tag::dynamic_output_shape);
    if (host_needs_result) {
      tracker.host_waits(tracker.record(current_stream()), name());
    }
  }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  size_t first_;
  std::vector<Twins> tensors_;
  std::vector<StorageTwins> storages_;
  bool makes_view_ = false, has_mask_ = false, sparse_ = false;
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  HostCall(op, *stack).run();
}

at::Tensor& copy_(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0 || to.is_meta()) {
    return to;
  }
  Tracker& tracker = Tracker::get();
  const bool upload = !on_device(from), download = !on_device(to);
  const Span on_host = upload ? span_of(from) : download ? span_of(to) : Span();
  const bool pinned = on_host.size() > 0 && tracker.is_pinned(on_host.begin);
  if (pinned) {
    tracker.reuse_pinned(on_host, upload ? Touch::kRead : Touch::kWrite);
  }
  {
    const c10::impl::ExcludeDispatchKeyGuard below_autograd(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    host_alias(to).copy_(host_alias(from));
  }
  const char* const name = upload ? "an upload" : download ? "a download" : "aten::copy_";
  tracker.launch(name);
  tracker.touch(upload ? Span() : span_of(from), Touch::kRead);
  tracker.touch(download ? Span() : span_of(to), Touch::kWrite);
  if (pinned && non_blocking) {
    upload ? tracker.start_upload(on_host) : tracker.start_download(on_host);
  } else if (upload && non_blocking) {
    // CUDA may wait before it copies pageable memory, and need not.
    tracker.host_waits(Clock(), "an upload of pageable memory");
  } else if (upload || download) {
    tracker.host_waits(tracker.record(current_stream()), name);
  }
  return to;
}

void record_tensor_on_stream(at::Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data_ptr(), stream);
}

at::Tensor& set_storage(
    at::Tensor& tensor,
    c10::Storage storage,
    int64_t offset,
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides) {
  return at::native::set_storage_cpu_(tensor, std::move(storage), offset, sizes, strides);
}

// Without it, Module.to() makes new Parameters, which lose their attributes and their ties.
bool can_share_an_object(const at::Tensor& a, const at::Tensor& b) {
  return a.layout() == b.layout() && !a.is_meta() && !b.is_meta();
}

// A composite kernel would win over the fallback, and split one launch or call a missing stub.
void prefer_the_host_to_composites(torch::Library& library, c10::DispatchKey host) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    const auto has = [&](c10::DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    const bool composite = has(c10::DispatchKey::CompositeExplicitAutograd) ||
        has(c10::DispatchKey::CompositeExplicitAutogradNonFunctional);
    const bool convolution = host == c10::DispatchKey::CPU && name.overload_name.empty() &&
        (name.name == "aten::convolution" || name.name == "aten::convolution_backward");
    const auto ours = host == c10::DispatchKey::CPU ? c10::DispatchKey::PrivateUse1
                                                    : c10::DispatchKey::SparsePrivateUse1;
    if (name.name.starts_with("aten::") && !has(ours) &&
        ((composite && has(host)) || convolution)) {
      library.impl(
          c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
}

} // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  register_runtime();
  library.impl("copy_", copy_);
  library.impl("record_stream", record_tensor_on_stream);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("_has_compatible_shallow_copy_type", can_share_an_object);
  prefer_the_host_to_composites(library, c10::DispatchKey::CPU);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_share_an_object);
}

TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

// These only put a sparse tensor together or take it apart, on any device.
TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  library.impl("_sparse_coo_tensor_with_dims", at::native::new_with_dims_sparse);
  library.impl(
      "_sparse_coo_tensor_with_dims_and_tensors",
      at::native::new_with_dims_and_tensor_sparse_symint);
  library.impl("empty.memory_format", at::native::empty_sparse_symint);
  library.impl("_indices", at::native::_indices_sparse);
  library.impl("_values", at::native::_values_sparse);
  library.impl("_nnz", at::native::_nnz_sparse);
  library.impl("sparse_dim", at::native::sparse_dim_sparse);
  library.impl("dense_dim", at::native::dense_dim_sparse);
  library.impl("is_coalesced", at::native::is_coalesced_sparse);
  library.impl("_coalesced_", at::native::_coalesced_sparse_);
  library.impl("copy_", at::native::copy_sparse_wrapper_);
  library.impl("copy_sparse_to_sparse_", at::native::copy_sparse_);
  prefer_the_host_to_composites(library, c10::DispatchKey::SparseCPU);
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

// Autocast narrows linear layers only.
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
}

} // namespace sim
