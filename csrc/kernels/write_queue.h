// Collects writes into few launches, and keeps all of gradbuf's device work in one order.
#pragma once

#include "kernels/kernel.h"

namespace gradbuf {

class WriteQueue {
 public:
  // Remembers the batch that last wrote to one destination.
  using Ticket = int64_t;

  WriteQueue(std::shared_ptr<Kernel> kernel, at::Device device)
      : kernel_(std::move(kernel)), device_(device) {}

  // Note [One stream order]
  // Hooks run on whichever stream their node was created on. Every entry into gradbuf calls this
  // first. If the stream has changed, queued writes are launched on the old one, where their
  // sources are valid and may be freed, and the new one waits for it. So whatever is enqueued on
  // the current stream, a collective included, comes after every earlier write.
  void follow_current_stream();

  // The training stream is the one on which the user last called forward or zeroed.
  void follow_training_stream();
  void wait_for_training_stream();

  // Keeps the allocator from reusing a tensor of another stream before the current one has read it.
  void retain_for_current_stream(const at::Tensor& tensor) const;

  void push(Write write, Ticket& ticket);
  void flush();
  void drop();

  at::Device device() const {
    return device_;
  }
  int64_t launches() const {
    return launches_;
  }

 private:
  std::shared_ptr<Kernel> kernel_;
  at::Device device_;
  std::optional<c10::Stream> stream_, training_stream_;
  std::vector<Write> writes_;
  size_t queued_bytes_ = 0;
  Ticket batch_ = 1;
  int64_t launches_ = 0;
};

} // namespace gradbuf
