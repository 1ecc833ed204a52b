// The two communicators of a process group: one for buckets, one for agreements.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "host.h"

namespace gradbuf {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

// An all-reduce in flight. Without a process group there is no work, and it is complete.
struct Transfer {
  at::Tensor tensor;
  c10::intrusive_ptr<c10d::Work> work;
  bool pollable = false;
};

class Link {
 public:
  // A single rank with no process group.
  Link() = default;
  Link(Group buckets, Group agreements, at::Device agreement_device, std::unique_ptr<StallHost>);

  int rank() const {
    return rank_;
  }
  int world() const {
    return world_;
  }
  int64_t collectives() const {
    return collectives_;
  }
  void next_round() {
    ++round_;
  }

  // Ordered after the current stream's work.
  Transfer sum(const at::Tensor& bucket);
  Transfer maximum(const at::Tensor& message);

  // A comm hook may start further collectives when its first completes, as PowerSGD does. Nothing
  // else may start until it is done, or the order would differ by rank. An NCCL future is done once
  // it is enqueued, so on a GPU neither the host nor the stream waits here.
  void started_hook(const std::shared_ptr<HookedTransfer>& transfer) {
    hooked_ = transfer;
  }
  bool busy_with_hook() const;
  void wait_for_hook() const;

  // Never blocks. False also where only waiting could tell.
  bool done(const Transfer& transfer) const;
  // On a GPU, makes the current stream wait and not the host. Returns the reduced tensor.
  at::Tensor wait(const Transfer& transfer);

  // Note [Abandoned collectives]
  // Destroying a group joins its threads, and one inside an unmatched collective stays there until
  // the timeout. After a failure, the groups and their work are therefore leaked.
  void close();

 private:
  Transfer start(const Group& group, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op);
  void wait_in_slices(c10d::Work& work);

  Group buckets_, agreements_;
  at::Device agreement_device_ = at::kCPU;
  std::unique_ptr<StallHost> stall_;
  std::vector<c10::intrusive_ptr<c10d::Work>> unfinished_;
  std::weak_ptr<HookedTransfer> hooked_;
  int rank_ = 0, world_ = 1;
  int64_t round_ = 0, collectives_ = 0;
};

} // namespace gradbuf
