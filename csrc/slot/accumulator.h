// One parameter's part of the buffer, and the sum in it. It knows nothing of `.grad`.
#pragma once

#include <ATen/TensorGeometry.h>

#include "kernels/write_queue.h"
#include "torch_internals/tensors.h"

namespace gradbuf {

// A sync sums over `ranks` and divides by `divisor`. The two differ for experts, and for plain
// sums.
struct Averaging {
  int64_t ranks = 1, divisor = 1;
};

// The elements [begin, end), in memory order, that a reduce-scatter leaves valid on this rank.
struct Shard {
  int64_t begin = 0, end = 0;
};

class Accumulator {
 public:
  enum class State {
    kStale,   // leftovers that stand for zero; never read, since NaN survives a product
    kZero,    // really zero
    kSum,     // this rank's sum
    kDivided, // that sum over the divisor, ready to be reduced
  };

  // Whoever writes to values() in another way says here what they now hold.
  State state = State::kZero;

  bool allocated() const {
    return values_.defined();
  }
  const at::Tensor& values() const {
    return values_;
  }
  // As the bucket holds them, where a complex number is two real ones.
  const at::Tensor& reals() const {
    return pairs_.defined() ? pairs_ : values_;
  }
  // Whether the tensor is another view of values().
  bool backs(const at::Tensor& tensor) const;
  // Puts the slot into `bucket`, and copies over any values that it already had.
  void allocate(const at::Tensor& bucket, int64_t offset, const at::Tensor& param);
  // For a slot that has only its shard.
  void allocate_as(const at::Tensor& memory) {
    values_ = independent_alias(memory);
  }
  void deallocate();

  // Note [One pass for a 16-bit microbatch]
  // A later microbatch must merge the user's edits of the cast, add its gradient and cast again.
  // One after another that moves 26 bytes an element, and in one write 14. So the merge is put off
  // until add(), or any other write. Until then values() lack those edits.
  void merge_later(at::Tensor cast) {
    unmerged_ = std::move(cast);
  }
  void merge_now(WriteQueue& queue);
  // Whether `tensor` already holds what kCast would write.
  bool is_cast_in(const at::Tensor& tensor) const {
    return cast_ && cast_->first.is(tensor) && cast_->second == version_of(tensor);
  }
  void forget_pass();

  // `stays_local`: the sum will be published without a sync.
  void add(const at::Tensor& grad, int64_t divisor, bool stays_local, WriteQueue& queue);
  // Makes it kDivided.
  void prepare(int64_t divisor, WriteQueue& queue);
  void zero_if_stale(WriteQueue& queue);
  // Leaves the state alone.
  void write(const at::Tensor& src, Op op, int64_t divisor, WriteQueue& queue);
  // Turns the result of a sync into local sums that another sync would turn into it again.
  // `shard`: the only part that is valid, if any.
  void undo_sync(Averaging averaging, const Shard* shard, WriteQueue& queue);

  // For gradients that arrive after the bucket was launched.
  void hold_late(const at::Tensor& grad, WriteQueue& queue);
  at::Tensor take_late() {
    return std::exchange(late_, at::Tensor());
  }

 private:
  at::Tensor values_, pairs_, late_, unmerged_;
  // With its version.
  std::optional<std::pair<WeakTensor, int64_t>> cast_;
  // The layout before deallocate(), reused so that the next pass notices a change of the param's.
  std::optional<at::TensorGeometry> geometry_;
  WriteQueue::Ticket ticket_ = 0;
};

} // namespace gradbuf
