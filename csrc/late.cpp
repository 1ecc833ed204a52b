#include "late.h"

#include <ATen/ATen.h>

namespace gradbuf {
namespace {

// Keeps each part 16-byte aligned, which the kernels' fast paths need.
int64_t padded(int64_t numel) {
  return (numel + 3) / 4 * 4;
}

} // namespace

LateGradients::LateGradients(
    std::vector<Slot*> slots, int64_t divisor, WriteQueue& queue, Link& link)
    : slots_(std::move(slots)) {
  if (slots_.empty()) {
    return;
  }
  int64_t numel = 0;
  for (const Slot* slot : slots_) {
    numel += padded(slot->view().numel());
  }
  // What a slot holds aside may still be queued.
  queue.flush();
  const at::Tensor flat = at::zeros({numel}, slots_.front()->view().options());
  int64_t offset = 0;
  for (Slot* slot : slots_) {
    views_.push_back(flat.as_strided(slot->view().sizes(), slot->view().strides(), offset));
    offset += padded(slot->view().numel());
    if (const at::Tensor held = slot->release_late(); held.defined()) {
      WriteQueue::Ticket unused = 0;
      queue.retain_for_current_stream(held);
      queue.push({views_.back(), held, Op::kOverwrite, divisor}, unused);
    }
  }
  queue.flush();
  transfer_ = link.sum(flat);
}

void LateGradients::add_to_slots(WriteQueue& queue, Link& link) {
  link.wait(transfer_);
  for (size_t i = 0; i < slots_.size(); ++i) {
    slots_[i]->add(views_[i], queue);
  }
  queue.flush();
}

} // namespace gradbuf
