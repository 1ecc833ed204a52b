// A window is the time from one zeroing of the gradients to the next.
#pragma once

#include <vector>

#include "slot.h"

namespace gradbuf {

// How the last pass left the gradients.
enum class Window { kEmpty, kUnsynced, kSynced };

// A second sync in one window relies on every rank holding the earlier mean. A joined rank sends
// none, so under join() the others remember it, to make up for the missing shares.
class CarriedMean {
 public:
  void remember(const std::vector<Slot>& slots, const std::vector<size_t>& candidates);
  void drop_zeroed(const std::vector<Slot>& slots);
  void add_to(const std::vector<Slot>& slots, double share) const;
  void clear() {
    means_.clear();
  }

 private:
  std::vector<std::pair<size_t, at::Tensor>> means_;
};

} // namespace gradbuf
