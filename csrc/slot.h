// One parameter's part of the buffer, and its traffic with `.grad`.
#pragma once

#include <ATen/TensorGeometry.h>
#include <ATen/core/Tensor.h>

#include <string>

#include "loan.h"
#include "write_queue.h"

namespace gradbuf {

// What a rank knows of a parameter. The agreement takes the maximum over the ranks.
enum class Use : int32_t { kNone, kTrainable, kUsed, kLate };

// A sync sums over `ranks` and divides by `divisor`. The two differ for experts, and for plain
// sums.
struct Shares {
  int64_t ranks = 1, divisor = 1;
};

// A sync leaves only the elements [begin, end) of a sharded slot valid, in memory order. So its
// `.grad`, if it has one, is a stand-in, which refuses to be read.
struct Shard {
  at::Tensor stand_in;
  int64_t begin = 0, end = 0;
};

// Where the gradient is between backward passes.
enum class Truth { kGrad, kMainGrad };

// Note [main_grad rules]
// Megatron's wrappers publish no `.grad`. Their callers write into `main_grad` in ways that leave
// no trace, so such a slot always holds a sum, whatever it is, and only a real zeroing ends that.

// Note [.grad is the truth]
// Between backward passes the user may do anything to `.grad`, and version counters do not see all
// of it. So open() derives the slot's state from whatever `.grad` then holds, and publish() puts
// the result back. A slot keeps no state that a failed backward could leave wrong.
class Slot {
 public:
  Slot(std::string name, at::Tensor param, bool direct, Truth truth)
      : name_(std::move(name)),
        param_(std::move(param)),
        direct_(direct),
        truth_(truth),
        fp32_grad_(truth == Truth::kMainGrad) {}

  // The number of the last backward that reached the parameter.
  int64_t last_backward = 0;

  const std::string& name() const {
    return name_;
  }
  const at::Tensor& param() const {
    return param_;
  }
  // Whether a layer adds into `main_grad` itself.
  bool direct() const {
    return direct_;
  }
  bool main_grad_rules() const {
    return truth_ == Truth::kMainGrad;
  }
  // Whether a layer's write, until the bucket leaves, adds to an undivided sum.
  bool takes_direct_writes() const {
    return direct_ || (main_grad_rules() && content_ == Content::kSum);
  }
  // A parameter that has never been trainable has no memory.
  bool placed() const {
    return view_.defined();
  }
  const at::Tensor& view() const {
    return view_;
  }
  bool has_grad() const {
    return param_.grad().defined();
  }
  Use use() const;
  // Whether the slot holds the result of a sync, which resume_sum() has not yet taken back.
  bool reduced() const {
    return scale_ != Scale::kLocal;
  }

  // Returns `main_grad`. What the slot held in an earlier place moves with it.
  at::Tensor place(const at::Tensor& bucket, int64_t offset);
  void drop_memory();
  void release();

  // From now on `.grad` is the fp32 `main_grad`, whatever the parameter's dtype.
  void use_fp32_grad() {
    fp32_grad_ = true;
  }
  bool fp32_grad() const {
    return fp32_grad_;
  }
  void shard(Shard shard) {
    shard_ = std::move(shard);
    sharded_ = fp32_grad_ = true;
  }
  bool stand_in_taken_away() const {
    return shard_.stand_in.defined() && !stands_in(param_.grad());
  }

  // Between backward passes.
  bool published() const {
    return published_as_ != Form::kNothing;
  }
  bool grad_replaced() const;
  bool grad_edited() const;
  // Whether `.grad` was edited in place both before and after a forward.
  bool grad_edited_around_forward() const;
  // Whether `.grad` is a new gradient rather than an edit of the last pass's result.
  // `differentiated`: torch.autograd.grad() has since run through the model.
  bool grad_is_new(bool differentiated) const;
  void unshare_old_grad();
  // `stepped`: an optimizer has, since the last pass.
  void prepare_for_writers(WriteQueue& queue, bool stepped);
  void forget();
  void mark_zeroed();

