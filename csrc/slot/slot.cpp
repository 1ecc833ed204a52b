#include "slot/slot.h"

#include <ATen/ATen.h>

#include "torch_internals/prefetch.h"

namespace gradbuf {

Use Slot::use() const {
  if (use_ >= Use::kUsed) {
    return use_;
  }
  if (has_grad() || used_earlier_) {
    return Use::kUsed;
  }
  return sum.allocated() || param_.requires_grad() ? Use::kTrainable : Use::kNone;
}

at::ScalarType Slot::grad_dtype() const {
  return fp32_grad ? at::kFloat : param_.grad_dtype().value_or(param_.scalar_type());
}

at::Tensor Slot::allocate(const at::Tensor& bucket, int64_t offset) {
  sum.allocate(bucket, offset, param_);
  writes.follow(sum.values());
  return writes.main_grad;
}

void Slot::deallocate() {
  sum.deallocate();
  writes.main_grad.reset();
}

void Slot::close() {
  deallocate();
  param_.reset();
  outer.reset();
}

void Slot::forget_pass() {
  use_ = Use::kNone;
  put_back_grad_hidden_by(hidden_by_);
  sum.forget_pass();
}

void Slot::mark_zeroed() {
  finalize(/*reduced=*/false);
  used_earlier_ = false;
  sum.state = Accumulator::State::kZero;
}

void Slot::finalize(bool reduced) {
  forget_pass();
  reduced_ = reduced;
  writes.accept_while_idle();
}

// A real slot would drop the imaginary parts.
void Slot::check_not_turned_complex() const {
  TORCH_CHECK(
      !param_.is_complex() || sum.values().is_complex() || !leaf().requires_grad(), "gradbuf: '",
      name, "' has become complex, and its main_grad is real. Convert the model before wrapping ",
      "it, or wrap it again.");
}

void Slot::follow_param(WriteQueue& queue) {
  const at::Tensor& values = sum.values();
  TORCH_CHECK(
      param_.device() == values.device() && param_.sizes() == values.sizes(), "gradbuf: '", name,
      "' is now ", param_.sizes(), " on ", param_.device(), " but its main_grad is ",
      values.sizes(), " on ", values.device(),
      ". Move or resize the model before wrapping it, or wrap it again.");
  if (param_.is_non_overlapping_and_dense() && !same_layout(param_, values)) {
    TORCH_CHECK(
        !shard_, "gradbuf: the memory format of '", name,
        "' changed after it was sharded. Convert the model before building the optimizer.");
    queue.flush();
    if (at::Tensor& grad = param_.mutable_grad(); sum.backs(grad)) {
      grad = grad.clone();
    }
    unshare_old_grad();
    const at::Tensor kept = values.clone();
    set_layout(values, param_);
    set_layout(writes.main_grad, param_);
    values.copy_(kept);
  }
}

bool Slot::needs_resuming(Averaging averaging) const {
  const Result valid = reduced_ ? result() : Result::kNone;
  return valid != Result::kNone &&
      (averaging.divisor != averaging.ranks || (valid == Result::kShard && averaging.ranks != 1));
}

void Slot::resume_sum(Averaging averaging, WriteQueue& queue) {
  if (needs_resuming(averaging)) {
    sum.undo_sync(averaging, result() == Result::kShard ? &*shard_ : nullptr, queue);
  }
}

// With `.grad` in place, AccumulateGrad would add into a bucket that may be in flight.
void Slot::hide_grad() {
  // For accumulate(), which follows AccumulateGrad.
  prefetch_metadata(sum.values());
  hidden_grad_ = std::move(param_.mutable_grad());
  hidden_by_ = running_task();
  if (outer) {
    outer->hide_grad();
  }
}

void Slot::put_back_grad_hidden_by(int task) {
  if (outer && hidden_by_ == task) {
    outer->put_back_grad();
  }
  if (hidden_grad_.defined() && hidden_by_ == task) {
    param_.mutable_grad() = std::exchange(hidden_grad_, at::Tensor());
  }
}

at::Tensor Slot::unhide_grad() {
  at::Tensor grad = std::exchange(param_.mutable_grad(), std::exchange(hidden_grad_, at::Tensor()));
  return keeps_gradient() ? param_.mutable_grad() = grad : grad;
}

at::Tensor Slot::adopt(const at::Tensor& grad) {
  // An alias, since a view would keep its base, which is one more user of the memory.
  return keeps_gradient() ? param_.mutable_grad() = independent_alias(grad) : grad;
}

void Slot::accept_direct_write() {
  sum.state = Accumulator::State::kSum;
  use_ = Use::kUsed;
  writes.accept_in_pass();
}

void Slot::accumulate(
    const at::Tensor& grad, int64_t divisor, bool stays_local, WriteQueue& queue) {
  if (grad.requires_grad()) {
    track_graph(grad);
  }
  if (direct) {
    // The layer may add again, undivided, until the bucket is launched.
    sum.state = Accumulator::State::kSum;
  }
  sum.add(grad, direct ? 1 : divisor, stays_local && !direct, queue);
  use_ = Use::kUsed;
}

void Slot::hold_late(const at::Tensor& grad, WriteQueue& queue) {
  if (grad.requires_grad()) {
    track_graph(grad);
  }
  sum.hold_late(grad, queue);
  use_ = Use::kLate;
}

} // namespace gradbuf
