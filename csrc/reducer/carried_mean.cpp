#include "reducer/carried_mean.h"

#include <ATen/ATen.h>

#include "containers.h"

namespace gradbuf {

std::vector<Slot*> slots_with_means(const Buffer& buffer, bool differentiated) {
  std::vector<Slot*> slots;
  for (const Param& param : buffer.params) {
    Slot& slot = *param.slot;
    if (slot.reduced() && slot.has_grad() && !slot.grad_status(differentiated).is_new) {
      slots.push_back(&slot);
    }
  }
  return slots;
}

void CarriedMean::remember(const std::vector<Slot*>& slots) {
  clear();
  if (slots.empty()) {
    return;
  }
  std::vector<at::Tensor> nonzero;
  for (const Slot* slot : slots) {
    nonzero.push_back(slot->sum.values().any());
  }
  // Waits for the device, which spares gradients that were zeroed in place a copy.
  const at::Tensor flags = at::stack(nonzero).cpu();
  for (size_t i = 0; i < slots.size(); ++i) {
    if (flags.const_data_ptr<bool>()[i]) {
      means_.emplace_back(slots[i], slots[i]->sum.values().clone());
    }
  }
}

void CarriedMean::drop_zeroed() {
  erase_where(means_, [](const std::pair<const Slot*, at::Tensor>& mean) {
    return !mean.first->has_grad() || !mean.first->sum.values().any().item<bool>();
  });
}

void CarriedMean::add_back(double fraction) const {
  for (const auto& [slot, mean] : means_) {
    slot->sum.values().add_(mean, fraction);
  }
}

} // namespace gradbuf
