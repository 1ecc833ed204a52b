// What the reducer asks of Python. Only python.cpp knows about the GIL.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

namespace c10d {
class GradBucket;
}

namespace gradbuf {

// A bucket that may take several collectives: in the hands of a comm hook, or of a NarrowSum.
class StagedTransfer {
 public:
  virtual ~StagedTransfer() = default;
  // Whether it has started its last collective. Never blocks.
  virtual bool done() = 0;
  virtual at::Tensor wait() = 0;
};

// One wrapper's side; gradbuf/_engine.py.
class WrapperHost {
 public:
  virtual ~WrapperHost() = default;
  // Gives these slots memory, through Reducer::add_bucket().
  virtual void place(const std::vector<size_t>& slots) = 0;
  // The slot has memory of its own until then.
  virtual void show_main_grad(size_t slot, const at::Tensor& main_grad) = 0;
  // Gives all buckets memory again, through Reducer::refill_bucket().
  virtual void restore_memory() = 0;
  // These slots' stand-ins are no longer their `.grad`. Replaces those that the user has kept.
  virtual void renew_stand_ins(const std::vector<size_t>& slots) = 0;
  // Whether the gradient that a direct writer returned is a placeholder to be dropped.
  virtual bool returned_dummy(size_t slot) = 0;
  virtual std::unique_ptr<StagedTransfer> run_comm_hook(std::shared_ptr<c10d::GradBucket>) = 0;
  virtual int64_t buffer_checksum() = 0;
  // Collective. Names the buffer or the memory format that the ranks' checksums differ by.
  virtual std::string first_difference() = 0;
  virtual void broadcast_buffers(int root) = 0;
  // Throws if the current stream is being captured into a graph.
  virtual void refuse_capture() = 0;
  virtual void notify_join() = 0;
  virtual void step_aborted(const std::vector<int>& ranks) = 0;
};

// One process group's side; gradbuf/_stall.py.
class StallHost {
 public:
  virtual ~StallHost() = default;
  // Called a few times a second during a wait. Throws on Ctrl-C and when time is up.
  virtual void still_waiting(int64_t round, double seconds) = 0;
  // Throws an error that names the missing ranks.
  virtual void failed(int64_t round, const std::string& cause) = 0;
};

} // namespace gradbuf
