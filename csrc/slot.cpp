#include "slot.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/graph_task.h>

#include <numeric>
#include <utility>

namespace gradbuf {
namespace {

// Another tensor over the same memory, with a version counter of its own.
at::Tensor independent_alias(const at::Tensor& tensor) {
  return at::Tensor(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
      c10::VariableVersion(/*version=*/0), /*allow_tensor_metadata_change=*/true));
}

int64_t version_of(const at::Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

// The strides that autograd gives this parameter's gradient.
std::vector<int64_t> grad_strides(const at::Tensor& param) {
  if (param.is_non_overlapping_and_dense()) {
    return param.strides().vec();
  }
  return at::empty(param.sizes(), at::kMeta).strides().vec();
}

// Autograd may have adopted a view of memory that others still read.
bool can_hold_cast(const at::Tensor& grad, const at::Tensor& view, at::ScalarType dtype) {
  return grad.defined() && grad.layout() == at::kStrided && grad.scalar_type() == dtype &&
      grad.device() == view.device() && !grad.requires_grad() && grad.has_storage() &&
      grad.storage().use_count() == 1 && same_layout(grad, view);
}

} // namespace

Use Slot::use() const {
  if (use_ >= Use::kUsed) {
    return use_;
  }
  if (has_grad() || used_since_zeroing_) {
    return Use::kUsed;
  }
  return placed() || param_.requires_grad() ? Use::kTrainable : Use::kNone;
}

at::Tensor Slot::place(const at::Tensor& bucket, int64_t offset) {
  const at::Tensor earlier = std::move(view_);
  loan_ = Loan();
  const int64_t start = bucket.storage_offset() + offset;
  view_ = independent_alias(
      geometry_ ? bucket.as_strided(geometry_->sizes(), geometry_->strides(), start)
                : bucket.as_strided(param_.sizes(), grad_strides(param_), start));
  if (earlier.defined()) {
    view_.copy_(earlier);
  }
  if (main_grad_.defined()) {
    // A layer may have kept the provisional one in its forward, as Megatron's do.
    main_grad_.unsafeGetTensorImpl()->shallow_copy_from(view_.getIntrusivePtr());
  } else {
    main_grad_ = independent_alias(view_);
    writes_ = main_grad_.is_inference() ? c10::VariableVersion(/*version=*/0)
                                        : main_grad_.unsafeGetTensorImpl()->version_counter();
  }
  settled_version_ = opened_version_ = counted_version_ = writes_.current_version();
  return main_grad_;
}

void Slot::drop_memory() {
  if (placed()) {
    geometry_.emplace(view_);
  }
  view_.reset();
  main_grad_.reset();
  shard_.stand_in.reset();
  loan_ = Loan();
}

void Slot::release() {
  *this = Slot(std::move(name_), at::Tensor(), direct_, truth_);
}

bool Slot::aliases_view(const at::Tensor& grad) const {
  if (stands_in(grad)) {
    return true;
  }
  return grad.defined() && grad.has_storage() && grad.scalar_type() == at::kFloat &&
      !grad.unsafeGetTensorImpl()->is_python_dispatch() &&
      grad.const_data_ptr() == view_.const_data_ptr() && same_layout(grad, view_);
}

bool Slot::is_published(const at::Tensor& grad) const {
  return published() && grad.unsafeGetTensorImpl() == published_._unsafe_get_target();
}

bool Slot::grad_replaced() const {
  return has_grad() && !is_published(param_.grad());
}

bool Slot::grad_edited() const {
  return is_published(param_.grad()) && version_of(param_.grad()) != published_version_;
}

// What is added to a stand-in opens a pass at once.
bool Slot::grad_edited_around_forward() const {
  const at::Tensor& grad = param_.grad();
  return edited_version_ && is_published(grad) && !stands_in(grad) &&
      version_of(grad) != *edited_version_;
}

// A step, zeroing in place, a forward, and `.grad += ...` leave this rank's own gradient.
bool Slot::grad_refilled() const {
  return edited_after_step_ && grad_edited_around_forward();
}

bool Slot::grad_is_new(bool differentiated) const {
  return differentiated ? grad_replaced() || grad_edited_around_forward()
                        : grad_assigned_anew() || grad_refilled();
}

void Slot::unshare_old_grad() {
  const at::Tensor& grad = param_.grad();
  if (placed() && !(aliases_view(grad) && loan_.backs(grad))) {
    loan_.recall(view_);
  }
}

void Slot::prepare_for_writers(WriteQueue& queue, bool stepped) {
  if (!placed()) {
    return;
  }
  if (main_grad_rules()) {
    settled_version_ = writes_.current_version();
    return;
  }
  if (reduced() && !has_grad()) {
    scale_ = Scale::kReducedIfPutBack;
  } else if (!edited_version_ && grad_edited()) {
    edited_version_ = version_of(param_.grad());
    edited_after_step_ = stepped;
  }
  if (!has_grad() && (content_ != Content::kZero || written_since_settled())) {
    content_ = Content::kStale;
    if (direct_) {
      unshare_old_grad();
      zero_if_stale(queue);
    }
  }
  // An edit of main_grad that a surviving cast does not show is still to be read by open().
  if (!has_grad() || published_as_ != Form::kCopy) {
    settled_version_ = writes_.current_version();
  }
}

void Slot::forget() {
  use_ = Use::kNone;
  put_back_grad_hidden_by(hidden_by_);
  late_.reset();
  graph_.reset();
}

void Slot::mark_zeroed() {
  forget();
  used_since_zeroing_ = false;
  content_ = Content::kZero;
  scale_ = Scale::kLocal;
  published_as_ = Form::kNothing;
  settled_version_ = writes_.current_version();
}

void Slot::follow_param(WriteQueue& queue) {
  TORCH_CHECK(
      param_.device() == view_.device() && param_.sizes() == view_.sizes(), "gradbuf: '", name_,
      "' is now ", param_.sizes(), " on ", param_.device(), " but its main_grad is ", view_.sizes(),
      " on ", view_.device(), ". Move or resize the model before wrapping it, or wrap it again.");
  if (param_.is_non_overlapping_and_dense() && !same_layout(param_, view_)) {
    TORCH_CHECK(
        !sharded_, "gradbuf: the memory format of '", name_,
        "' changed after it was sharded. Convert the model before building the optimizer.");
    queue.flush();
    at::Tensor& grad = param_.mutable_grad();
    if (aliases_view(grad)) {
      grad = grad.clone();
    }
    loan_.recall(view_);
    const at::Tensor values = view_.clone();
    for (const at::Tensor* tensor : {&view_, &main_grad_}) {
      tensor->unsafeGetTensorImpl()->set_sizes_and_strides(param_.sizes(), param_.strides());
    }
    view_.copy_(values);
  }
}

void Slot::open_main_grad(bool before_any_layer, Shares shares) {
  TORCH_CHECK(
      !direct_ || !needs_resuming(shares) || (before_any_layer && !written_since_settled()),
      "gradbuf: a layer may already have added into the main_grad of '", name_,
      "', which holds the result of a sync. Call zero_grad_buffer() at the start of each step, ",
      "and run all backward passes but its last under no_sync().");
  use_ = used_since_zeroing_ ? Use::kUsed : Use::kNone;
  content_ = Content::kSum;
  opened_version_ = writes_.current_version();
}

void Slot::open(WriteQueue& queue, bool before_any_layer, Shares shares, bool differentiated) {
  forget();
  if (main_grad_rules()) {
    follow_param(queue);
    return open_main_grad(before_any_layer, shares);
  }
  if (!has_grad() || grad_assigned_anew() || grad_refilled()) {
    scale_ = Scale::kLocal;
  }
  TORCH_CHECK(
      !reduced() || shares.divisor == shares.ranks || shard_.stand_in.defined() ||
          !(grad_replaced() || grad_is_new(differentiated)),
      "gradbuf: the .grad of the expert '", name_,
      "' was replaced or refilled after a sync, and may be either "
      "this rank's gradient or the mean, which differ in scale. Edit the mean in place, or call "
      "zero_grad_buffer() before you assign a gradient.");
  use_ = has_grad() ? Use::kUsed : Use::kNone;
  follow_param(queue);
  const at::Tensor& grad = param_.grad();
  if (direct_) {
    const bool current = grad.defined() ? aliases_view(grad) : content_ == Content::kZero;
    TORCH_CHECK(
        (current && !needs_resuming(shares)) || (before_any_layer && !written_since_settled()),
        "gradbuf: a layer may already have added into the main_grad of '", name_,
        "', which was still to be zeroed or updated from .grad. Run the forward pass through the "
        "wrapper, or call zero_grad_buffer() before it.");
    if (!grad.defined() && written_since_settled()) {
      use_ = Use::kUsed;
    }
    if (!current) {
      read_grad(queue);
      zero_if_stale(queue);
    }
    content_ = use_ == Use::kUsed ? Content::kSum : Content::kZero;
  } else {
    read_grad(queue);
  }
  if (grad.defined() && grad.requires_grad()) {
    graph_ = grad;
  }
  opened_version_ = writes_.current_version();
}

void Slot::read_grad(WriteQueue& queue) {
  const at::Tensor& grad = param_.grad();
  if (!grad.defined()) {
    published_as_ = Form::kNothing;
    if (content_ != Content::kZero || written_since_settled()) {
      content_ = Content::kStale;
    }
    return;
  }
  content_ = Content::kSum;
  if (aliases_view(grad)) {
    return;
  }
  const bool our_copy = published_as_ == Form::kCopy && is_published(grad);
  const bool edited_in_sight = version_of(grad) != published_version_;
  if (our_copy && written_since_settled() && !edited_in_sight) {
    return;
  }
  // A product with zero keeps the sign, and so leaves the mark of an underflow in place.
  const Op merge = edited_in_sight ? Op::kMergeZeros : Op::kMerge;
  queue.retain_for_current_stream(grad);
  write(conform(grad, view_), our_copy ? merge : Op::kOverwrite, 1, queue);
}

bool Slot::needs_resuming(Shares shares) const {
  // Nothing can be derived from a stand-in, so what replaced it is this rank's own gradient.
  if (!reduced() || (!main_grad_rules() && !only_shard_valid() && grad_replaced())) {
    return false;
  }
  return shares.divisor != shares.ranks || (only_shard_valid() && shares.ranks != 1);
}

// Turns the result of a sync into local sums that another sync would turn into it again. After a
// plain all-reduce it is that already.
void Slot::resume_sum(Shares shares, WriteQueue& queue) {
  if (needs_resuming(shares) && only_shard_valid()) {
    const auto apply = [&](int64_t begin, int64_t end, Op op, int64_t by) {
      if (begin < end) {
        WriteQueue::Ticket disjoint = 0;
        const at::Tensor part =
            view_.as_strided({end - begin}, {1}, view_.storage_offset() + begin);
        queue.push({part, {}, op, by}, disjoint);
      }
    };
    apply(0, shard_.begin, Op::kOverwrite, 1);
    apply(shard_.begin, shard_.end, Op::kMultiply, shares.divisor);
    apply(shard_.end, view_.numel(), Op::kOverwrite, 1);
  } else if (needs_resuming(shares)) {
    const int64_t common = std::gcd(shares.divisor, shares.ranks);
    if (shares.divisor != common) {
      write({}, Op::kMultiply, shares.divisor / common, queue);
    }
    if (shares.ranks != common) {
      write({}, Op::kAdd, shares.ranks / common, queue);
    }
  }
  // Should this pass fail, the next reads a separate `.grad` again, which still shows the result.
  if (main_grad_rules() || aliases_view(param_.grad())) {
    scale_ = Scale::kLocal;
  }
}

// Megatron's optimizers leave an alias in `.grad`. Anything else is a gradient still to be added.
void Slot::absorb_grad(WriteQueue& queue) {
  if (main_grad_rules() && placed() && has_grad()) {
    const at::Tensor grad = std::exchange(param_.mutable_grad(), at::Tensor());
    if (!aliases_view(grad)) {
      queue.retain_for_current_stream(grad);
      take(grad, 1, queue);
    }
  }
}

// With `.grad` in place, AccumulateGrad would add into a bucket that may be in flight.
void Slot::hide_grad() {
  // For take(), which follows AccumulateGrad.
  for (size_t line = 0; line < sizeof(c10::TensorImpl); line += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(view_.unsafeGetTensorImpl()) + line);
  }
  hidden_grad_ = std::move(param_.mutable_grad());
  hidden_by_ = torch::autograd::get_current_graph_task_id();
}

