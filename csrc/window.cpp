#include "window.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace gradbuf {

// By majority, so that one rank may touch up a gradient without seeming to have stepped. Weights
// count only for unsynced gradients: a sharded optimizer changes different ones on each rank.
bool Window::over(const std::vector<Slot>& slots) const {
  if (state_ == State::kEmpty) {
    return false;
  }
  int64_t balance = 0;
  for (const Slot& slot : slots) {
    if (slot.published()) {
      balance += slot.grad_spent(unsynced()) ? 1 : -1;
    }
  }
  return balance > 0;
}

int32_t Window::next(const std::vector<Slot>& slots) const {
  return number_ + (counted_ && over(slots) ? 1 : 0);
}

bool Window::enter(const std::vector<Slot>& slots) {
  const int32_t before = std::exchange(number_, next(slots));
  state_ = State::kEmpty;
  counted_ = true;
  return number_ != before;
}

void Window::end(const std::vector<Slot>& slots) {
  const auto filled = [](const Slot& slot) { return slot.published() || slot.main_grad_rules(); };
  if (counted_ && state_ != State::kEmpty && std::any_of(slots.begin(), slots.end(), filled)) {
    ++number_;
  }
  state_ = State::kEmpty;
}

void CarriedMean::remember(const std::vector<Slot>& slots) {
  clear();
  std::vector<size_t> candidates;
  std::vector<at::Tensor> nonzero;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i].placed() && slots[i].has_grad()) {
      candidates.push_back(i);
      nonzero.push_back(slots[i].view().any());
    }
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
  const auto zeroed = [&](const auto& mean) { return !slots[mean.first].has_grad(); };
  means_.erase(std::remove_if(means_.begin(), means_.end(), zeroed), means_.end());
}

void CarriedMean::add_to(const std::vector<Slot>& slots, double share) const {
  for (const auto& [slot, mean] : means_) {
    slots[slot].view().add_(mean, share);
  }
}

} // namespace gradbuf
