// Note [.grad is the truth]
// Between passes the user may do anything to `.grad`, and version counters do not see all of it. So
// open() derives the slot's state from whatever `.grad` then holds, and publish() puts the result
// back. A slot keeps no state that a failed backward could leave wrong.
#pragma once

#include "slot/grad_forms.h"
#include "slot/published_grad.h"
#include "slot/slot.h"

namespace gradbuf {

class GradSlot final : public Slot {
 public:
  using Slot::Slot;

  at::ScalarType sum_dtype() const override {
    return is_wide(param_.scalar_type()) ? param_.scalar_type() : at::kFloat;
  }
  at::Tensor allocate(const at::Tensor& bucket, int64_t offset) override;
  void deallocate() override;
  void shard(Shard shard, at::Tensor sharded_grad) override;

  GradStatus grad_status(bool differentiated) const override;
  bool needs_sync(LastPass last) const override;
  bool sharded_grad_taken_away() const override {
    return sharded_.tensor.defined() && !grad_is_sharded();
  }
  bool is_up_to_date() const override;
  void unshare_old_grad() override;
  void before_forward(bool stepped, WriteQueue& queue) override;

  void open(const PassStart& start, WriteQueue& queue) override;
  void resume_sum(Averaging averaging, WriteQueue& queue) override;
  void publish(bool used, WriteQueue& queue) override;
  void finalize(bool reduced) override;
  void mark_zeroed() override;
  void forget_pass() override;

 private:
  GradForm& choose_form();
  Result result() const override;
  void track_graph(const at::Tensor& grad) override;
  void read_grad(bool may_merge_later, WriteQueue& queue);

  bool grad_is_sharded() const {
    return has_grad() && param_.grad().is_same(sharded_.tensor);
  }
  // Whether editing `.grad` edits the slot.
  bool grad_is_view() const {
    return grad_is_sharded() || sum.backs(param_.grad());
  }
  bool grad_replaced() const {
    return has_grad() && !(published_ && published_->is(param_.grad()));
  }
  bool grad_is_new(bool differentiated) const;

  AliasForm alias_;
  ShardedForm sharded_;
  CastForm cast_;
  DifferentiableForm differentiable_;
  // Null if the last pass published nothing.
  GradForm* form_ = nullptr;
  std::optional<PublishedGrad> published_;
};

} // namespace gradbuf
