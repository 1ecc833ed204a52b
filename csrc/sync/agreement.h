// The message by which the ranks close a sync. It is combined by an element-wise maximum.
#pragma once

#include "slot/slot.h"

namespace gradbuf {

// Why a rank takes part in a sync.
enum class SyncReason : int32_t { kBackward = 1, kFinish, kAbort, kJoined };

// One wrapper's part. In the arrays by rank, each rank fills in its own element only.
struct Section {
  int32_t& wanted;   // a rank wants its buckets reduced
  int32_t& life;     // a Reducer::Life
  int32_t& left_out; // a joined rank has not listed it in its Join
  int32_t* steps;    // by rank: how often an optimizer has stepped its weights
  int32_t* zeroings; // by rank: how often it has zeroed its buffer, where that marks a step
  int32_t* checksum; // by rank: of the parameters' strides and the module buffers' shapes
  int32_t* filled;   // by bucket: when its last gradient came, in gradients; 0 if none did
  Use* use;          // by slot
};

at::Tensor blank_message(int64_t size);

class Agreement {
 public:
  struct Shape {
    size_t buckets, slots;
  };

  Agreement(int world, std::vector<Shape> wrappers);

  const at::Tensor& message() const {
    return message_;
  }
  void receive(const at::Tensor& message) {
    message_ = message.cpu();
  }

  void set_reason(int rank, SyncReason reason);
  std::vector<int> ranks(SyncReason reason) const;
  // The ranks that are in step with their own training loop: neither joined nor aborting.
  std::vector<int> active_ranks() const;
  Section section(size_t wrapper) const;

 private:
  int32_t* data() const {
    return message_.mutable_data_ptr<int32_t>();
  }

  size_t world_;
  std::vector<Shape> wrappers_;
  std::vector<size_t> offsets_;
  at::Tensor message_;
};

} // namespace gradbuf
