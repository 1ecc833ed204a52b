// A reducer during backward: gradients go into their slots, and buckets fill.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "reducer.h"

namespace gradbuf {
namespace {

std::string undeclared_write(const Slot& slot) {
  return c10::str(
      "gradbuf: something wrote to the main_grad of '", slot.name(), "' during backward. If its ",
      "layer adds into main_grad itself, ",
      slot.main_grad_rules() ? "give the parameter grad_added_to_main_grad before wrapping."
                             : "name the parameter in direct_grad_params.");
}

} // namespace

at::ScalarType Reducer::grad_dtype(size_t slot) const {
  const at::Tensor& param = slots_[slot].param();
  return slots_[slot].fp32_grad() ? at::kFloat : param.grad_dtype().value_or(param.scalar_type());
}

// A newly unfrozen parameter sums in memory of its own until the ranks agree on a bucket for it.
void Reducer::place_provisionally(size_t index) {
  Slot& slot = slots_[index];
  const at::Tensor& param = slot.param();
  if (!slot.placed() && !bucket_of_[index] && slot.use() != Use::kNone && !param.is_complex()) {
    const c10::InferenceMode writable_later(false);
    const at::Tensor memory = at::zeros({param.numel()}, param.options().dtype(at::kFloat));
    host_->show_main_grad(index, slot.place(memory, 0));
  }
}

bool Reducer::accumulates_in_running_graph() const {
  return running_graph_accumulates_all() ||
      std::any_of(taps_.begin(), taps_.end(), [](const Tap& tap) { return tap.named_as_input(); });
}

bool Reducer::in_running_graph() const {
  if (marks_.sync_in_running_graph().has_value()) {
    return accumulates_in_running_graph();
  }
  return std::any_of(taps_.begin(), taps_.end(), [](const Tap& tap) { return tap.announced(); });
}

void Reducer::open(Pass pass, bool before_any_layer) {
  queue_.follow_current_stream();
  require_memory();
  launches_at_open_ = queue_.launches();
  opening_task_ = -1;
  tap_parameters();
  const bool was_unsynced = std::exchange(window_, Window::kEmpty) == Window::kUnsynced;
  counts_next_zeroing_ = true;
  retire_kept_stand_ins();
  // Opening a slot forgets whether its `.grad` is the result of a sync.
  std::vector<size_t> means;
  for (size_t i = 0; i < slots_.size() && joining != Joining::kNo; ++i) {
    if (slots_[i].reduced() && slots_[i].has_grad() && !slots_[i].grad_is_new(differentiated_)) {
      means.push_back(i);
    }
  }
  // First for all slots: one parameter's old `.grad` may have been handed to another.
  for (Slot& slot : slots_) {
    slot.unshare_old_grad();
  }
  for (size_t i = 0; i < slots_.size(); ++i) {
    place_provisionally(i);
    if (slots_[i].placed()) {
      const Shares shares = pass == Pass::kReading ? Shares() : shares_;
      slots_[i].open(queue_, before_any_layer, shares, differentiated_);
    }
  }
  queue_.flush();
  if (pass != Pass::kReading) {
    for (Slot& slot : slots_) {
      slot.resume_sum(shares_, queue_);
    }
    queue_.flush();
  }
  if (truth_ == Truth::kMainGrad) {
    for (Slot& slot : slots_) {
      slot.absorb_grad(queue_);
    }
    queue_.flush();
  }
  if (joining != Joining::kNo && !was_unsynced) {
    carried_.remember(slots_, means);
  } else if (joining != Joining::kNo) {
    carried_.drop_zeroed(slots_);
  } else {
    carried_.clear();
  }
  for (Bucket& bucket : buckets_) {
    bucket.reopen();
  }
  pass_ = pass;
  ++passes_;
}

void Reducer::expect_gradients(bool cautious) {
  opening_task_ = torch::autograd::get_current_graph_task_id();
  for (size_t i = 0; i < slots_.size(); ++i) {
    forecasts_[i].open(taps_[i].announced(), cautious, slots_[i].direct());
    if (bucket_of_[i]) {
      bucket_of_[i]->count(forecasts_[i].wait(), +1);
    }
  }
}

void Reducer::open_for_backward() {
  refuse_capture();
  ++backwards_;
  // As with torch's DDP, the forward decides. Without one, and as with Megatron's, the flag does as
  // it is now.
  const std::optional<bool> forward = marks_.sync_in_running_graph();
  flag_decides_ = truth_ != Truth::kGrad || !forward.has_value();
  asked_task_ = torch::autograd::get_current_graph_task_id();
  const bool asked = flag_decides_ ? require_sync.load() : *forward;
  const bool sync = sync_next_backward.exchange(false) || asked;
  open(sync ? Pass::kSync : Pass::kLocal, forward.has_value());
  // Without the wrapper's outputs in it, this graph may itself be a nested one.
  expect_gradients(!has_history_ && (!forward.has_value() || running_graph_may_nest()));
}

// Gradient caching replays chunks by nested backwards inside one hook, and only the last is outside
// no_sync(). They are all one pass, which the first of them opened.
bool Reducer::sync_if_nested_graph_asks() {
  const int task = torch::autograd::get_current_graph_task_id();
  if (pass_ != Pass::kLocal || std::exchange(asked_task_, task) == task) {
    return false;
  }
  // A checkpointed region has no marks, and the flag must not overrule the forward around it.
  const std::optional<bool> forward = marks_.sync_in_running_graph();
  if (!(truth_ == Truth::kGrad && forward.has_value() ? *forward : flag_decides_ && require_sync)) {
    return false;
  }
  pass_ = Pass::kSync;
  // No bucket has left, and each would look full from the earlier graphs.
  for (Bucket& bucket : buckets_) {
    bucket.reopen();
  }
  expect_gradients(!has_history_ && (!forward.has_value() || running_graph_may_nest()));
  return true;
}

void Reducer::join_round(bool in_backward) {
  if (pass_ == Pass::kNone) {
    open(Pass::kSync, /*before_any_layer=*/true);
    if (in_backward) {
      expect_gradients(!has_history_ && running_graph_may_nest());
    }
  }
  pass_ = Pass::kSync;
}

void Reducer::join_to_abort() {
  if (pass_ != Pass::kSync) {
    // Zeroing first leaves nothing in `.grad` for the pass to object to.
    zero();
    join_round(/*in_backward=*/false);
  }
}

void Reducer::before_accumulate(size_t index) {
  if (slots_[index].placed()) {
    slots_[index].hide_grad();
  }
}

Bucket* Reducer::after_accumulate(size_t index, bool had_gradient, int32_t clock) {
  Slot& slot = slots_[index];
  if (!slot.placed()) {
    return nullptr;
  }
  queue_.follow_current_stream();
  slot.last_backward = backwards_;
  at::Tensor grad = slot.unhide_grad(grad_dtype(index) != at::kFloat);
  TORCH_CHECK(
      grad.defined() || !had_gradient || !slot.param().requires_grad(),
      "gradbuf: a hook removed the .grad of '", slot.name(),
      "' before it was reduced. Stepping an optimizer inside backward is not supported.");
  if (!bucket_of_[index]) {
    slot.direct() ? take_direct_write(index, had_gradient, grad) : check_direct_write(index);
    if (grad.defined()) {
      slot.take(grad, 1, queue_);
      queue_.flush();
    }
    forecasts_[index].fire(torch::autograd::get_current_graph_task_id() == opening_task_);
    return nullptr;
  }
  Bucket& bucket = *bucket_of_[index];
  if (slot.direct()) {
    TORCH_CHECK(
        !bucket.left(), "gradbuf: a layer added into the main_grad of '", slot.name(),
        "' after its bucket had left: nested backwards reached it later or more often than in "
        "earlier steps. Use checkpoint(..., use_reentrant=False), or no_sync() and "
        "finish_grad_sync().");
    take_direct_write(index, had_gradient, grad);
  } else {
    check_direct_write(index);
    TORCH_CHECK(
        had_gradient || slot.main_grad_rules() || !slot.written_since_settled(),
        undeclared_write(slot));
  }

  Forecast& forecast = forecasts_[index];
  if (grad.defined() && bucket.left()) {
    forecast.was_late();
    slot.hold_late(grad, queue_);
  } else if (grad.defined()) {
    slot.take(grad, divisor(), queue_);
  }
  if (slot.direct()) {
    // The layer's next write may be on another stream, which does not know of our queue.
    queue_.flush();
  }

  const Wait before = forecast.wait();
  forecast.fire(torch::autograd::get_current_graph_task_id() == opening_task_);
  bucket.count(before, -1);
  bucket.count(forecast.wait(), +1);
  bucket.filled_at = clock;
  if (!bucket.left()) {
    bucket.held_by = index;
  }
  return &bucket;
}

// Drops `grad` if it is the layer's placeholder.
void Reducer::take_direct_write(size_t index, bool had_gradient, at::Tensor& grad) {
  if (!had_gradient) {
    // With no gradient to hand over, autograd has not made this stream wait for the layer's.
    queue_.wait_for_training_stream();
  }
  slots_[index].take_direct_write();
  const int64_t writes = slots_[index].take_write_count();
  if (host_->returned_dummy(index) && grad.defined()) {
    TORCH_CHECK(
        feeders_.all_wrote_directly(writes),
        "gradbuf: a fused layer returned a placeholder gradient for '", slots_[index].name(),
        "', and autograd has added another operation's gradient to it. Set zero_out_wgrad = True "
        "on a tied weight, so that the placeholder is zeros.");
    grad.reset();
  }
}

void Reducer::put_back_grads_hidden_by(int task) {
  for (Slot& slot : slots_) {
    slot.put_back_grad_hidden_by(task);
  }
}

void Reducer::check_direct_write(size_t index) {
  Slot& slot = slots_[index];
  if (!slot.written_since_open()) {
    return;
  }
  TORCH_CHECK(slot.takes_direct_writes(), undeclared_write(slot));
  TORCH_CHECK(
      !bucket_of_[index] || !bucket_of_[index]->left(), "gradbuf: the main_grad of '", slot.name(),
      "' was written after its bucket had left. ",
      "A layer must add into main_grad in the backward of a Function that takes the parameter.");
  slot.take_direct_write();
}

void Reducer::check_direct_writes() {
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].placed()) {
      check_direct_write(i);
    }
  }
}

void Reducer::close_locally() {
  if (life_ != Life::kLive) {
    return abandon_pass();
  }
  queue_.follow_current_stream();
  for (Slot& slot : slots_) {
    if (slot.placed()) {
      slot.zero_if_stale(queue_);
    }
  }
  publish([this](size_t i) { return slots_[i].use() >= Use::kUsed; });
}

// By Note [.grad is the truth], no slot needs to be undone.
void Reducer::abandon_pass() {
  queue_.drop();
  late_.reset();
  if (pass_ != Pass::kNone) {
    window_ = Window::kUnsynced;
  }
  for (Slot& slot : slots_) {
    slot.forget();
  }
  pass_ = Pass::kNone;
}

} // namespace gradbuf
