#include "reducer/buffer.h"

#include <ATen/ATen.h>

#include "torch_internals/prefetch.h"

namespace gradbuf {

std::vector<at::Tensor> Buffer::add_bucket(
    const at::Tensor& flat, const std::vector<size_t>& slots, const std::vector<int64_t>& offsets) {
  TORCH_INTERNAL_ASSERT(!slots.empty() && slots.size() == offsets.size());
  Bucket& bucket = buckets.emplace_back();
  bucket.slots = slots;
  bucket.label = c10::str(
      "gradbuf::bucket ", buckets.size() - 1, " (", slot(slots.front()).name,
      slots.size() > 1 ? " .. " + slot(slots.back()).name : "", ")");
  return refill_bucket(buckets.size() - 1, flat, offsets);
}

std::vector<at::Tensor> Buffer::refill_bucket(
    size_t index, const at::Tensor& flat, const std::vector<int64_t>& offsets) {
  Bucket& bucket = buckets.at(index);
  // A tensor that Python has never seen, so that a Gloo thread can drop it without the GIL.
  const at::Tensor elements = flat.variable_data();
  bucket.flat = flat.is_complex() ? as_real(elements).view({-1}).variable_data() : elements;
  bucket.offsets = offsets;
  std::vector<at::Tensor> main_grads;
  for (size_t i = 0; i < bucket.slots.size(); ++i) {
    main_grads.push_back(slot(bucket.slots[i]).allocate(elements, offsets.at(i)));
    params[bucket.slots[i]].bucket = &bucket;
  }
  return main_grads;
}

void Buffer::allocate_provisionally(size_t index) {
  Slot& slot = *params[index].slot;
  const at::Tensor& param = slot.param();
  if (!params[index].bucket && !slot.sum.allocated() && slot.use() != Use::kNone &&
      (!param.is_complex() || is_wide(slot.sum_dtype()))) {
    const c10::InferenceMode writable_later(false);
    const int64_t numel = slot.holds_gradients() ? 0 : param.numel();
    const at::Tensor memory = at::zeros({numel}, param.options().dtype(slot.sum_dtype()));
    engine.show_main_grad(index, slot.allocate(memory, 0));
  }
}

void Buffer::allocate_unfrozen(const Use* uses, const PassStart& start) {
  std::vector<size_t> slots;
  for (size_t i = 0; i < params.size(); ++i) {
    if (!params[i].bucket && uses[i] != Use::kNone) {
      slots.push_back(i);
    }
  }
  if (slots.empty()) {
    return;
  }
  queue.follow_current_stream();
  queue.flush();
  std::vector<Slot*> unopened;
  for (const size_t i : slots) {
    if (slot(i).sum.allocated()) {
      queue.retain_for_current_stream(slot(i).sum.values());
    } else {
      unopened.push_back(&slot(i));
    }
  }
  engine.allocate(slots);
  for (Slot* slot : unopened) {
    slot->open(start, queue);
    slot->absorb_grad(queue);
  }
}

void Buffer::prefetch_ahead(size_t index, int direction) const {
  const auto ahead = [&](int distance) { return index + distance * direction; };
  if (ahead(6) >= params.size()) {
    return;
  }
  // Each stage follows pointers in what the one before has fetched.
  prefetch_object(params[ahead(6)].slot.get());
  const Param& near = params[ahead(4)];
  near.hooks.prefetch();
  prefetch_metadata(near.slot->param());
  prefetch_metadata(near.slot->sum.values());
  const Slot& next = *params[ahead(2)].slot;
  prefetch_storage(next.sum.values());
  prefetch_autograd_meta(next.param());
}

void Buffer::deallocate() {
  for (Bucket& bucket : buckets) {
    // It may have been allocated on another stream than the one that used it last.
    queue.retain_for_current_stream(bucket.flat);
    bucket.flat.reset();
    for (const size_t i : bucket.slots) {
      slot(i).deallocate();
    }
  }
}

void Buffer::require_memory() {
  if (!buckets.empty() && !buckets.front().flat.defined()) {
    engine.restore_memory();
  }
}

void Buffer::zero() {
  for (const Param& param : params) {
    param.slot->param().mutable_grad().reset();
    param.slot->leaf().mutable_grad().reset();
    param.slot->unshare_old_grad();
    param.slot->mark_zeroed();
    if (!param.bucket && param.slot->sum.allocated()) {
      param.slot->sum.values().zero_();
    }
  }
  renew_sharded_grads();
  for (const Bucket& bucket : buckets) {
    if (bucket.flat.defined() && bucket.flat.is_cpu() && !is_wide(bucket.flat.scalar_type())) {
      // Its streaming stores take half the time of zero_().
      CpuKernel(best_isa()).run(Write{bucket.flat, {}, Op::kOverwrite, 1});
    } else if (bucket.flat.defined()) {
      bucket.flat.zero_();
    }
  }
}

void Buffer::close() {
  deallocate();
  for (Param& param : params) {
    param.hooks.detach(param.slot->leaf());
    param.slot->close();
  }
  std::fill(buckets.begin(), buckets.end(), Bucket());
  engine = {};
}

void Buffer::renew_sharded_grads() {
  std::vector<size_t> taken_away;
  for (size_t i = 0; i < params.size(); ++i) {
    if (params[i].slot->sharded_grad_taken_away()) {
      taken_away.push_back(i);
    }
  }
  if (!taken_away.empty()) {
    engine.renew_sharded_grads(taken_away);
  }
}

std::shared_ptr<c10d::GradBucket> Buffer::grad_bucket(size_t index) const {
  const at::Tensor& flat = buckets[index].flat;
  std::vector<size_t> offsets, lengths;
  std::vector<c10::IntArrayRef> sizes;
  std::vector<at::Tensor> tensors;
  for (const size_t i : buckets[index].slots) {
    const at::Tensor& reals = slot(i).sum.reals();
    offsets.push_back(reals.storage_offset() - flat.storage_offset());
    lengths.push_back(reals.numel());
    sizes.push_back(slot(i).param().is_complex() ? reals.sizes() : slot(i).param().sizes());
    tensors.push_back(slot(i).param());
  }
  return std::make_shared<c10d::GradBucket>(
      index, buckets.size(), flat.variable_data(), offsets, lengths, sizes, tensors, std::nullopt);
}

} // namespace gradbuf
