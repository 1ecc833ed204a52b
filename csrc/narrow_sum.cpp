#include "narrow_sum.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "write_queue.h"

namespace gradbuf {
namespace {

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

} // namespace

NarrowSum::NarrowSum(at::Tensor bucket, at::ScalarType wire, bool sharded, Link& link)
    : bucket_(std::move(bucket)),
      sharded_(sharded),
      link_(link),
      stream_(link.side_stream(bucket_.device())) {
  if (stream_) {
    // For the writes that filled the bucket.
    make_wait(*stream_, current_stream(bucket_.device()));
  }
  const c10::OptionalStreamGuard guard(stream_);
  {
    const c10::InferenceMode writable_later(false);
    narrow_ = bucket_.to(wire);
  }
  transfer_ = link_.swap_shards(narrow_);
  while (link_.waits_on_stream() && stage_ != Stage::kOver) {
    advance();
  }
}

void NarrowSum::advance() {
  const c10::OptionalStreamGuard guard(stream_);
  const at::Tensor received = link_.wait(transfer_);
  transfer_ = Transfer();
  if (stage_ == Stage::kSwapping) {
    at::Tensor shard = link_.shard_of(bucket_);
    at::sum_out(shard, received.view({link_.world(), -1}), 0, /*keepdim=*/false, at::kFloat);
    if (!sharded_) {
      link_.shard_of(narrow_).copy_(shard);
      transfer_ = link_.gather_shards(narrow_);
      stage_ = Stage::kGathering;
      return;
    }
  } else {
    // This rank's own shard too, so that all ranks hold the same values.
    bucket_.copy_(received);
  }
  narrow_.reset();
  stage_ = Stage::kOver;
}

bool NarrowSum::done() {
  if (stage_ == Stage::kSwapping && link_.done(transfer_)) {
    advance();
  }
  return stage_ != Stage::kSwapping;
}

at::Tensor NarrowSum::wait() {
  while (stage_ != Stage::kOver) {
    advance();
  }
  if (stream_) {
    // Keeps the reader from seeing the bucket before its sum.
    make_wait(current_stream(bucket_.device()), *stream_);
  }
  return bucket_;
}

} // namespace gradbuf