void Slot::put_back_grad_hidden_by(int task) {
  if (hidden_grad_.defined() && hidden_by_ == task) {
    param_.mutable_grad() = std::exchange(hidden_grad_, at::Tensor());
  }
}

// Returns what AccumulateGrad stored. A first 16-bit gradient stays, to be the memory of the cast.
at::Tensor Slot::unhide_grad(bool keep_as_cast) {
  at::Tensor grad = std::exchange(param_.mutable_grad(), std::move(hidden_grad_));
  hidden_grad_.reset();
  if (keep_as_cast && !has_grad()) {
    param_.mutable_grad() = grad;
  }
  return grad;
}

bool Slot::written_since_open() const {
  return writes_.current_version() != opened_version_;
}

bool Slot::written_since_settled() const {
  return writes_.current_version() != settled_version_;
}

int64_t Slot::take_write_count() {
  const int64_t now = writes_.current_version();
  return now - std::max(std::exchange(counted_version_, now), settled_version_);
}

void Slot::write(const at::Tensor& src, Op op, int64_t divisor, WriteQueue& queue) {
  queue.push({view_, src, op, divisor}, ticket_);
}

void Slot::track_graph(const at::Tensor& grad) {
  if (grad.requires_grad()) {
    const at::AutoGradMode differentiable(true);
    const at::Tensor dense = grad.is_sparse() ? grad.to_dense() : grad;
    graph_ = graph_.defined() ? graph_ + dense : dense;
  }
}

