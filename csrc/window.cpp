#include "window.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace gradbuf {

void CarriedMean::remember(const std::vector<Slot>& slots, const std::vector<size_t>& candidates) {
  clear();
  std::vector<at::Tensor> nonzero;
  for (const size_t i : candidates) {
    nonzero.push_back(slots[i].view().any());
  }
  if (candidates.empty()) {
    return;
  }
  // Waits for the device, which spares gradients that were zeroed in place a copy.
  const at::Tensor flags = at::stack(nonzero).cpu();
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (flags.const_data_ptr<bool>()[i]) {
      means_.emplace_back(candidates[i], slots[candidates[i]].view().clone());
    }
  }
}

void CarriedMean::drop_zeroed(const std::vector<Slot>& slots) {
  const auto zeroed = [&](const auto& mean) {
    const Slot& slot = slots[mean.first];
    return !slot.has_grad() || !slot.view().any().template item<bool>();
  };
  means_.erase(std::remove_if(means_.begin(), means_.end(), zeroed), means_.end());
}

void CarriedMean::add_to(const std::vector<Slot>& slots, double share) const {
  for (const auto& [slot, mean] : means_) {
    slots[slot].view().add_(mean, share);
  }
}

} // namespace gradbuf