  // During one.
  void open(WriteQueue& queue, bool before_any_layer, Shares shares, bool differentiated);
  void resume_sum(Shares shares, WriteQueue& queue);
  void absorb_grad(WriteQueue& queue);
  void hide_grad();
  at::Tensor unhide_grad(bool keep_as_cast);
  // After AccumulateGrad, or a hook around it, has raised in this graph task.
  void put_back_grad_hidden_by(int task);
  bool written_since_open() const;
  bool written_since_settled() const;
  // Torch operations on `main_grad` since the last call, forward or pass.
  int64_t take_write_count();
  void take(const at::Tensor& grad, int64_t divisor, WriteQueue& queue);
  void take_direct_write();
  void hold_late(const at::Tensor& grad, WriteQueue& queue);
  void seal(int64_t divisor, WriteQueue& queue);
  void zero_if_stale(WriteQueue& queue);
  at::Tensor release_late();
  void add(const at::Tensor& values, WriteQueue& queue);
  void publish(bool used, at::ScalarType dtype, WriteQueue& queue);
  void settle(bool reduced);

 private:
  enum class Content {
    kStale,   // leftovers that stand for zero; never read, since NaN survives a product
    kZero,    // really zero
    kSum,     // this rank's sum
    kDivided, // that sum over the number of ranks
  };
  enum class Scale {
    kLocal,
    kReduced,
    kReducedIfPutBack, // a forward found no `.grad`, so any but the published one is a local
                       // gradient
  };
  enum class Form { kNothing, kAlias, kCopy };

  bool aliases_view(const at::Tensor& grad) const;
  bool stands_in(const at::Tensor& grad) const {
    return grad.defined() && grad.is_same(shard_.stand_in);
  }
  // Whether the result of a sync is valid in the shard alone.
  bool only_shard_valid() const {
    return main_grad_rules() ? sharded_ : stands_in(param_.grad());
  }
  // Whether the user has assigned `.grad` since a forward found it zeroed.
  bool grad_assigned_anew() const {
    return scale_ == Scale::kReducedIfPutBack && grad_replaced();
  }
  bool grad_refilled() const;
  bool needs_resuming(Shares shares) const;
  void open_main_grad(bool before_any_layer, Shares shares);
  bool is_published(const at::Tensor& grad) const;
  void follow_param(WriteQueue& queue);
  void read_grad(WriteQueue& queue);
  void write(const at::Tensor& src, Op op, int64_t divisor, WriteQueue& queue);
  void cast_into(const at::Tensor& cast, WriteQueue& queue);
  void track_graph(const at::Tensor& grad);

  std::string name_;
  at::Tensor param_;
  bool direct_;
  Truth truth_;
  bool fp32_grad_;
  bool sharded_ = false;
  Shard shard_;

  // Two tensors over the same memory. Only the user's writes move `main_grad_`'s version,
  // `writes_`.
  at::Tensor view_, main_grad_;
  c10::VariableVersion writes_{/*version=*/0};
  // Theirs at drop_memory(), so that open() still sees a change of the parameter's.
  std::optional<at::TensorGeometry> geometry_;
  Content content_ = Content::kZero;
  Use use_ = Use::kNone;
  // Where no `.grad` remembers it.
  bool used_since_zeroing_ = false;
  Scale scale_ = Scale::kLocal;
  WriteQueue::Ticket ticket_ = 0;
  int64_t settled_version_ = 0, opened_version_ = 0, counted_version_ = 0;

  // Weak, so that zero_grad() frees a cast.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> published_{
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>()};
  Loan loan_;
  Form published_as_ = Form::kNothing;
  int64_t published_version_ = 0;
  // Of a `.grad` that a forward found edited. After a step, that edit was its zeroing.
  std::optional<int64_t> edited_version_;
  bool edited_after_step_ = false;

  at::Tensor hidden_grad_; // `.grad`, while AccumulateGrad runs
  int hidden_by_ = -1;     // the graph task that runs it
  at::Tensor late_;        // what arrived after the bucket left
  at::Tensor graph_;       // the differentiable local sum, under create_graph=True
};

} // namespace gradbuf
