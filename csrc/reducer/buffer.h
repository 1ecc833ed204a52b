// One wrapper's slots and buckets, and their memory.
#pragma once

#include <deque>

#include "reducer/bucket.h"
#include "reducer/callbacks.h"
#include "slot/slot.h"
#include "torch_internals/hooks.h"

namespace gradbuf {

struct Param {
  std::unique_ptr<Slot> slot;
  AccumulateGradHooks hooks;
  Forecast forecast;
  // Null for a parameter that was frozen at the last sync.
  Bucket* bucket = nullptr;
  // The number of the last backward that reached it.
  int64_t last_backward = 0;
  // The arriving gradient must be read before backward goes on.
  bool gradient_is_borrowed = false;
};

struct Buffer {
  // By the number of the slot.
  std::vector<Param> params;
  WriteQueue queue;
  EngineCallbacks engine;
  // A deque, so that a new bucket does not move the others.
  std::deque<Bucket> buckets;

  Slot& slot(size_t index) const {
    return *params.at(index).slot;
  }
  // Flushes even if a call raises: the states of the earlier slots count on their queued writes.
  template <typename Call>
  void for_each_allocated(Call call) {
    try {
      for (const Param& param : params) {
        if (param.slot->sum.allocated()) {
          call(*param.slot);
        }
      }
    } catch (...) {
      queue.flush();
      throw;
    }
    queue.flush();
  }

  // For a walk over the parameters that has come to `index`. `direction` is 1 or -1.
  void prefetch_ahead(size_t index, int direction) const;

  // Both return the slots' `main_grad`s. Offsets are in elements from the start of `flat`.
  std::vector<at::Tensor> add_bucket(
      const at::Tensor& flat,
      const std::vector<size_t>& slots,
      const std::vector<int64_t>& offsets);
  std::vector<at::Tensor> refill_bucket(
      size_t index, const at::Tensor& flat, const std::vector<int64_t>& offsets);
  // A newly unfrozen parameter sums in memory of its own until the ranks agree on a bucket for it.
  void allocate_provisionally(size_t index);
  // Moves them into new buckets, once the agreement has told all ranks that they are trainable.
  void allocate_unfrozen(const Use* uses, const PassStart& start);
  void deallocate();
  // Allocates again after deallocate().
  void require_memory();
  void zero();
  // The sizes of `params` and `buckets` stay, since they lay out the agreement.
  void close();

  void renew_sharded_grads();
  // The bucket as torch's comm hooks take it.
  std::shared_ptr<c10d::GradBucket> grad_bucket(size_t index) const;
};

} // namespace gradbuf
