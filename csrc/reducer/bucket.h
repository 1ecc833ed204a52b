// A run of slots that is reduced as one tensor.
#pragma once

#include "comm/bucket_reduction.h"
#include "reducer/forecast.h"

namespace gradbuf {

struct Bucket {
  enum class State { kFilling, kLaunchedEarly, kLaunchedAtEnd };

  // fp32, or float64 for slots that need it. A complex slot takes two elements for each of its own.
  at::Tensor flat;
  std::vector<size_t> slots;
  // Of the slots, from the start of `flat`.
  std::vector<int64_t> offsets;
  std::string label;
  // Empty unless it is sharded unevenly.
  Bounds uneven;
  // In the launch order of the running sync.
  size_t position = 0;

  State state = State::kFilling;
  // How many of its slots still expect a gradient.
  int firm_waits = 0, guessed_waits = 0;
  // The number, within this backward, of the last gradient that reached it.
  int32_t filled_at = 0;
  // The slot that the bucket waited for last.
  std::optional<size_t> held_by;
  std::shared_ptr<BucketReduction> reduction;
  // Under shard_grads, how many elements of the pool it takes.
  int64_t pooled = 0;

  bool launched() const {
    return state != State::kFilling;
  }
  bool ready() const {
    return firm_waits == 0 && guessed_waits == 0;
  }
  void count(Wait wait, int change) {
    firm_waits += wait == Wait::kFirm ? change : 0;
    guessed_waits += wait == Wait::kGuess ? change : 0;
  }
  void reopen() {
    state = State::kFilling;
    firm_waits = guessed_waits = filled_at = 0;
    pooled = 0;
    held_by.reset();
  }
  // On a GPU this keeps the stream from reading or rewriting a bucket in flight.
  void wait() {
    const at::Tensor result = reduction ? std::exchange(reduction, nullptr)->wait() : flat;
    if (result.is_same(flat)) {
      return;
    }
    TORCH_CHECK(
        result.numel() == flat.numel(), "gradbuf: the comm hook returned ", result.numel(),
        " elements for a bucket of ", flat.numel(),
        ". Its future must hold one tensor like bucket.buffer().");
    if (result.const_data_ptr() != flat.const_data_ptr()) {
      flat.copy_(result.reshape({-1}));
    }
  }
};

} // namespace gradbuf
