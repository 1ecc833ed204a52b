#include "link.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/version.h>

#include <algorithm>
#include <chrono>

// torch 2.13 renamed these.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
#define GRADBUF_COLLECTIVE(old_name, new_name) old_name
#else
#define GRADBUF_COLLECTIVE(old_name, new_name) new_name
#endif

namespace gradbuf {
namespace {

bool is_gloo(const Group& group) {
  return group->getBackendType() == c10d::ProcessGroup::BackendType::GLOO;
}

} // namespace

Link::Link(
    Group buckets, Group agreements, at::Device agreement_device, std::unique_ptr<StallHost> stall)
    : buckets_(std::move(buckets)),
      agreements_(std::move(agreements)),
      agreement_device_(agreement_device),
      stall_(std::move(stall)),
      rank_(buckets_->getRank()),
      world_(buckets_->getSize()) {}

Transfer Link::sum(const at::Tensor& bucket) {
  if (!buckets_ || bucket.numel() == 0) {
    return {bucket};
  }
  wait_until_free();
  return start(buckets_, bucket, c10d::ReduceOp::SUM);
}

Transfer Link::maximum(const at::Tensor& message) {
  if (world_ == 1) {
    return {message};
  }
  return start(agreements_, message.to(agreement_device_), c10d::ReduceOp::MAX);
}

Transfer Link::start(const Group& group, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  std::vector<at::Tensor> tensors{tensor};
  c10d::AllreduceOptions options;
  options.reduceOp = op;
  return track(group, tensor, group->allreduce(tensors, options));
}

Transfer Link::track(const Group& group, at::Tensor tensor, c10::intrusive_ptr<c10d::Work> work) {
  unfinished_.push_back(work);
  ++collectives_;
  // For NCCL, a wait with a timeout would block the host.
  return {std::move(tensor), std::move(work), /*pollable=*/is_gloo(group)};
}

at::Tensor Link::shard_of(const at::Tensor& flat) const {
  const int64_t numel = flat.numel() / world_;
  return flat.narrow(0, rank_ * numel, numel);
}

Transfer Link::sum_shards(const at::Tensor& bucket) {
  // Gloo's reduce-scatter is an all-reduce of a copy, and cannot be polled.
  if (!buckets_ || bucket.numel() == 0 || is_gloo(buckets_)) {
    return sum(bucket);
  }
  wait_until_free();
  std::vector<at::Tensor> shards{shard_of(bucket)}, wholes{bucket};
  return track(
      buckets_, bucket,
      buckets_->GRADBUF_COLLECTIVE(
          reduce_scatter_tensor_coalesced, reduce_scatter_single_coalesced)(shards, wholes));
}

Transfer Link::gather_shards(const at::Tensor& flat) {
  if (!buckets_ || flat.numel() == 0) {
    return {flat};
  }
  std::vector<at::Tensor> shards{shard_of(flat)}, wholes{flat};
  // Gloo has the coalesced form for CPU tensors only, and a group written in Python has no other.
  return track(
      buckets_, flat,
      is_gloo(buckets_)
          ? buckets_->GRADBUF_COLLECTIVE(_allgather_base, all_gather_single)(wholes[0], shards[0])
          : buckets_->GRADBUF_COLLECTIVE(
                allgather_into_tensor_coalesced, all_gather_single_coalesced)(wholes, shards));
}

Transfer Link::swap_shards(const at::Tensor& flat) {
  at::Tensor sent = flat, received = at::empty_like(flat);
  std::vector<int64_t> equal_splits;
  return track(
      buckets_, received,
      buckets_->GRADBUF_COLLECTIVE(alltoall_base, all_to_all_single)(
          received, sent, equal_splits, equal_splits));
}

std::optional<c10::Stream> Link::side_stream(at::Device device) {
  if (!side_stream_ && !device.is_cpu()) {
    side_stream_ = c10::impl::VirtualGuardImpl(device.type())
                       .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
  }
  return side_stream_;
}

bool Link::busy() const {
  const auto staged = staged_.lock();
  return staged && !staged->done();
}

void Link::wait_until_free() const {
  if (busy()) {
    staged_.lock()->wait();
  }
}

bool Link::done(const Transfer& transfer) const {
  return !transfer.work || (transfer.pollable && transfer.work->isCompleted());
}

void Link::wait_in_slices(c10d::Work& work) {
  const auto start = std::chrono::steady_clock::now();
  while (!work.isCompleted()) {
    try {
      work.wait(std::chrono::milliseconds(200));
    } catch (const std::exception&) {
      // Work::wait() reports the end of a slice by throwing. A real failure completes the work.
      if (!work.isCompleted()) {
        const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
        stall_->still_waiting(round_, waited.count());
      }
    }
  }
}

at::Tensor Link::wait(const Transfer& transfer) {
  if (!transfer.work) {
    return transfer.tensor;
  }
  if (transfer.pollable) {
    wait_in_slices(*transfer.work);
  }
  try {
    transfer.work->wait();
  } catch (const std::exception& error) {
    stall_->failed(round_, error.what());
    throw;
  }
  // Waiting twice is harmless, as after a Ctrl-C between the wait and the caller's note of it.
  unfinished_.erase(
      std::remove(unfinished_.begin(), unfinished_.end(), transfer.work), unfinished_.end());
  return transfer.tensor;
}

void Link::close() {
  if (!unfinished_.empty()) {
    static auto* const abandoned = new std::vector<c10::intrusive_ptr<torch::CustomClassHolder>>;
    abandoned->insert(abandoned->end(), unfinished_.begin(), unfinished_.end());
    abandoned->insert(abandoned->end(), {buckets_, agreements_});
  }
  unfinished_.clear();
  buckets_.reset();
  agreements_.reset();
  stall_.reset();
}

} // namespace gradbuf
