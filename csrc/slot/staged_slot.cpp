#include "slot/staged_slot.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

namespace gradbuf {
namespace {

// As autograd lays out the parameter's gradient.
at::TensorGeometry gradient_geometry(const at::Tensor& param) {
  return param.is_non_overlapping_and_dense() ? at::TensorGeometry(param)
                                              : at::TensorGeometry(param.sym_sizes());
}

bool has_geometry(const at::Tensor& tensor, const at::TensorGeometry& geometry) {
  if (tensor.sizes() != geometry.sizes()) {
    return false;
  }
  for (int64_t dim = 0; dim < tensor.dim() && tensor.numel() > 0; ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != geometry.stride(dim)) {
      return false;
    }
  }
  return true;
}

} // namespace

StagedSlot::StagedSlot(std::string name, at::Tensor param)
    : Slot(std::move(name), std::move(param), /*direct=*/false),
      geometry_(gradient_geometry(param_)),
      dtype_(param_.element_size() == 2 ? param_.scalar_type() : at::kFloat) {
  fp32_grad = true;
}

at::Tensor StagedSlot::allocate(const at::Tensor& bucket_shard, int64_t offset) {
  if (!sum.allocated()) {
    geometry_ = gradient_geometry(param_);
  }
  const auto within = [&](int64_t at) { return std::clamp<int64_t>(at, 0, bucket_shard.numel()); };
  sum.allocate_as(bucket_shard.slice(0, within(offset), within(offset + numel())));
  writes.follow(sum.values());
  return writes.main_grad;
}

void StagedSlot::deallocate() {
  Slot::deallocate();
  sharded_grad_.reset();
  held_.reset();
  note_zeroed();
}

void StagedSlot::shard(Shard shard, at::Tensor sharded_grad) {
  shard_ = shard;
  sharded_grad_ = std::move(sharded_grad);
}

const at::Tensor& StagedSlot::extra_to_edit() {
  const c10::InferenceMode writable_later(false);
  extra_ = extra_.defined() ? extra_.to(at::kFloat) : at::zeros({numel()}, sum.values().options());
  return extra_;
}

void StagedSlot::note_event(size_t event) {
  lineage_ = c10::hash_combine(lineage_, event) | 1;
}

void StagedSlot::note_zeroed() {
  extra_.reset();
  lineage_ = 0;
}

void StagedSlot::mark_zeroed() {
  note_zeroed();
  Slot::mark_zeroed();
}

Use StagedSlot::use() const {
  return std::max(Slot::use(), has_own_gradient() ? Use::kLate : Use::kNone);
}

GradStatus StagedSlot::grad_status(bool /*differentiated*/) const {
  return {grad_is_sharded(), has_own_gradient(), has_own_gradient()};
}

bool StagedSlot::needs_sync(LastPass last) const {
  return last == LastPass::kLocal ? has_grad() : has_own_gradient();
}

bool StagedSlot::takes(const at::Tensor& grad) const {
  return is_plain_memory(grad) && grad.device() == sum.values().device() &&
      has_geometry(grad, geometry_);
}

at::Tensor StagedSlot::flattened(const at::Tensor& grad) const {
  at::Tensor dense = grad.detach();
  if (!takes(dense)) {
    // Widening first makes the repeated indices of a sparse gradient add up in fp32.
    const bool strided = dense.layout() == at::kStrided;
    const at::Tensor copy = at::empty_strided(
        geometry_.sizes(), geometry_.strides(),
        sum.values().options().dtype(strided ? dense.scalar_type() : at::kFloat));
    dense = strided ? copy.copy_(dense) : copy.zero_().add_(dense.to(at::kFloat));
  }
  return dense.as_strided({numel()}, {1});
}

void StagedSlot::add_to(at::Tensor& total, const at::Tensor& grad, WriteQueue& queue) const {
  if (!total.defined()) {
    total = grad;
    return;
  }
  queue.retain_for_current_stream(total);
  total = total.to(at::kFloat).add_(grad);
}

void StagedSlot::open(const PassStart& /*start*/, WriteQueue& queue) {
  forget_pass();
  TORCH_CHECK(
      param_.device() == sum.values().device() &&
          (param_.is_non_overlapping_and_dense() ? has_geometry(param_, geometry_)
                                                 : param_.sizes() == geometry_.sizes()),
      "gradbuf: the device, shape or memory format of '", name,
      "' changed after its gradient was sharded. Convert the model before you wrap it.");
  if (!grad_is_sharded()) {
    // Nothing can be derived from a sharded `.grad`, so what replaced it is this rank's own.
    note_zeroed();
    if (sum.state != Accumulator::State::kZero) {
      sum.write({}, Op::kOverwrite, 1, queue);
    }
    if (has_grad()) {
      const c10::InferenceMode writable_later(false);
      queue.retain_for_current_stream(param_.grad());
      extra_ = flattened(param_.grad().detach()).clone();
    }
  }
  // From here on a bucket may add to it, even if the pass then fails.
  sum.state = Accumulator::State::kSum;
  use_ = has_own_gradient() ? Use::kLate : has_grad() ? Use::kUsed : Use::kNone;
  writes.accept_in_pass();
}

void StagedSlot::accumulate(
    const at::Tensor& grad, int64_t /*divisor*/, bool /*stays_local*/, WriteQueue& queue) {
  const at::Tensor flat = flattened(grad);
  // A sum of two, or a gradient of another dtype, would lose bits on a 16-bit wire.
  const bool lossless = dtype_ == at::kFloat || (!held_.defined() && flat.scalar_type() == dtype_);
  add_to(lossless ? held_ : extra_, flat, queue);
  use_ = std::max(use_, lossless ? Use::kUsed : Use::kTooWide);
}

void StagedSlot::hold_late(const at::Tensor& grad, WriteQueue& queue) {
  add_to(extra_, flattened(grad), queue);
  use_ = std::max(use_, Use::kLate);
}

void StagedSlot::publish(bool used, WriteQueue& /*queue*/) {
  // An unfrozen parameter has no sharded `.grad` until a sync has given it a bucket.
  if (used && sharded_grad_.defined()) {
    param_.mutable_grad() = sharded_grad_;
  }
}

void StagedSlot::forget_pass() {
  Slot::forget_pass();
  held_.reset();
}

} // namespace gradbuf
