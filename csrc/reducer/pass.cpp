#include "reducer/pass.h"

namespace gradbuf {

Pass::Pass(Kind kind, Buffer& buffer, int64_t divisor, bool hooked, bool publishes_grad)
    : kind(kind),
      hooked(hooked),
      buffer_(buffer),
      queue_(buffer.queue),
      divisor_(divisor),
      publishes_grad_(publishes_grad) {
  for (Bucket& bucket : buffer_.buckets) {
    bucket.reopen();
  }
}

void Pass::expect_gradients(bool cautious) {
  opening_task_ = running_task();
  // After earlier nested graphs, each would look ready.
  for (Bucket& bucket : buffer_.buckets) {
    bucket.reopen();
  }
  for (Param& param : buffer_.params) {
    param.forecast.open(running_graph_runs(param.hooks.node()), cautious, param.slot->direct);
    if (param.bucket) {
      param.bucket->count(param.forecast.wait(), +1);
    }
  }
}

Bucket* Pass::accumulate(
    size_t index, const at::Tensor* offered, bool had_gradient, int32_t number) {
  Param& param = buffer_.params[index];
  Slot& slot = *param.slot;
  Bucket* const bucket = param.bucket;
  const bool late = bucket && bucket->launched();
  const bool borrowed = std::exchange(param.gradient_is_borrowed, false);
  queue_.follow_current_stream();
  at::Tensor grad = offered ? slot.adopt(*offered) : slot.unhide_grad();
  TORCH_CHECK(
      grad.defined() || !had_gradient || !slot.param().requires_grad(),
      "gradbuf: a hook removed the .grad of '", slot.name,
      "' before it was reduced. Stepping an optimizer inside backward is not supported.");
  if (slot.direct) {
    TORCH_CHECK(
        !late, "gradbuf: a layer added into the main_grad of '", slot.name,
        "' after its bucket was launched: nested backwards reached it later or more often than "
        "in earlier steps. Use checkpoint(..., use_reentrant=False), or no_sync() and "
        "finish_grad_sync().");
    accept_direct_write(index, had_gradient, grad);
  } else {
    check_direct_write(param);
    TORCH_CHECK(
        had_gradient || !bucket || !publishes_grad_ || !slot.writes.since_idle(),
        undeclared_write(slot));
  }

  if (grad.defined() && slot.holds_gradients()) {
    grad = borrowed ? grad.clone() : grad;
    if (bucket && !late) {
      bucket->pooled += grad.numel();
    }
  }
  if (grad.defined() && late) {
    param.forecast.was_late();
    slot.hold_late(grad, queue_);
  } else if (grad.defined()) {
    slot.accumulate(grad, bucket ? divisor() : 1, kind == Kind::kLocal && !borrowed, queue_);
  }

  const Wait before = param.forecast.wait();
  param.forecast.fire(running_task() == opening_task_);
  if (!bucket || (slot.direct && param.forecast.wait() != Wait::kNo) ||
      ((slot.ever_written_directly || borrowed) && grad.defined())) {
    // A layer's next write may be on another stream, which does not know of our queue.
    queue_.flush();
  }
  if (bucket) {
    bucket->count(before, -1);
    bucket->count(param.forecast.wait(), +1);
    bucket->filled_at = number;
    bucket->held_by = late ? bucket->held_by : index;
  }
  return bucket;
}

// Drops `grad` if it is the layer's placeholder.
void Pass::accept_direct_write(size_t index, bool had_gradient, at::Tensor& grad) {
  Slot& slot = buffer_.slot(index);
  if (!had_gradient) {
    // With no gradient to hand over, autograd has not made this stream wait for the layer's.
    queue_.wait_for_training_stream();
  }
  slot.accept_direct_write();
  const int64_t writes = slot.writes.take_count();
  const bool dummy = buffer_.engine.returned_dummy(index);
  slot.ever_written_directly |= dummy || writes > 0 || !had_gradient;
  if (dummy && grad.defined()) {
    TORCH_CHECK(
        producers_.all_wrote_directly(writes),
        "gradbuf: a fused layer returned a placeholder gradient for '", slot.name,
        "', and autograd has added another operation's gradient to it. Set zero_out_wgrad = True "
        "on a tied weight, so that the placeholder is zeros.");
    grad.reset();
  }
}

std::string Pass::undeclared_write(const Slot& slot) const {
  return c10::str(
      "gradbuf: something wrote to the main_grad of '", slot.name, "' during backward. If its ",
      "layer adds into main_grad itself, ",
      publishes_grad_ ? "name the parameter in direct_grad_params."
                      : "give the parameter grad_added_to_main_grad before wrapping.");
}

void Pass::check_direct_write(Param& param) {
  Slot& slot = *param.slot;
  if (!slot.writes.in_pass() || !slot.sum.allocated()) {
    return;
  }
  TORCH_CHECK(slot.takes_direct_writes(), undeclared_write(slot));
  TORCH_CHECK(
      !param.bucket || !param.bucket->launched(), "gradbuf: the main_grad of '", slot.name,
      "' was written after its bucket was launched. ",
      "A layer must add into main_grad in the backward of a Function that takes the parameter.");
  slot.accept_direct_write();
}

void Pass::check_direct_writes() {
  for (Param& param : buffer_.params) {
    check_direct_write(param);
  }
}

void Pass::prepare(Bucket& bucket, Bucket::State when) {
  queue_.follow_current_stream();
  // All of them first, since two writes to one slot need two launches.
  for (const size_t i : bucket.slots) {
    buffer_.slot(i).sum.merge_now(queue_);
  }
  for (const size_t i : bucket.slots) {
    Slot& slot = *buffer_.params[i].slot;
    if (slot.takes_direct_writes() && slot.writes.in_pass()) {
      slot.accept_direct_write();
    }
    if (when == Bucket::State::kLaunchedAtEnd && buffer_.params[i].forecast.wait() != Wait::kNo) {
      bucket.held_by = i;
    }
    slot.prepare(divisor(), queue_);
  }
  queue_.flush();
}

void Pass::publish(const Use* uses) {
  queue_.flush();
  for (size_t i = 0; i < buffer_.params.size(); ++i) {
    Param& param = buffer_.params[i];
    if (param.slot->sum.allocated()) {
      param.slot->publish((uses ? uses[i] : param.slot->use()) >= Use::kUsed, queue_);
    }
    if (opening_task_ != kNoTask) {
      param.forecast.close();
    }
  }
  queue_.flush();
  buffer_.for_each_allocated([this](Slot& slot) {
    slot.finalize(kind == Kind::kReading ? slot.reduced() : kind == Kind::kSync);
  });
}

} // namespace gradbuf
