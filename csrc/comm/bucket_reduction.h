// One way of reducing a bucket, from its launch to its result. reductions.cpp has gradbuf's own,
// and a comm hook is one more.
#pragma once

#include <ATen/core/Tensor.h>

namespace gradbuf {

class Communicator;

// The constructor launches it, ordered after the current stream's work. The bucket then holds this
// rank's gradients, divided already, so what is left to do is their sum.
class BucketReduction {
 public:
  virtual ~BucketReduction() = default;
  // Whether it has launched its last collective. Never blocks. Until then the communicator
  // launches no other, or their order would differ by rank.
  virtual bool launched_all() {
    return true;
  }
  // Finishes early if that frees temporary memory. Returns false if it would have had to wait.
  virtual bool free_scratch(bool /*may_wait*/) {
    return true;
  }
  // After free_scratch(): whether the device, too, is through with that memory. Never blocks.
  virtual bool has_left_device() const {
    return true;
  }
  // Returns the result, usually the bucket itself. On a GPU, makes the current stream wait and not
  // the host. It may be called more than once.
  virtual at::Tensor wait() = 0;
};

// For shards of unequal sizes: rank r owns the elements from bounds[r] to bounds[r + 1].
using Bounds = std::vector<int64_t>;

// Chooses one. `wire`: the dtype in which gradients travel. `sharded`: only this rank's shard of
// the bucket need hold the sum afterwards. `uneven` is empty if the shards are equal.
std::shared_ptr<BucketReduction> launch_reduction(
    const at::Tensor& bucket,
    at::ScalarType wire,
    bool sharded,
    const Bounds& uneven,
    Communicator& comm);

} // namespace gradbuf
