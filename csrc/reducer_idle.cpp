// A reducer's life, and what it does between backward passes.
#include <ATen/ATen.h>

#include <algorithm>

#include "reducer.h"

namespace gradbuf {

Reducer::Reducer(
    std::vector<Slot> slots,
    Truth truth,
    int64_t divisor,
    at::ScalarType wire,
    at::Device device,
    std::shared_ptr<Kernel> kernel,
    std::unique_ptr<WrapperHost> host)
    : slots_(std::move(slots)),
      truth_(truth),
      taps_(slots_.size()),
      forecasts_(slots_.size()),
      bucket_of_(slots_.size()),
      shares_{1, divisor},
      wire_(wire),
      queue_(std::move(kernel), device),
      host_(std::move(host)) {}

std::vector<at::Tensor> Reducer::add_bucket(
    const at::Tensor& flat, const std::vector<size_t>& slots, const std::vector<int64_t>& offsets) {
  TORCH_INTERNAL_ASSERT(!slots.empty() && slots.size() == offsets.size());
  Bucket& bucket = buckets_.emplace_back();
  bucket.slots = slots;
  bucket.label = c10::str(
      "gradbuf::bucket ", buckets_.size() - 1, " (", slots_.at(slots.front()).name(),
      slots.size() > 1 ? " .. " + slots_.at(slots.back()).name() : "", ")");
  return refill_bucket(buckets_.size() - 1, flat, offsets);
}

std::vector<at::Tensor> Reducer::refill_bucket(
    size_t index, const at::Tensor& flat, const std::vector<int64_t>& offsets) {
  Bucket& bucket = buckets_.at(index);
  // A tensor that Python has never seen, so that a Gloo thread can drop it without the GIL.
  bucket.flat = flat.variable_data();
  std::vector<at::Tensor> main_grads;
  for (size_t i = 0; i < bucket.slots.size(); ++i) {
    main_grads.push_back(slots_.at(bucket.slots[i]).place(bucket.flat, offsets.at(i)));
    bucket_of_[bucket.slots[i]] = &bucket;
  }
  return main_grads;
}

void Reducer::drop_memory() {
  zero();
  for (Bucket& bucket : buckets_) {
    queue_.retain_for_current_stream(bucket.flat);
    bucket.flat.reset();
    for (const size_t i : bucket.slots) {
      slots_[i].drop_memory();
    }
  }
}

void Reducer::require_memory() {
  if (!buckets_.empty() && !buckets_.front().flat.defined()) {
    host_->restore_memory();
  }
}

void Reducer::attach(Route route, int world) {
  route_ = std::move(route);
  shares_.ranks = world;
  queue_.follow_current_stream();
  tap_parameters();
}

void Reducer::tap_parameters() {
  for (size_t i = 0; i < slots_.size(); ++i) {
    taps_[i].attach(slots_[i].param(), route_, i);
  }
}

void Reducer::release() {
  life_ = Life::kReleased;
  abandon_pass();
  for (size_t i = 0; i < slots_.size(); ++i) {
    taps_[i].detach(slots_[i].param());
    slots_[i].release();
  }
  for (Bucket& bucket : buckets_) {
    // The buffer may have been allocated on another stream than the one that used it last.
    queue_.retain_for_current_stream(bucket.flat);
    bucket = Bucket();
  }
  carried_.clear();
  host_.reset();
}

void Reducer::retire_kept_stand_ins() {
  std::vector<size_t> taken_away;
  for (size_t i = 0; i < slots_.size() && sharded; ++i) {
    if (slots_[i].stand_in_taken_away()) {
      taken_away.push_back(i);
    }
  }
  if (!taken_away.empty()) {
    host_->renew_stand_ins(taken_away);
  }
}

// A replay would run none of our hooks, and would read tables that have been freed.
void Reducer::refuse_capture() const {
  if (!queue_.device().is_cpu()) {
    host_->refuse_capture();
  }
}

bool Reducer::trainable() const {
  return std::any_of(
      slots_.begin(), slots_.end(), [](const Slot& slot) { return slot.param().requires_grad(); });
}

bool Reducer::has_unsynced_gradients() const {
  if (truth_ == Truth::kMainGrad) {
    // Anything may have been written since the zeroing, with no backward.
    return window_ != Window::kSynced;
  }
  return std::any_of(slots_.begin(), slots_.end(), [this](const Slot& slot) {
    return window_ == Window::kUnsynced ? slot.has_grad()
                                        : slot.grad_replaced() || slot.grad_edited_around_forward();
  });
}

Reducer::Grads Reducer::grads(const std::vector<size_t>& slots) const {
  Grads grads{window_ == Window::kUnsynced};
  for (const size_t i : slots) {
    if (const Slot& slot = slots_.at(i); slot.has_grad()) {
      grads.present = true;
      grads.changed |= slot.grad_replaced() || slot.grad_edited();
      grads.assigned |=
          slot.grad_is_new(differentiated_) || !(slot.published() || grads.left_local);
    }
  }
  return grads;
}

// A layer may add into such a parameter's `main_grad` before any hook of ours has run.
void Reducer::place_unfrozen_writers() {
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].direct() || truth_ == Truth::kMainGrad) {
      place_provisionally(i);
    }
  }
}

void Reducer::prepare_forward() {
  refuse_capture();
  sync_next_backward = false;
  queue_.follow_training_stream();
  require_memory();
  retire_kept_stand_ins();
  tap_parameters();
  place_unfrozen_writers();
  for (Slot& slot : slots_) {
    slot.prepare_for_writers(queue_, /*stepped=*/passes_at_update_ == passes_);
  }
  queue_.flush();
}

void Reducer::mark_output(const at::Tensor& output, bool sync) {
  marks_.add(output, sync, route_);
}

void Reducer::catch_up_with_grad() {
  if (truth_ == Truth::kGrad) {
    open(Pass::kReading, /*before_any_layer=*/true);
    close_locally();
  }
}

void Reducer::resume_local_sums() {
  if (window_ != Window::kUnsynced) {
    open(Pass::kLocal, /*before_any_layer=*/true);
    close_locally();
  }
}

void Reducer::zero() {
  abandon_pass();
  if (life_ != Life::kLive) {
    return;
  }
  queue_.follow_training_stream();
  zeroings_ += truth_ == Truth::kMainGrad && counts_next_zeroing_ && window_ != Window::kEmpty;
  window_ = Window::kEmpty;
  place_unfrozen_writers();
  carried_.clear();
  for (Slot& slot : slots_) {
    slot.param().mutable_grad().reset();
    slot.unshare_old_grad();
    slot.mark_zeroed();
  }
  retire_kept_stand_ins();
  for (const Bucket& bucket : buckets_) {
    if (bucket.flat.defined() && bucket.flat.is_cpu()) {
      // Its streaming stores take half the time of zero_().
      CpuKernel(best_isa()).run(Write{bucket.flat, {}, Op::kOverwrite, 1});
    } else if (bucket.flat.defined()) {
      bucket.flat.zero_();
    }
  }
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].placed() && !bucket_of_[i]) {
      slots_[i].view().zero_();
    }
  }
}

} // namespace gradbuf
