#include "slot/grad_slot.h"

namespace gradbuf {

using State = Accumulator::State;

GradForm& GradSlot::choose_form() {
  if (sharded_.tensor.defined()) {
    return sharded_;
  }
  if (differentiable_.local_sum.defined()) {
    return differentiable_;
  }
  if (grad_dtype() == sum.values().scalar_type()) {
    return alias_;
  }
  return cast_;
}

at::Tensor GradSlot::allocate(const at::Tensor& bucket, int64_t offset) {
  alias_ = {};
  return Slot::allocate(bucket, offset);
}

void GradSlot::deallocate() {
  Slot::deallocate();
  alias_ = {};
  sharded_ = {};
}

void GradSlot::shard(Shard shard, at::Tensor sharded_grad) {
  shard_ = shard;
  sharded_.tensor = std::move(sharded_grad);
  fp32_grad = true;
}

// What is added to a sharded `.grad` opens a pass at once, so its edits never count here.
bool GradSlot::grad_is_new(bool differentiated) const {
  const at::Tensor& grad = param_.grad();
  const bool editable = published_ && !grad_is_sharded();
  if (differentiated) {
    return grad_replaced() || (editable && published_->edited_before_and_after_forward(grad));
  }
  return (published_ && reduced_ && published_->assigned_anew(grad)) ||
      (editable && published_->refilled(grad));
}

GradStatus GradSlot::grad_status(bool differentiated) const {
  const bool edited = published_ && published_->edited(param_.grad());
  return {published_.has_value(), grad_replaced() || edited, grad_is_new(differentiated)};
}

bool GradSlot::needs_sync(LastPass last) const {
  return last == LastPass::kLocal ? has_grad() : grad_is_new(/*differentiated=*/true);
}

Slot::Result GradSlot::result() const {
  if (grad_is_sharded()) {
    return Result::kShard;
  }
  // Nothing can be derived from a sharded `.grad`, so what replaced it is this rank's own gradient.
  return grad_replaced() ? Result::kNone : Result::kWhole;
}

bool GradSlot::is_up_to_date() const {
  if (!sum.allocated()) {
    return use() == Use::kNone;
  }
  const at::Tensor &values = sum.values(), &grad = param_.grad();
  if (outer || writes.since_idle() || param_.is_complex() || param_.device() != values.device() ||
      !same_layout(param_, values)) {
    return false;
  }
  if (!grad.defined()) {
    return !published_ && sum.state == State::kZero && !alias_.alias.has_users();
  }
  if (!published_ || !published_->untouched(grad) || grad.requires_grad()) {
    return false;
  }
  if (sharded_.tensor.defined()) {
    return grad_is_sharded() && !alias_.alias.has_users();
  }
  return form_ == &alias_ && grad_dtype() == values.scalar_type() && sum.backs(grad) &&
      alias_.alias.backs(grad);
}

void GradSlot::unshare_old_grad() {
  if (sum.allocated() && !(grad_is_view() && alias_.alias.backs(param_.grad()))) {
    alias_.alias.detach_users(sum.values());
  }
}

void GradSlot::before_forward(bool stepped, WriteQueue& queue) {
  if (published_) {
    published_->note_forward(param_.grad(), reduced_, stepped);
  }
  if (!has_grad() && (sum.state != State::kZero || writes.since_idle())) {
    sum.state = State::kStale;
    if (direct) {
      unshare_old_grad();
      sum.zero_if_stale(queue);
    }
  }
  // An edit of main_grad that a surviving copy does not show is still to be read by open().
  if (!(has_grad() && form_ && form_->is_copy())) {
    writes.accept_while_idle();
  }
}

void GradSlot::open(const PassStart& start, WriteQueue& queue) {
  forget_pass();
  const auto [ranks, divisor] = start.averaging;
  reduced_ = reduced_ && has_grad() && !grad_is_new(/*differentiated=*/false);
  TORCH_CHECK(
      !reduced_ || divisor == ranks || sharded_.tensor.defined() ||
          !(grad_replaced() || grad_is_new(start.differentiated)),
      "gradbuf: the .grad of the expert '", name,
      "' was replaced or refilled after a sync, and may be either "
      "this rank's gradient or the mean, which differ in scale. Edit the mean in place, or call "
      "zero_grad_buffer() before you assign a gradient.");
  use_ = has_grad() ? Use::kUsed : Use::kNone;
  follow_param(queue);
  if (direct) {
    const bool current = has_grad() ? grad_is_view() : sum.state == State::kZero;
    TORCH_CHECK(
        (current && !needs_resuming(start.averaging)) ||
            (start.before_any_layer && !writes.since_idle()),
        "gradbuf: a layer may already have added into the main_grad of '", name,
        "', which was still to be zeroed or updated from .grad. Run the forward pass through the "
        "wrapper, or call zero_grad_buffer() before it.");
    if (writes.since_idle()) {
      use_ = Use::kUsed;
    }
    if (!current) {
      read_grad(/*may_merge_later=*/false, queue);
      sum.zero_if_stale(queue);
    }
    sum.state = use_ == Use::kUsed ? State::kSum : State::kZero;
  } else {
    read_grad(start.may_merge_later && !needs_resuming(start.averaging), queue);
  }
  if (has_grad() && param_.grad().requires_grad()) {
    differentiable_.local_sum = param_.grad();
  }
  writes.accept_in_pass();
}

void GradSlot::read_grad(bool may_merge_later, WriteQueue& queue) {
  const at::Tensor& grad = param_.grad();
  if (!grad.defined()) {
    form_ = nullptr;
    published_.reset();
    if (sum.state != State::kZero || writes.since_idle()) {
      sum.state = State::kStale;
    }
    return;
  }
  sum.state = State::kSum;
  if (grad_is_view()) {
    return;
  }
  const std::optional<Op> op = grad_replaced()
      ? Op::kOverwrite
      : form_->read({published_->edited(grad), writes.since_idle()});
  if (op == Op::kMerge && may_merge_later && !grad.requires_grad()) {
    sum.merge_later(grad);
  } else if (op) {
    queue.retain_for_current_stream(grad);
    sum.write(conform(grad, sum.values()), *op, 1, queue);
  }
}

void GradSlot::resume_sum(Averaging averaging, WriteQueue& queue) {
  Slot::resume_sum(averaging, queue);
  // A `.grad` that is a copy still holds the mean. Should this pass fail, the next reads it again.
  reduced_ = reduced_ && !grad_is_view();
}

void GradSlot::track_graph(const at::Tensor& grad) {
  const at::AutoGradMode differentiable(true);
  const at::Tensor dense = grad.is_sparse() ? grad.to_dense() : grad;
  at::Tensor& local_sum = differentiable_.local_sum;
  local_sum = local_sum.defined() ? local_sum + dense : dense;
}

void GradSlot::publish(bool used, WriteQueue& queue) {
  sum.state = used ? State::kSum : State::kZero;
  form_ = used ? &choose_form() : nullptr;
  published_.reset();
  if (form_) {
    form_->publish(param_.mutable_grad(), grad_dtype(), sum, queue);
    published_.emplace(param_.grad());
  }
}

void GradSlot::finalize(bool reduced) {
  Slot::finalize(reduced && published_);
  if (published_) {
    published_->finalize(param_.grad());
  }
}

void GradSlot::mark_zeroed() {
  form_ = nullptr;
  published_.reset();
  Slot::mark_zeroed();
}

void GradSlot::forget_pass() {
  Slot::forget_pass();
  differentiable_.local_sum.reset();
}

} // namespace gradbuf
