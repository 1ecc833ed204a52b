#include "slot/accumulator.h"

#include <ATen/ATen.h>

#include <numeric>

namespace gradbuf {

bool Accumulator::backs(const at::Tensor& tensor) const {
  return tensor.defined() && tensor.dtype() == values_.dtype() && is_plain_memory(tensor) &&
      tensor.const_data_ptr() == values_.const_data_ptr() && same_layout(tensor, values_);
}

void Accumulator::allocate(const at::Tensor& bucket, int64_t offset, const at::Tensor& param) {
  // As autograd lays out the parameter's gradient.
  const at::TensorGeometry geometry = geometry_.value_or(
      param.is_non_overlapping_and_dense() ? at::TensorGeometry(param)
                                           : at::TensorGeometry(param.sym_sizes()));
  const at::Tensor earlier = std::move(values_);
  values_ = independent_alias(
      bucket.as_strided(geometry.sizes(), geometry.strides(), bucket.storage_offset() + offset));
  pairs_ = values_.is_complex() ? independent_alias(as_real(values_)) : at::Tensor();
  if (earlier.defined()) {
    values_.copy_(earlier);
  }
}

void Accumulator::deallocate() {
  if (allocated()) {
    geometry_.emplace(values_);
  }
  values_.reset();
  pairs_.reset();
}

void Accumulator::merge_now(WriteQueue& queue) {
  if (unmerged_.defined()) {
    const at::Tensor cast = std::exchange(unmerged_, at::Tensor());
    queue.retain_for_current_stream(cast);
    write(conform(cast, values_), Op::kMerge, 1, queue);
  }
}

void Accumulator::forget_pass() {
  late_.reset();
  unmerged_.reset();
  cast_.reset();
}

void Accumulator::write(const at::Tensor& src, Op op, int64_t divisor, WriteQueue& queue) {
  merge_now(queue);
  cast_.reset();
  queue.push({values_, src, op, divisor}, ticket_);
}

void Accumulator::add(
    const at::Tensor& grad, int64_t divisor, bool stays_local, WriteQueue& queue) {
  const at::Tensor src = conform(grad, values_);
  if (unmerged_.defined() && unmerged_.dtype() == src.dtype() && fits(unmerged_, values_)) {
    // `.grad` is the second reference. A graph that has saved the cast must not see it change.
    const bool recast =
        stays_local && has_no_other_user(unmerged_, 2) && unmerged_.storage().use_count() == 1;
    const at::Tensor cast = std::exchange(unmerged_, at::Tensor());
    queue.retain_for_current_stream(cast);
    queue.push({values_, src, recast ? Op::kMergeAddCast : Op::kMergeAdd, divisor, cast}, ticket_);
    if (recast) {
      cast_.emplace(cast, version_of(cast));
    }
  } else if (state == State::kSum || state == State::kDivided) {
    write(src, state == State::kSum ? Op::kAdd : Op::kAddDivided, divisor, queue);
  } else {
    write(src, Op::kOverwrite, divisor, queue);
    if (stays_local && src.dtype() != values_.dtype()) {
      cast_.emplace(src, version_of(src));
    }
  }
  state = divisor == 1 ? State::kSum : State::kDivided;
}

void Accumulator::prepare(int64_t divisor, WriteQueue& queue) {
  merge_now(queue);
  cast_.reset();
  if (state == State::kStale || state == State::kZero) {
    // Even a slot known as zero: a write through `.data` would otherwise reach every rank.
    write({}, Op::kOverwrite, 1, queue);
  } else if (state == State::kSum && divisor != 1) {
    write({}, Op::kAdd, divisor, queue);
  }
  state = State::kDivided;
}

void Accumulator::zero_if_stale(WriteQueue& queue) {
  if (state == State::kStale) {
    write({}, Op::kOverwrite, 1, queue);
    state = State::kZero;
  }
}

void Accumulator::undo_sync(Averaging averaging, const Shard* shard, WriteQueue& queue) {
  if (shard) {
    const auto apply = [&](int64_t begin, int64_t end, Op op, int64_t by) {
      if (begin < end) {
        WriteQueue::Ticket disjoint = 0;
        const int64_t start = values_.storage_offset() + begin;
        queue.push({values_.as_strided({end - begin}, {1}, start), {}, op, by}, disjoint);
      }
    };
    apply(0, shard->begin, Op::kOverwrite, 1);
    apply(shard->begin, shard->end, Op::kMultiply, averaging.divisor);
    apply(shard->end, values_.numel(), Op::kOverwrite, 1);
    return;
  }
  const int64_t common = std::gcd(averaging.divisor, averaging.ranks);
  if (averaging.divisor != common) {
    write({}, Op::kMultiply, averaging.divisor / common, queue);
  }
  if (averaging.ranks != common) {
    write({}, Op::kAdd, averaging.ranks / common, queue);
  }
}

void Accumulator::hold_late(const at::Tensor& grad, WriteQueue& queue) {
  const Op op = late_.defined() ? Op::kAdd : Op::kOverwrite;
  if (!late_.defined()) {
    late_ = at::empty_like(values_);
  }
  queue.retain_for_current_stream(late_);
  queue.push({late_, conform(grad, values_), op, 1}, ticket_);
}

} // namespace gradbuf
