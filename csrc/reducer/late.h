// Reduces the gradients that came, on any rank, after their bucket was launched. An all-reduce is
// linear, so adding their mean afterwards gives the same result.
#pragma once

#include "comm/communicator.h"
#include "slot/accumulator.h"

namespace gradbuf {

class LateGradients {
 public:
  // Every rank names the same slots. One that holds nothing for a slot sends zeros.
  LateGradients(
      std::vector<Accumulator*> slots, int64_t divisor, WriteQueue& queue, Communicator& comm);
  // Call once the buckets are back.
  void add_to_slots(WriteQueue& queue, Communicator& comm);

 private:
  std::vector<Accumulator*> slots_;
  std::vector<at::Tensor> views_;
  Handle handle_;
};

} // namespace gradbuf
