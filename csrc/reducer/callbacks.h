// What a reducer asks of its wrapper's Python side. Each call takes the GIL.
#pragma once

#include "comm/bucket_reduction.h"
#include "torch_internals/collectives.h"

namespace gradbuf {

struct EngineCallbacks {
  // Gives these slots memory, through Buffer::add_bucket().
  std::function<void(const std::vector<size_t>& slots)> allocate;
  // Sets `param.main_grad` to a slot's provisional memory.
  std::function<void(size_t slot, const at::Tensor& main_grad)> show_main_grad;
  // Gives all buckets memory again, through Buffer::refill_bucket().
  std::function<void()> restore_memory;
  // These slots' sharded grads are no longer their `.grad`. Replaces those that the user has kept.
  std::function<void(const std::vector<size_t>& slots)> renew_sharded_grads;
  // These three serve Note [Stand-ins], and are empty if no slot has one. The last gives a stand-in
  // what AccumulateGrad has just stored, and is collective over the DTensor's mesh.
  std::function<void()> read_outer_grads, write_outer_grads;
  std::function<void(size_t slot)> pass_gradient_in;
  // Whether the gradient that a direct writer returned is a placeholder to be dropped.
  std::function<bool(size_t slot)> returned_dummy;
  std::function<std::shared_ptr<BucketReduction>(std::shared_ptr<c10d::GradBucket>)> run_comm_hook;
  std::function<int64_t()> buffer_checksum;
  // Collective. Names the module buffer or the memory format that the ranks' checksums differ by.
  std::function<std::string()> first_difference;
  std::function<void(int root)> broadcast_buffers;
  // Throws if the current stream is being captured into a graph.
  std::function<void()> refuse_capture;
  std::function<void()> notify_join;
  std::function<void(const std::vector<int>& ranks)> step_aborted;
};

} // namespace gradbuf
