// A slot under shard_grads. `sum` is only this rank's shard, flat, and always holds a mean over the
// ranks. A new gradient is *held*, as autograd made it, until its bucket is launched.
//
// Note [Lineage]
// A shard has every rank's earlier microbatches. So a rank that alone zeroes or scales `.grad`
// between two of them does not edit its own gradient, as it would without shard_grads. Each slot
// keeps a hash of the syncs and scalings since it was last zeroed, which the ranks compare.
#pragma once

#include "slot/slot.h"

namespace gradbuf {

class StagedSlot final : public Slot {
 public:
  StagedSlot(std::string name, at::Tensor param);

  // The dtype in which its gradients travel. The same on all ranks.
  at::ScalarType dtype() const {
    return dtype_;
  }
  void widen() {
    dtype_ = at::kFloat;
  }
  int64_t numel() const {
    return geometry_.numel();
  }

  // These are whole, flat in memory order, undivided, and undefined if there is none.
  at::Tensor take_held() {
    return std::exchange(held_, at::Tensor());
  }
  at::Tensor take_extra() {
    return std::exchange(extra_, at::Tensor());
  }
  const at::Tensor& extra() const {
    return extra_;
  }
  // In fp32, and zeros if there was none.
  const at::Tensor& extra_to_edit();

  // See Note [Lineage].
  size_t lineage() const override {
    return grad_is_sharded() ? lineage_ : 0;
  }
  void note_event(size_t event);
  void note_zeroed();

  Use use() const override;
  bool holds_gradients() const override {
    return true;
  }
  bool takes(const at::Tensor& grad) const override;
  // `offset` is from the start of this rank's shard of the bucket, and so may be negative.
  at::Tensor allocate(const at::Tensor& bucket_shard, int64_t offset) override;
  void deallocate() override;
  void shard(Shard shard, at::Tensor sharded_grad) override;

  GradStatus grad_status(bool differentiated) const override;
  bool needs_sync(LastPass last) const override;
  bool sharded_grad_taken_away() const override {
    return sharded_grad_.defined() && !grad_is_sharded();
  }
  void before_forward(bool /*stepped*/, WriteQueue& /*queue*/) override {}
  void mark_zeroed() override;

  void open(const PassStart& start, WriteQueue& queue) override;
  void accumulate(
      const at::Tensor& grad, int64_t divisor, bool stays_local, WriteQueue& queue) override;
  void hold_late(const at::Tensor& grad, WriteQueue& queue) override;
  void prepare(int64_t /*divisor*/, WriteQueue& /*queue*/) override {}
  void publish(bool used, WriteQueue& queue) override;
  void forget_pass() override;

 private:
  Result result() const override {
    return Result::kNone;
  }
  bool grad_is_sharded() const {
    return has_grad() && param_.grad().is_same(sharded_grad_);
  }
  // Whether this rank has a gradient that no backward of the running pass has made.
  bool has_own_gradient() const {
    return has_grad() && (!grad_is_sharded() || extra_.defined());
  }
  at::Tensor flattened(const at::Tensor& grad) const;
  void add_to(at::Tensor& total, const at::Tensor& grad, WriteQueue& queue) const;

  at::TensorGeometry geometry_;
  at::ScalarType dtype_;
  at::Tensor sharded_grad_, held_;
  // What cannot go with the bucket: late, assigned or added gradients. It outlasts a pass.
  at::Tensor extra_;
  size_t lineage_ = 0;
};

} // namespace gradbuf
