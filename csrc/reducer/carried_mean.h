// A second sync without zeroing relies on every rank holding the earlier mean. A joined rank sends
// none, so under join() the others remember it, to make up for the missing part.
#pragma once

#include "reducer/buffer.h"

namespace gradbuf {

// Those whose `.grad` is still the result of a sync.
std::vector<Slot*> slots_with_means(const Buffer& buffer, bool differentiated);

class CarriedMean {
 public:
  // In place of what it had.
  void remember(const std::vector<Slot*>& slots);
  void drop_zeroed();
  void add_back(double fraction) const;
  void clear() {
    means_.clear();
  }

 private:
  std::vector<std::pair<const Slot*, at::Tensor>> means_;
};

} // namespace gradbuf
