// Reduces the gradients that came, on any rank, after their bucket was launched. An all-reduce is
// linear, so adding their mean afterwards gives the same result.
#pragma once

#include <ATen/ATen.h>

#include "comm/communicator.h"
#include "slot/accumulator.h"

namespace gradbuf {

class LateGradients {
 public:
  // Every rank names the same slots, of one dtype. One that holds nothing for a slot sends zeros.
  LateGradients(
      std::vector<Accumulator*> slots, int64_t divisor, WriteQueue& queue, Communicator& comm)
      : slots_(std::move(slots)) {
    int64_t numel = 0;
    for (const Accumulator* slot : slots_) {
      numel += padded(slot->values().numel());
    }
    // What a slot holds aside may still be queued.
    queue.flush();
    const at::Tensor flat = at::zeros({numel}, slots_.front()->values().options());
    int64_t offset = 0;
    for (Accumulator* slot : slots_) {
      views_.push_back(flat.as_strided(slot->values().sizes(), slot->values().strides(), offset));
      offset += padded(slot->values().numel());
      if (const at::Tensor held = slot->take_late(); held.defined()) {
        WriteQueue::Ticket unused = 0;
        queue.retain_for_current_stream(held);
        queue.push({views_.back(), held, Op::kOverwrite, divisor}, unused);
      }
    }
    queue.flush();
    comm.wait_until_free();
    handle_ = comm.sum(as_real(flat).view({-1}));
  }

  // Call once the buckets are back.
  void add_to_slots(WriteQueue& queue, Communicator& comm) {
    comm.wait(handle_);
    for (size_t i = 0; i < slots_.size(); ++i) {
      slots_[i]->write(views_[i], Op::kAdd, 1, queue);
    }
    queue.flush();
  }

 private:
  // Keeps each part 16-byte aligned, which the kernels' fast paths need.
  static int64_t padded(int64_t numel) {
    return (numel + 3) / 4 * 4;
  }

  std::vector<Accumulator*> slots_;
  std::vector<at::Tensor> views_;
  Handle handle_;
};

} // namespace gradbuf