void Slot::take(const at::Tensor& grad, int64_t divisor, WriteQueue& queue) {
  track_graph(grad);
  Op op = Op::kOverwrite;
  if (direct_) {
    // The layer may add again, undivided, until the bucket leaves.
    op = Op::kAdd;
    divisor = 1;
  } else if (content_ == Content::kSum) {
    op = Op::kAdd;
  } else if (content_ == Content::kDivided) {
    op = Op::kAddDivided;
  }
  write(conform(grad, view_), op, divisor, queue);
  content_ = divisor == 1 ? Content::kSum : Content::kDivided;
  use_ = Use::kUsed;
}

void Slot::take_direct_write() {
  content_ = Content::kSum;
  use_ = Use::kUsed;
  opened_version_ = writes_.current_version();
}

void Slot::hold_late(const at::Tensor& grad, WriteQueue& queue) {
  track_graph(grad);
  const Op op = late_.defined() ? Op::kAdd : Op::kOverwrite;
  if (!late_.defined()) {
    late_ = at::empty_like(view_);
  }
  queue.retain_for_current_stream(late_);
  queue.push({late_, conform(grad, view_), op, 1}, ticket_);
  use_ = Use::kLate;
}

void Slot::seal(int64_t divisor, WriteQueue& queue) {
  if (content_ == Content::kStale || content_ == Content::kZero) {
    // Even a slot known as zero: a write through `.data` would otherwise reach every rank.
    write({}, Op::kOverwrite, 1, queue);
  } else if (content_ == Content::kSum && divisor != 1) {
    write({}, Op::kAdd, divisor, queue);
  }
  content_ = Content::kDivided;
}

