// One parameter in a reducer. A subclass says where its gradient is between passes: GradSlot in
// `.grad`, as in torch, and MainGradSlot in `main_grad` alone, as in Megatron. A StagedSlot has
// only this rank's shard of it.
#pragma once

#include "slot/accumulator.h"
#include "slot/write_watch.h"
#include "torch_internals/graph.h"
#include "torch_internals/outer_param.h"

namespace gradbuf {

// What a rank knows of a parameter. The agreement takes the maximum over the ranks.
enum class Use : int32_t {
  kNone,
  kTrainable,
  kUsed,
  kLate,
  kTooWide, // late, since the dtype in which a StagedSlot's gradients travel could not hold it
};

// How the last pass since the gradients were zeroed left them.
enum class LastPass { kNone, kLocal, kSynced };

// What the user has done to `.grad` since the last pass.
struct GradStatus {
  bool published = false; // that pass gave it one
  bool changed = false;   // replaced or edited
  bool is_new = false;    // a gradient of this rank's, rather than an edit of that pass's result
};

// The circumstances in which a pass opens.
struct PassStart {
  Averaging averaging;
  // No layer of this backward has run, so none has added into `main_grad`.
  bool before_any_layer;
  // torch.autograd.grad() has run through the model since the last pass.
  bool differentiated;
  // Nothing will read a slot before its next write; see Note [One pass for a 16-bit microbatch].
  bool may_merge_later = false;
};

class Slot {
 public:
  Slot(std::string name, at::Tensor param, bool direct)
      : name(std::move(name)), direct(direct), param_(std::move(param)) {}
  virtual ~Slot() = default;

  const std::string name;
  // Whether a layer adds into `main_grad` itself.
  const bool direct;
  // Unallocated until the parameter is first trainable.
  Accumulator sum;
  WriteWatch writes;
  // Whether `.grad` is fp32 whatever the parameter's dtype.
  bool fp32_grad = false;
  // Whether a layer has been seen to add into `main_grad`. Megatron declares all parameters direct.
  bool ever_written_directly = false;
  // See Note [Stand-ins].
  std::optional<OuterParam> outer;

  const at::Tensor& param() const {
    return param_;
  }
  // The tensor that autograd makes gradients for.
  const at::Tensor& leaf() const {
    return outer ? outer->tensor() : param_;
  }
  bool has_grad() const {
    return param_.grad().defined();
  }
  virtual Use use() const;
  // Whether it keeps a gradient's own memory, and so needs none for a sum.
  virtual bool holds_gradients() const {
    return false;
  }
  // That of a sum that is allocated now.
  virtual at::ScalarType sum_dtype() const {
    return at::kFloat;
  }
  // Whether it can take the gradient as it is, without AccumulateGrad.
  virtual bool takes(const at::Tensor& grad) const {
    return fits(grad, sum.values());
  }
  // See Note [Lineage].
  virtual size_t lineage() const {
    return 0;
  }
  // Whether it holds the result of a sync, which resume_sum() has not yet taken back.
  bool reduced() const {
    return reduced_;
  }
  // Whether a layer's write, until the bucket is launched, adds to an undivided sum.
  virtual bool takes_direct_writes() const {
    return direct;
  }

  // Returns `main_grad`.
  virtual at::Tensor allocate(const at::Tensor& bucket, int64_t offset);
  virtual void deallocate();
  // Lets go of the parameter too.
  void close();
  virtual void shard(Shard shard, at::Tensor /*sharded_grad*/) {
    shard_ = shard;
  }

  // Between passes.
  virtual GradStatus grad_status(bool /*differentiated*/) const {
    return {};
  }
  virtual bool needs_sync(LastPass last) const = 0;
  virtual bool sharded_grad_taken_away() const {
    return false;
  }
  // Whether a pass that only reads `.grad` would leave everything as it is.
  virtual bool is_up_to_date() const {
    return false;
  }
  // Moves whoever has kept an earlier `.grad` to a copy, before the slot is written again.
  virtual void unshare_old_grad() {}
  // `stepped`: an optimizer has stepped since the last pass.
  virtual void before_forward(bool stepped, WriteQueue& queue) = 0;
  virtual void mark_zeroed();
  void check_not_turned_complex() const;

  // A pass calls these in this order. It opens in three steps, each for all slots and each
  // followed by a flush of the queue.
  virtual void open(const PassStart& start, WriteQueue& queue) = 0;
  virtual void resume_sum(Averaging averaging, WriteQueue& queue);
  virtual void absorb_grad(WriteQueue& /*queue*/) {}
  void hide_grad();
  // Returns what AccumulateGrad stored.
  at::Tensor unhide_grad();
  // In place of those two, for a gradient that does not go through AccumulateGrad.
  at::Tensor adopt(const at::Tensor& grad);
  void accept_direct_write();
  virtual void accumulate(
      const at::Tensor& grad, int64_t divisor, bool stays_local, WriteQueue& queue);
  virtual void hold_late(const at::Tensor& grad, WriteQueue& queue);
  // Before its bucket is launched.
  virtual void prepare(int64_t divisor, WriteQueue& queue) {
    sum.prepare(divisor, queue);
  }
  // `used`: by any rank.
  virtual void publish(bool used, WriteQueue& queue) = 0;
  virtual void finalize(bool reduced);

  // After AccumulateGrad, or a hook around it, has raised in this graph task.
  void put_back_grad_hidden_by(int task);
  virtual void forget_pass();

 protected:
  // Which part of the slot holds the result of a sync.
  enum class Result { kNone, kShard, kWhole };

  virtual Result result() const = 0;
  // After a plain all-reduce the result is a local sum already, since all ranks hold it.
  bool needs_resuming(Averaging averaging) const;
  void follow_param(WriteQueue& queue);
  at::ScalarType grad_dtype() const;
  virtual void track_graph(const at::Tensor& /*differentiable_grad*/) {}

  at::Tensor param_;
  std::optional<Shard> shard_;
  Use use_ = Use::kNone;
  // Whether earlier passes left a gradient that no `.grad` shows.
  bool used_earlier_ = false;
  bool reduced_ = false;

 private:
  // A first 16-bit gradient stays in `.grad`, to be the memory of the cast.
  bool keeps_gradient() const {
    return !has_grad() && grad_dtype() != sum.values().scalar_type();
  }

  at::Tensor hidden_grad_; // `.grad`, while AccumulateGrad runs
  int hidden_by_ = kNoTask;
};

} // namespace gradbuf
