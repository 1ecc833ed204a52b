// A second sync without zeroing relies on every rank holding the earlier mean. A joined rank sends
// none, so under join() the others remember it, to make up for the missing part.
#pragma once

#include <ATen/ATen.h>

#include "containers.h"
#include "reducer/buffer.h"

namespace gradbuf {

// Those whose `.grad` is still the result of a sync.
inline std::vector<Slot*> slots_with_means(const Buffer& buffer, bool differentiated) {
  std::vector<Slot*> slots;
  for (const Param& param : buffer.params) {
    Slot& slot = *param.slot;
    if (slot.reduced() && slot.has_grad() && !slot.grad_status(differentiated).is_new) {
      slots.push_back(&slot);
    }
  }
  return slots;
}

class CarriedMean {
 public:
  // In place of what it had.
  void remember(const std::vector<Slot*>& slots) {
    clear();
    std::vector<at::Tensor> nonzero;
    for (const Slot* slot : slots) {
      nonzero.push_back(slot->sum.values().any());
    }
    // Waits for the device, which spares gradients that were zeroed in place a copy.
    const at::Tensor flags = slots.empty() ? at::Tensor() : at::stack(nonzero).cpu();
    for (size_t i = 0; i < slots.size(); ++i) {
      if (flags.const_data_ptr<bool>()[i]) {
        means_.emplace_back(slots[i], slots[i]->sum.values().clone());
      }
    }
  }
  void drop_zeroed() {
    erase_where(means_, [](const std::pair<const Slot*, at::Tensor>& mean) {
      return !mean.first->has_grad() || !mean.first->sum.values().any().item<bool>();
    });
  }
  void add_back(double fraction) const {
    for (const auto& [slot, mean] : means_) {
      slot->sum.values().add_(mean, fraction);
    }
  }
  void clear() {
    means_.clear();
  }

 private:
  std::vector<std::pair<const Slot*, at::Tensor>> means_;
};

} // namespace gradbuf