void Slot::zero_if_stale(WriteQueue& queue) {
  if (content_ == Content::kStale) {
    write({}, Op::kOverwrite, 1, queue);
    content_ = Content::kZero;
  }
}

at::Tensor Slot::release_late() {
  return std::exchange(late_, at::Tensor());
}

void Slot::add(const at::Tensor& values, WriteQueue& queue) {
  write(values, Op::kAdd, 1, queue);
}

void Slot::cast_into(const at::Tensor& cast, WriteQueue& queue) {
  if (at::isReducedFloatingType(cast.scalar_type()) && cast.element_size() == 2) {
    write(cast, Op::kCast, 1, queue);
    cast.unsafeGetTensorImpl()->bump_version();
  } else {
    cast.copy_(view_);
  }
}

void Slot::publish(bool used, at::ScalarType dtype, WriteQueue& queue) {
  at::Tensor& grad = param_.mutable_grad();
  if (main_grad_rules()) {
    used_since_zeroing_ = used;
    return;
  }
  if (!used) {
    content_ = Content::kZero;
    published_as_ = Form::kNothing;
    return;
  }
  content_ = Content::kSum;
  published_as_ = Form::kCopy;
  if (shard_.stand_in.defined()) {
    grad = shard_.stand_in;
    published_as_ = Form::kAlias;
  } else if (graph_.defined()) {
    // The value is the mean. The graph is this rank's share, which the next sync averages.
    const at::Tensor mean = at::empty_like(view_, dtype);
    cast_into(mean, queue);
    queue.flush();
    const at::AutoGradMode differentiable(true);
    grad = mean - (graph_.detach() - graph_).nan_to_num().to(dtype);
  } else if (dtype == at::kFloat) {
    if (!aliases_view(grad)) {
      grad = loan_.lend(view_);
    }
    published_as_ = Form::kAlias;
  } else {
    if (!can_hold_cast(grad, view_, dtype)) {
      grad = at::empty_like(view_, dtype);
    }
    cast_into(grad, queue);
  }
  published_ = grad.getIntrusivePtr();
}

void Slot::settle(bool reduced) {
  forget();
  scale_ = reduced && (published() || main_grad_rules()) ? Scale::kReduced : Scale::kLocal;
  settled_version_ = writes_.current_version();
  edited_version_.reset();
  if (published()) {
    published_version_ = version_of(param_.grad());
  }
}

} // namespace gradbuf
