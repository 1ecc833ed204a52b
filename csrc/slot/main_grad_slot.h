// Note [main_grad rules]
// Megatron's wrappers publish no `.grad`. Their callers write into `main_grad` in ways that leave
// no trace, so such a slot always holds a sum, whatever it is, and only a real zeroing ends that.
#pragma once

#include "slot/slot.h"

namespace gradbuf {

class MainGradSlot final : public Slot {
 public:
  MainGradSlot(std::string name, at::Tensor param, bool direct)
      : Slot(std::move(name), std::move(param), direct) {
    fp32_grad = true;
  }

  bool takes_direct_writes() const override {
    return direct || sum.state == Accumulator::State::kSum;
  }

  // Anything may have been written since the zeroing, with no backward.
  bool needs_sync(LastPass last) const override {
    return last != LastPass::kSynced;
  }

  void before_forward(bool /*stepped*/, WriteQueue& /*queue*/) override {
    writes.accept_while_idle();
  }

  void open(const PassStart& start, WriteQueue& queue) override {
    forget_pass();
    // Megatron's optimizers leave an alias in `.grad`.
    if (sum.backs(param_.grad())) {
      param_.mutable_grad().reset();
    }
    follow_param(queue);
    TORCH_CHECK(
        !direct || !needs_resuming(start.averaging) ||
            (start.before_any_layer && !writes.since_idle()),
        "gradbuf: a layer may already have added into the main_grad of '", name,
        "', which holds the result of a sync. Call zero_grad_buffer() at the start of each step, ",
        "and run all backward passes but its last under no_sync().");
    sum.state = Accumulator::State::kSum;
    writes.accept_in_pass();
  }

  void resume_sum(Averaging averaging, WriteQueue& queue) override {
    Slot::resume_sum(averaging, queue);
    reduced_ = false;
  }

  // Any other `.grad` is a gradient still to be added.
  void absorb_grad(WriteQueue& queue) override {
    if (const at::Tensor grad = std::exchange(param_.mutable_grad(), {}); grad.defined()) {
      queue.retain_for_current_stream(grad);
      accumulate(grad, 1, /*stays_local=*/false, queue);
    }
  }

  void publish(bool used, WriteQueue& /*queue*/) override {
    used_earlier_ = used;
  }

 private:
  Result result() const override {
    return shard_ ? Result::kShard : Result::kWhole;
  }
};

} // namespace gradbuf
