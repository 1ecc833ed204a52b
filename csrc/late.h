// Reduces the gradients that came, on any rank, after their bucket had left. An all-reduce is
// linear, so adding their mean afterwards gives the same result.
#pragma once

#include <vector>

#include "link.h"
#include "slot.h"

namespace gradbuf {

class LateGradients {
 public:
  // Every rank names the same slots. One that holds nothing for a slot sends zeros.
  LateGradients(std::vector<Slot*> slots, int64_t divisor, WriteQueue& queue, Link& link);
  // Call once the buckets are back.
  void add_to_slots(WriteQueue& queue, Link& link);

 private:
  std::vector<Slot*> slots_;
  std::vector<at::Tensor> views_;
  Transfer transfer_;
};

} // namespace gradbuf
