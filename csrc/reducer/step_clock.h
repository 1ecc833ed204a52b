// Counts a wrapper's passes and steps. The ranks compare their steps at each sync.
#pragma once

#include <atomic>

namespace gradbuf {

// Python reads it, and calls count_step(), without the lock.
struct StepClock {
  std::atomic<int64_t> passes{0}, backwards{0}, passes_at_step{0};
  // The syncs of its group in which the host has waited for the other ranks, empty ones too.
  std::atomic<int64_t> barriers{0};
  std::atomic<int32_t> steps{0};
  // Under Note [main_grad rules] no optimizer is seen, and zeroing is what marks a step.
  int32_t zeroings = 0;

  bool stepped_since_last_pass() const {
    return passes_at_step == passes;
  }
  // Optimizers that step with no pass between them count once.
  void count_step() {
    steps += passes_at_step.exchange(passes) != passes;
  }
  void count_zeroing() {
    zeroings += passes != passes_at_restart_;
  }
  // Call on all ranks at once.
  void restart() {
    steps = zeroings = 0;
    passes_at_step = passes_at_restart_ = passes.load();
  }

 private:
  int64_t passes_at_restart_ = 0;
};

} // namespace gradbuf
