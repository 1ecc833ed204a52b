// The ways of showing a slot as `.grad`. GradSlot::choose_form() picks one at the end of each pass.
#pragma once

#include <ATen/core/grad_mode.h>

#include "slot/accumulator.h"
#include "torch_internals/grad_alias.h"
#include "torch_internals/tensors.h"

namespace gradbuf {

class GradForm {
 public:
  // Since publish(), as far as version counters show.
  struct Edits {
    bool of_grad, of_main_grad;
  };

  virtual ~GradForm() = default;
  // Sets `grad`, which may still hold an earlier result.
  virtual void publish(
      at::Tensor& grad, at::ScalarType dtype, Accumulator& sum, WriteQueue& queue) = 0;
  // Whether what it publishes has memory of its own.
  virtual bool is_copy() const {
    return false;
  }
  // The operation that reads a `.grad` with other memory back into the slot, if one is needed.
  virtual std::optional<Op> read(Edits /*edits*/) const {
    return Op::kOverwrite;
  }
};

// A tensor over the slot's memory.
struct AliasForm final : GradForm {
  GradAlias alias;

  void publish(at::Tensor& grad, at::ScalarType, Accumulator& sum, WriteQueue&) override {
    if (!sum.backs(grad)) {
      grad = alias.make(sum.values());
    }
  }
};

// A tensor that refuses to be read, since only a shard is valid; ShardedGrad in Python.
struct ShardedForm final : GradForm {
  at::Tensor tensor;

  void publish(at::Tensor& grad, at::ScalarType, Accumulator&, WriteQueue&) override {
    grad = tensor;
  }
};

// A copy in the parameter's dtype. Reading it keeps the slot's low bits wherever it is unedited.
struct CastForm : GradForm {
  void publish(
      at::Tensor& grad, at::ScalarType dtype, Accumulator& sum, WriteQueue& queue) override {
    // Autograd may have adopted a view of memory that others still read.
    const bool reusable = grad.defined() && grad.layout() == at::kStrided &&
        grad.scalar_type() == dtype && grad.device() == sum.values().device() &&
        !grad.requires_grad() && grad.has_storage() && grad.storage().use_count() == 1 &&
        same_layout(grad, sum.values());
    if (reusable) {
      queue.retain_for_current_stream(grad);
    } else {
      grad = at::empty_like(sum.values(), dtype);
    }
    if (dtype == at::kHalf || dtype == at::kBFloat16) {
      if (!sum.is_cast_in(grad)) {
        sum.write(grad, Op::kCast, 1, queue);
      }
      bump_version(grad);
    } else {
      grad.copy_(sum.values());
    }
  }
  bool is_copy() const override {
    return true;
  }
  std::optional<Op> read(Edits edits) const override {
    if (edits.of_grad) {
      // A product with zero keeps the sign, and so leaves the mark of an underflow in place.
      return Op::kMergeZeros;
    }
    return edits.of_main_grad ? std::nullopt : std::optional(Op::kMerge);
  }
};

// Under create_graph=True. Its value is the mean. Its graph is that of this rank's own gradients,
// which the next sync averages.
struct DifferentiableForm final : CastForm {
  at::Tensor local_sum;

  void publish(
      at::Tensor& grad, at::ScalarType dtype, Accumulator& sum, WriteQueue& queue) override {
    at::Tensor mean;
    CastForm::publish(mean, dtype, sum, queue);
    queue.flush();
    const at::AutoGradMode differentiable(true);
    const at::Tensor zero = local_sum.detach() - local_sum;
    // nan_to_num() has no derivative for complex numbers.
    const at::Tensor finite = as_real(zero).nan_to_num();
    grad = mean - (zero.is_complex() ? at::view_as_complex(finite) : finite).to(dtype);
  }
};

} // namespace gradbuf
