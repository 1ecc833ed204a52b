#include "kernels/write_queue.h"

#include "torch_internals/streams.h"

namespace gradbuf {
namespace {

// A queued gradient cannot be freed, so this bounds the memory that batching costs.
constexpr size_t kMaxQueuedBytes = size_t{32} << 20;

} // namespace

void WriteQueue::follow_current_stream() {
  if (device_.is_cpu()) {
    return;
  }
  const c10::Stream current = current_stream(device_);
  if (stream_ && *stream_ != current) {
    flush();
    make_wait(current, *stream_);
  }
  stream_ = current;
}

void WriteQueue::follow_training_stream() {
  follow_current_stream();
  training_stream_ = stream_;
}

void WriteQueue::wait_for_training_stream() {
  if (training_stream_ && training_stream_ != stream_) {
    make_wait(*stream_, *training_stream_);
  }
}

void WriteQueue::retain_for_current_stream(const at::Tensor& tensor) const {
  if (!stream_ || !tensor.defined() || tensor.device() != device_) {
    return;
  }
  if (tensor.is_sparse()) {
    retain_for_current_stream(tensor._indices());
    retain_for_current_stream(tensor._values());
  } else if (tensor.has_storage()) {
    record_stream(tensor.storage().data_ptr(), *stream_);
  }
}

void WriteQueue::push(Write write, Ticket& ticket) {
  if (is_wide(write.dst.scalar_type())) {
    return write_wide(write);
  }
  if (!kernel_->batches()) {
    launches_ += kernel_->run(write);
    return;
  }
  // The blocks of one launch run in any order, so it must not write a destination twice.
  if (ticket == batch_) {
    flush();
  }
  ticket = batch_;
  queued_bytes_ += write.src.defined() && write.op != Op::kCast ? write.src.nbytes() : 0;
  writes_.push_back(std::move(write));
  if (queued_bytes_ >= kMaxQueuedBytes) {
    flush();
  }
}

void WriteQueue::flush() {
  if (writes_.empty()) {
    return;
  }
  // Triton launches on the thread's current device and stream, whatever the tensors' are.
  const c10::OptionalStreamGuard guard(stream_);
  const std::vector<Write> writes = std::move(writes_);
  drop();
  launches_ += kernel_->run(writes);
}

void WriteQueue::drop() {
  writes_.clear();
  queued_bytes_ = 0;
  ++batch_;
}

} // namespace gradbuf
