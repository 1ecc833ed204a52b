// c10d's collectives, under names that do not depend on the version of torch.
#pragma once

#include <torch/version.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/comm.hpp>

// torch 2.13 renamed these.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
#define GRADBUF_RENAMED(old_name, new_name) old_name
#else
#define GRADBUF_RENAMED(old_name, new_name) new_name
#endif

namespace gradbuf {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using Work = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;

inline Work all_reduce(c10d::ProcessGroup& group, Tensors tensor, c10d::ReduceOp::RedOpType op) {
  c10d::AllreduceOptions options;
  options.reduceOp = op;
  return group.allreduce(tensor, options);
}

inline Work reduce_to(c10d::ProcessGroup& group, Tensors tensor, int root) {
  c10d::ReduceOptions options;
  options.rootRank = root;
  return group.reduce(tensor, options);
}

inline Work broadcast_from(c10d::ProcessGroup& group, Tensors tensor, int root) {
  c10d::BroadcastOptions options;
  options.rootRank = root;
  return group.broadcast(tensor, options);
}

// How many elements go to each rank, and come from each. Empty if all parts are equal.
struct Splits {
  std::vector<int64_t> sent, received;
};

inline Work all_to_all(
    c10d::ProcessGroup& group, at::Tensor sent, at::Tensor received, Splits splits = {}) {
  return group.GRADBUF_RENAMED(alltoall_base, all_to_all_single)(
      received, sent, splits.received, splits.sent);
}

inline Work reduce_scatter(c10d::ProcessGroup& group, Tensors shard, Tensors whole) {
  return group.GRADBUF_RENAMED(reduce_scatter_tensor_coalesced, reduce_scatter_single_coalesced)(
      shard, whole);
}

// Gloo has the coalesced form for CPU tensors only, and a group written in Python has no other.
inline Work all_gather(c10d::ProcessGroup& group, Tensors shard, Tensors whole, bool coalesced) {
  return coalesced ? group.GRADBUF_RENAMED(
                         allgather_into_tensor_coalesced, all_gather_single_coalesced)(whole, shard)
                   : group.GRADBUF_RENAMED(_allgather_base, all_gather_single)(whole[0], shard[0]);
}

} // namespace gradbuf
