#include "link.h"

#include <algorithm>
#include <chrono>

namespace gradbuf {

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
  wait_for_hook();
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
  auto work = group->allreduce(tensors, options);
  unfinished_.push_back(work);
  ++collectives_;
  // For NCCL, a wait with a timeout would block the host.
  const bool pollable = group->getBackendType() == c10d::ProcessGroup::BackendType::GLOO;
  return {tensor, std::move(work), pollable};
}

bool Link::busy_with_hook() const {
  const auto hooked = hooked_.lock();
  return hooked && !hooked->done();
}

void Link::wait_for_hook() const {
  if (busy_with_hook()) {
    hooked_.lock()->wait();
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
  unfinished_.erase(std::find(unfinished_.begin(), unfinished_.end(), transfer.work));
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
